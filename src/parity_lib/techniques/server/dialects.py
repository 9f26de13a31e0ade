"""How each server is asked for a completion, for its token ids and for its counters."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from parity_lib.common.precision import Precision
from parity_lib.core.generation import NEUTRAL, ORDER, PENALTIES, Sampling
from parity_lib.runtime.asking import KNOWN_ORDER, KNOWN_PENALTIES
from parity_lib.techniques.server.client import Client, FailedError, MissingError, RefusedError, ServerError
from parity_lib.techniques.server.replies import (
    Reply,
    drafts_in,
    read_completion,
    read_counters,
    read_llama_cpp,
    reading,
)

COMPLETIONS, CHATS = "/v1/completions", "/v1/chat/completions"
GREETING = "Hello"
FINISHED, CACHE_HITS = "vllm:request_success_total", "vllm:prefix_cache_hits_total"
WHOLE_TEXT = 2**20
COUNTER_POLLS, POLL_SECONDS = 20, 0.05


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any = None
    template_arguments: dict[str, Any] | None = None

    @property
    def fields(self) -> dict[str, Any]:
        """As a request for a chat completion has them."""
        given = {"messages": self.messages, "tools": self.tools, "chat_template_kwargs": self.template_arguments}
        return {name: value for name, value in given.items() if value}


@dataclass(frozen=True)
class Ask:
    prompt: list[int] | str | Chat
    sampling: Sampling
    alternatives: int | None = None
    """None asks for no log-probabilities, and 0 for the chosen token's alone."""
    cold: bool = False
    score_prompt: bool = False
    forced: tuple[int, ...] = ()
    """Tokens whose logits are raised until one of them must be chosen."""
    stop: str | None = None
    late: bool = False
    """Whether it is to join the others that it is sent with, once one of them has ended."""


class NoEndpointError(ServerError):
    def __init__(self, message: str, server: "Dialect") -> None:
        super().__init__(message)
        self.server = server


def sampler_fields(ask: Ask) -> dict[str, Any]:
    """A filter that is off is left out. Servers differ on the value for that, so it is among a dialect's `extras`."""
    sampling = ask.sampling
    fields = {
        name: getattr(sampling, name) for name in ("temperature", *NEUTRAL) if name in ("temperature", *sampling.active)
    }
    fields |= {"stop": [ask.stop]} if ask.stop else {}
    return fields | ({"logit_bias": {str(token): 100 for token in ask.forced}} if ask.forced else {})


def llama_cpp_fields(ask: Ask) -> dict[str, Any]:
    """All of the sampler's settings by llama.cpp's names, which Ollama has too."""
    names = {name: name for name in ("temperature", "seed", *NEUTRAL)} | {"repetition_penalty": "repeat_penalty"}
    fields = {theirs: getattr(ask.sampling, ours) for ours, theirs in names.items()}
    return fields | {"stop": [ask.stop] if ask.stop else []}


