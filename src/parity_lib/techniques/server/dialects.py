"""How each server is asked for a completion, for its token ids and for its counters."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from parity_lib.common.precision import Precision
from parity_lib.core.generation import ORDER, Sampling
from parity_lib.techniques.server.client import Client, MissingError, RefusedError, ServerError
from parity_lib.techniques.server.replies import (
    Reply,
    drafts_in,
    read_completion,
    read_counters,
    read_llama_cpp,
    reading,
)

COMPLETIONS = "/v1/completions"
GREETING = "Hello"
FINISHED, CACHE_HITS = "vllm:request_success_total", "vllm:prefix_cache_hits_total"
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
    prompt: list[int] | str
    sampling: Sampling
    alternatives: int | None = None
    """None asks for no log-probabilities, and 0 for the chosen token's alone."""
    cold: bool = False
    score_prompt: bool = False
    forced: int | None = None
    """A token whose logit is raised until it must be chosen."""


def sampler_fields(ask: Ask) -> dict[str, Any]:
    """A filter that is off is left out. Servers differ on the value for that, so it is among a dialect's `extras`."""
    sampling = ask.sampling
    fields: dict[str, Any] = {"temperature": sampling.temperature}
    fields |= {"top_p": sampling.top_p} if sampling.top_p < 1 else {}
    fields |= {"top_k": sampling.top_k} if sampling.top_k else {}
    return fields | ({} if ask.forced is None else {"logit_bias": {str(ask.forced): 100}})


class Dialect:
    """Any server with OpenAI's /v1/completions."""

    kind = "OpenAI-compatible server"
    path = COMPLETIONS
    without_path = "a server of chats alone cannot be checked"
    order: tuple[str, ...] = ORDER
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
    unbatched: ClassVar[dict[str, Any]] = {}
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
        body = self.unbatched | body if sampling.max_tokens == 1 else body
        if ask.alternatives is not None and self.logprobs_are_a_switch:
            return body | {"logprobs": True} | ({"top_logprobs": ask.alternatives} if ask.alternatives else {})
        return body | ({} if ask.alternatives is None else {"logprobs": ask.alternatives})

    def read(self, document: Any) -> Reply:
        return read_completion(document)

    def weights_file(self) -> str | None:
        """Where it says that its GGUF file is."""
        return str(self.facts.get("file") or "") or None

    def read_event(self, event: Any) -> tuple[bool, int | None]:
        """Whether an event of a stream brings text, and the count of tokens so far, if it has one."""
        texts = (choice.get("text") for choice in event.get("choices") or [])
        return any(texts), (event.get("usage") or {}).get("completion_tokens")

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        """All at once."""
        return [self.read(document) for document in self.client.together(self.path, [self.body(ask) for ask in asks])]

    def require_answer(self) -> Reply:
        """A refusal is taken for a missing feature only as long as the plainest request is answered."""
        try:
            return self.send([Ask(GREETING, Sampling(max_tokens=1))])[0]
        except MissingError as error:
            raise ServerError(f"{error}; {self.without_path}") from None
        except RefusedError as error:
            raise ServerError(str(error)) from None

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
        path = COMPLETIONS if isinstance(prompt, str) else "/v1/chat/completions"
        body |= self.extras | {"prompt": prompt} if isinstance(prompt, str) else prompt.fields
        usage = self.client.optional(path, body, strict=True).get("usage")
        with reading("a completion"):
            return int((usage or {}).get("prompt_tokens") or 0) or None

    def _ids(self, body: dict[str, Any]) -> list[int] | None:
        tokens = self.client.optional("/tokenize", body, strict=True).get("tokens")
        with reading("a list of token ids"):
            return None if tokens is None else [int(token) for token in tokens]


class MlxLm(Dialect):
    kind = "mlx_lm.server"
    order = ("top_p", "top_k", "temperature")
    widths = (11,)
    optional = ({"top_p": 1.0, "top_k": 0, "min_p": 0.0, "seed": 0},)
    misnames = True
    unnamed = "default_model"
    unbatched: ClassVar = {"seed": 0}


class Tgi(Dialect):
    """Its completions are text alone. It takes any other model name for that of an adapter."""

    kind = "TGI"
    widths = ()
    optional = ({"repetition_penalty": 1.0}, {"seed": 0})
    unnamed = "tgi"


class Vllm(Dialect):
    kind = "vLLM"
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
    order = ("top_k", "top_p", "temperature")
    widths = (20,)
    optional = ({"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})},)
    """It parses every text as a chat, and answers 500 if that is not UTF-8. This parser reads nothing."""
    lists_ids = True
    joins_prompts = True
    forces_cold = True

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = ask.sampling
        body: dict[str, Any] = {"model": self.model, "prompt": ask.prompt, **self.extras}
        body |= {"n_predict": sampling.max_tokens, "seed": sampling.seed}
        body |= {"samplers": self.order, **{name: getattr(sampling, name) for name in ORDER}}
        body |= {"mirostat": 0, "dynatemp_range": 0.0, "return_tokens": True, "cache_prompt": not ask.cold}
        body |= {} if ask.forced is None else {"logit_bias": [[ask.forced, 100]]}
        return body | {"n_probs": 0 if ask.alternatives is None else max(ask.alternatives, 1)}

    def read(self, document: Any) -> Reply:
        return read_llama_cpp(document)

    def read_event(self, event: Any) -> tuple[bool, int | None]:
        return bool(event.get("content")), event.get("tokens_predicted")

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