class Dialect:
    """Any server with OpenAI's /v1/completions."""

    kind = "OpenAI-compatible server"
    path = COMPLETIONS
    without_path = "give an address that serves this, or /v1/chat/completions"
    order: tuple[str, ...] = ORDER
    able = frozenset({"top_p", "frequency_penalty", "presence_penalty"})
    """The sampling settings that its API promises, and what is known of them; see `Asking`."""
    streams_deltas = True
    """False where each event of a stream has the whole text so far."""
    widths: tuple[int, ...] = (20, 10, 5, 2)
    """The numbers of alternatives to try."""
    optional: tuple[dict[str, Any], ...] = (
        {"return_token_ids": True, "return_tokens_as_token_ids": True},
        {"top_p": 1.0},
        {"top_k": 0},
        {"top_k": -1},
        {"min_p": 0.0},
        {"repetition_penalty": 1.0},
        {"repeat_penalty": 1.0},
        {"presence_penalty": 0.0, "frequency_penalty": 0.0},
        {"seed": 0},
    )
    """Fields that show more or switch a default off. Those that the server takes become its `extras`."""
    forces_cold = False
    lists_ids = False
    """Whether it is sure to give its tokens' ids without being asked for log-probabilities."""
    unnamed: str | None = None
    """What a request calls the loaded model, where the server does not say which that is."""
    unbatched: Mapping[str, Any] = {}
    """Added to one-token requests. mlx-lm's batching thread dies on a prompt that its cache holds whole."""
    misnames = False
    """Whether asking for alternatives spoils what it says of the chosen token, so that it must be asked twice."""
    joins_prompts = False
    """Whether prompts that are sent at once, with the same settings, go in one request."""
    cache: Precision = "float32"
    """The finest format that it can keep its KV cache in."""

    def __init__(self, client: Client, model: str, facts: dict[str, Any]) -> None:
        self.client, self.model, self.facts = client, model, facts
        self.extras: dict[str, Any] = {}
        self.logprobs_are_a_switch = False
        self.shared = False
        """Whether its counters moved for requests of others."""
        self._salt = ""

    def salt(self, ask: Ask) -> str:
        """A new salt hides all that is cached. A warm request has the salt of the cold one before it."""
        if ask.cold or not self._salt:
            self._salt = secrets.token_hex(16)
        return self._salt

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = ask.sampling
        body: dict[str, Any] = {
            "model": self.model,
            "prompt": ask.prompt,
            "max_tokens": sampling.max_tokens,
            **self.extras,
        }
        body |= sampler_fields(ask)
        body |= {"prompt_logprobs": ask.alternatives} if ask.score_prompt else {}
        if body.pop("seed", None) is not None and sampling.temperature:  # mlx-lm batches no request that has a seed
            body["seed"] = sampling.seed
        body = {**self.unbatched, **body} if sampling.max_tokens == 1 else body
        if ask.alternatives is not None and self.logprobs_are_a_switch:
            return body | {"logprobs": True} | ({"top_logprobs": ask.alternatives} if ask.alternatives else {})
        return body | ({} if ask.alternatives is None else {"logprobs": ask.alternatives})

    def read(self, document: Any) -> Reply:
        return read_completion(document)

    def weights_file(self) -> str | None:
        """Where it says that its GGUF file is."""
        return str(self.facts.get("file") or "") or None

    def read_event(self, event: Any) -> tuple[str, int | None]:
        """The text of an event of a stream, and the count of tokens so far, if it has one."""
        texts = (
            choice.get("text") or (choice.get("delta") or choice.get("message") or {}).get("content") or ""
            for choice in event.get("choices") or []
        )
        return "".join(texts), (event.get("usage") or {}).get("completion_tokens")

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        """All at once."""
        bodies, late = [self.body(ask) for ask in asks], [row for row, ask in enumerate(asks) if ask.late]
        return [self.read(document) for document in self.client.together(self.path, bodies, late)]

    def stream(self, ask: Ask) -> list[tuple[float, str, int | None]]:
        """For each event: when it came, its text, and the count of tokens so far."""
        body = self.body(ask) | {"stream": True, "stream_options": {"include_usage": True}}
        events = self.client.events(self.path, body)
        with reading("a stream of completions"):
            return [(when, *self.read_event(json.loads(data))) for when, data in events if data.strip() != "[DONE]"]

    def require_answer(self) -> Reply:
        """A refusal is taken for a missing feature only as long as the plainest request is answered."""
        try:
            return self.send([Ask(GREETING, Sampling(max_tokens=1))])[0]
        except MissingError as error:
            raise NoEndpointError(f"{error}; {self.without_path}", self) from None
        except FailedError as error:
            raise ServerError(str(error)) from None
        except RefusedError as error:
            raise NoEndpointError(str(error), self) from None

    def choose_extras(self) -> None:
        for fields in self.optional:
            kept, self.extras = self.extras, self.extras | fields
            if self.attempt(Ask(GREETING, Sampling(max_tokens=1, temperature=1.0))) is None:
                self.extras = kept

    def attempt(self, ask: Ask) -> Reply | None:
        try:
            return self.send([ask])[0]
        except RefusedError:
            return None

    def tokenize(self, prompt: str | Chat) -> list[int] | None:
        """The ids that a completion of this text, or of this chat, would run. None if the server does not say."""
        return None

    def count(self, prompt: str | Chat) -> int | None:
        """How many those are, by the bill for one token."""
        body = {"model": self.model, "max_tokens": 1, "temperature": 0, **self.unbatched}
        path = COMPLETIONS if isinstance(prompt, str) else CHATS
        body |= self.extras | {"prompt": prompt} if isinstance(prompt, str) else prompt.fields
        usage = self.client.optional(path, body, strict=True).get("usage")
        with reading("a completion"):
            return int((usage or {}).get("prompt_tokens") or 0) or None

    def _ids(self, body: dict[str, Any]) -> list[int] | None:
        tokens = self.client.optional("/tokenize", body, strict=True).get("tokens")
        with reading("a list of token ids"):
            return None if tokens is None else [int(token) for token in tokens]


class Chats(Dialect):
    """OpenAI's /v1/chat/completions. A text goes as a user's turn."""

    kind = "OpenAI-compatible server of chats"
    path = CHATS

    @classmethod
    def beside(cls, server: Dialect) -> "Chats":
        chats = cls(server.client, server.model, {"context": server.facts.get("context")})
        chats.widths, chats.misnames, chats.unbatched = server.widths, server.misnames, server.unbatched
        return chats

    def body(self, ask: Ask) -> dict[str, Any]:
        if isinstance(ask.prompt, list):
            raise RefusedError("a chat has no place for token ids")
        chat = Chat([{"role": "user", "content": ask.prompt}]) if isinstance(ask.prompt, str) else ask.prompt
        self.logprobs_are_a_switch = True
        return {name: value for name, value in super().body(ask).items() if name != "prompt"} | chat.fields

    def count(self, prompt: str | Chat) -> int | None:
        return None if isinstance(prompt, str) else super().count(prompt)


class MlxLm(Dialect):
    kind = "mlx_lm.server"
    order = ("top_p", "min_p", "top_k", "temperature")
    able = frozenset({*NEUTRAL, KNOWN_ORDER})
    widths = (11,)
    optional = ({"top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": 0},)
    misnames = True
    unnamed = "default_model"
    unbatched: Mapping[str, Any] = {"seed": 0}

    def body(self, ask: Ask) -> dict[str, Any]:
        """By default, its penalties count only the last 20 tokens."""
        names = (name.replace("penalty", "context_size") for name in PENALTIES if name in ask.sampling.active)
        return super().body(ask) | dict.fromkeys(names, WHOLE_TEXT)


class Tgi(Dialect):
    """Its completions are text alone. It takes any other model name for that of an adapter."""

    kind = "TGI"
    able = frozenset({"top_p"})
    widths = ()
    optional = ({"repetition_penalty": 1.0}, {"seed": 0})
    unnamed = "tgi"


class Vllm(Dialect):
    kind = "vLLM"
    able = frozenset({*NEUTRAL, KNOWN_ORDER, KNOWN_PENALTIES})
    forces_cold = True

    def body(self, ask: Ask) -> dict[str, Any]:
        return super().body(ask) | {"cache_salt": self.salt(ask)}

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        before = self._counters()
        replies = super().send(asks)
        if FINISHED not in before:
            return replies
        for _ in range(COUNTER_POLLS):  # it may count a request just after it has answered
            (moved := self._counters()).subtract(before)
            if moved[FINISHED] >= len(asks):
                break
            time.sleep(POLL_SECONDS)
        if moved[FINISHED] != len(asks):
            self.shared = True
            return replies
        replies[0].drafts = drafts_in(moved)
        if len(replies) == 1 and replies[0].cached is None:
            replies[0].cached = moved.get(CACHE_HITS)
        return replies

    def _counters(self) -> Counter[str]:
        try:
            return read_counters(self.client.text("/metrics"))
        except RefusedError:
            return Counter()

    def tokenize(self, prompt: str | Chat) -> list[int] | None:
        return self._ids({"model": self.model} | ({"prompt": prompt} if isinstance(prompt, str) else prompt.fields))


class LlamaCpp(Dialect):
    """Through its own /completion, which alone lists every token."""

    kind = "llama.cpp"
    path = "/completion"
    order = ("top_k", "top_p", "min_p", "temperature")
    able = frozenset({*NEUTRAL, KNOWN_ORDER})
    widths = (20,)
    optional = ({"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})},)
    """It parses every text as a chat, and answers 500 if that is not UTF-8. This parser reads nothing."""
    lists_ids = True
    joins_prompts = True
    forces_cold = True

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = ask.sampling
        body: dict[str, Any] = {"model": self.model, "prompt": ask.prompt, **self.extras}
        body |= {"n_predict": sampling.max_tokens, "samplers": self.order, **llama_cpp_fields(ask)}
        body |= (
            {"samplers": ["penalties", *self.order], "repeat_last_n": -1} if sampling.active & PENALTIES.keys() else {}
        )
        body |= {"mirostat": 0, "dynatemp_range": 0.0, "return_tokens": True, "cache_prompt": not ask.cold}
        body |= {"logit_bias": [[token, 100] for token in ask.forced]} if ask.forced else {}
        return body | {"n_probs": 0 if ask.alternatives is None else max(ask.alternatives, 1)}

    def read(self, document: Any) -> Reply:
        return read_llama_cpp(document)

    def read_event(self, event: Any) -> tuple[str, int | None]:
        return event.get("content") or "", event.get("tokens_predicted")

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        """Several prompts of one request enter its slots in the same step, so a run can be repeated bit for bit."""
        if len(asks) == 1 or len({replace(ask, prompt="") for ask in asks}) > 1:
            return super().send(asks)
        found = self.client.json(self.path, self.body(asks[0]) | {"prompt": [ask.prompt for ask in asks]})
        with reading("a llama.cpp completion for each prompt"):
            by_index = {each["index"]: each for each in found}
            return [self.read(by_index[index]) for index in range(len(asks))]

    def tokenize(self, prompt: str | Chat) -> list[int] | None:
        body = {"model": self.model}
        if not isinstance(prompt, str):
            prompt = self.client.optional("/apply-template", body | prompt.fields, strict=True).get("prompt", "")
        return self._ids(body | {"content": prompt, "add_special": True}) if prompt else None
