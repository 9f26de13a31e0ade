"""How each server is asked for a completion, for its token ids and for its counters."""

import json
import re
import secrets
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from parity_lib.engines.servers.client import Client, MissingError, RefusedError
from parity_lib.engines.servers.replies import Reply, drafts_in, read_completion, read_counters, read_llama_cpp, reading
from parity_lib.errors import ParityError, suggest
from parity_lib.sampling import ORDER, Sampling

COMPLETIONS = "/v1/completions"
GREETING = "Hello"
MLX_DEFAULT = "default_model"
MLX_VERSION = re.compile(r"\d+\.\d+\.\d+\S*-\d+\.\d+\.\d+\S*-(macOS|Linux|Windows)")
FINISHED, CACHE_HITS = "vllm:request_success_total", "vllm:prefix_cache_hits_total"
COUNTER_POLLS, POLL_SECONDS = 20, 0.05
Messages = list[dict[str, str]]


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


class Dialect:
    """Any server with OpenAI's /v1/completions."""

    kind = "OpenAI-compatible server"
    path = COMPLETIONS
    order: tuple[str, ...] = ORDER
    widths: tuple[int, ...] = (20, 10, 5, 2)
    """The numbers of alternatives to try."""
    optional: tuple[dict[str, Any], ...] = (
        {"return_token_ids": True, "return_tokens_as_token_ids": True},
        {"top_k": -1},
        {"min_p": 0.0},
        {"repetition_penalty": 1.0},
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

    def __init__(self, client: Client, model: str, facts: dict[str, Any]) -> None:
        self.client, self.model, self.facts = client, model, facts
        self.extras: dict[str, Any] = {}
        self.logprobs_are_a_switch = False
        self.shared = False
        """Whether its counters moved for requests of others."""

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = ask.sampling
        body: dict[str, Any] = {
            "model": self.model,
            "prompt": ask.prompt,
            "max_tokens": sampling.max_tokens,
            **self.extras,
        }
        body |= {"temperature": sampling.temperature, "top_p": sampling.top_p}
        body |= {"top_k": sampling.top_k} if sampling.top_k else {}
        body |= {} if ask.forced is None else {"logit_bias": {str(ask.forced): 100}}
        body |= {"prompt_logprobs": ask.alternatives} if ask.score_prompt else {}
        if body.pop("seed", None) is not None and sampling.temperature:  # mlx-lm batches no request that has a seed
            body["seed"] = sampling.seed
        body = self.unbatched | body if sampling.max_tokens == 1 else body
        if ask.alternatives is not None and self.logprobs_are_a_switch:
            return body | {"logprobs": True} | ({"top_logprobs": ask.alternatives} if ask.alternatives else {})
        return body | ({} if ask.alternatives is None else {"logprobs": ask.alternatives})

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        """All at once."""
        bodies = [self.body(ask) for ask in asks]
        if len(bodies) == 1:
            return [read_completion(self.client.json(self.path, bodies[0]))]
        with ThreadPoolExecutor(len(bodies)) as pool:
            return list(pool.map(lambda body: read_completion(self.client.json(self.path, body)), bodies))

    def require_answer(self) -> Reply:
        """A refusal is taken for a missing feature only as long as the plainest request is answered."""
        try:
            return self.send([Ask(GREETING, Sampling(max_tokens=1))])[0]
        except RefusedError as error:
            lacks = "; a server of chats alone cannot be checked" * isinstance(error, MissingError)
            raise ParityError(f"{error}{lacks}") from None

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

    def tokenize(self, prompt: str | Messages) -> list[int] | None:
        """The ids that a completion of this text, or of this chat, would run. None if the server does not say."""
        return None

    def count(self, prompt: str | Messages) -> int | None:
        """How many those are, by the bill for one token."""
        body = {"model": self.model, "max_tokens": 1, "temperature": 0, **self.unbatched}
        path, field = (COMPLETIONS, "prompt") if isinstance(prompt, str) else ("/v1/chat/completions", "messages")
        body |= self.extras if field == "prompt" else {}
        usage = self.client.optional(path, body | {field: prompt}, strict=True).get("usage")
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
    optional = ({"top_k": 0, "min_p": 0.0, "seed": 0},)
    misnames = True
    unnamed = MLX_DEFAULT
    unbatched: ClassVar = {"seed": 0}


class Vllm(Dialect):
    kind = "vLLM"
    forces_cold = True
    salt = ""

    def body(self, ask: Ask) -> dict[str, Any]:
        """A new salt hides all that is cached. A warm request has the salt of the cold one before it."""
        self.salt = secrets.token_hex(16) if ask.cold or not self.salt else self.salt
        return super().body(ask) | {"cache_salt": self.salt}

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

    def tokenize(self, prompt: str | Messages) -> list[int] | None:
        return self._ids({"model": self.model, "prompt" if isinstance(prompt, str) else "messages": prompt})


class LlamaCpp(Dialect):
    """Through its own /completion, which alone lists every token."""

    kind = "llama.cpp"
    path = "/completion"
    order = ("top_k", "top_p", "temperature")
    widths = (20,)
    optional = ({"chat_parser": json.dumps({"parsers": [{"type": "epsilon"}], "rules": {}, "root": 0})},)
    """It parses every text as a chat, and answers 500 if that is not UTF-8. This parser reads nothing."""
    lists_ids = True
    forces_cold = True

    def body(self, ask: Ask) -> dict[str, Any]:
        sampling = ask.sampling
        body: dict[str, Any] = {"model": self.model, "prompt": ask.prompt, **self.extras}
        body |= {"n_predict": sampling.max_tokens, "seed": sampling.seed}
        body |= {"samplers": self.order, **{name: getattr(sampling, name) for name in ORDER}}
        body |= {"mirostat": 0, "dynatemp_range": 0.0, "return_tokens": True, "cache_prompt": not ask.cold}
        body |= {} if ask.forced is None else {"logit_bias": [[ask.forced, 100]]}
        return body | {"n_probs": 0 if ask.alternatives is None else max(ask.alternatives, 1)}

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        """Several prompts of one request enter its slots in the same step, so a run can be repeated bit for bit."""
        if len({replace(ask, prompt="") for ask in asks}) > 1:
            with ThreadPoolExecutor(len(asks)) as pool:
                return [reply for (reply,) in pool.map(lambda ask: self.send([ask]), asks)]
        prompts = [ask.prompt for ask in asks] if len(asks) > 1 else asks[0].prompt
        found = self.client.json(self.path, self.body(asks[0]) | {"prompt": prompts})
        with reading("a llama.cpp completion for each prompt"):
            by_index = {each["index"]: each for each in found} if len(asks) > 1 else {0: found}
            return [read_llama_cpp(by_index[index]) for index in range(len(asks))]

    def tokenize(self, prompt: str | Messages) -> list[int] | None:
        body = {"model": self.model}
        if not isinstance(prompt, str):
            prompt = self.client.optional("/apply-template", body | {"messages": prompt}, strict=True).get("prompt", "")
        return self._ids(body | {"content": prompt, "add_special": True}) if prompt else None


def connect(client: Client, served_model: str | None, model: str) -> Dialect:
    """Find out which server this is, and which of its models is meant."""
    with reading("a list of models"):
        cards = {str(card["id"]): card for card in client.optional("/v1/models").get("data") or []}
        owners = {str(card.get("owned_by") or "") for card in cards.values()}
    if owners <= {""} and _is_mlx_lm(client, served_model):
        return MlxLm(client, served_model or MLX_DEFAULT, {})
    name = served_model or (next(iter(cards)) if len(cards) == 1 else model)
    if cards and name not in cards and not (served_model and len(cards) == 1 and owners != {"vllm"}):
        hint = client.quote(suggest(name, cards))
        raise ParityError(f'the server has no model "{client.quote(name)}"; set served_model: {hint}')
    card = cards.get(name, {})
    with reading("a description of its model"):
        if owners == {"vllm"}:
            version = client.optional("/version").get("version")
            return Vllm(client, name, {"version": version, "context": card.get("max_model_len")})
        if owners == {"llamacpp"} and "total_slots" in (found := client.optional("/props")):
            facts = {"version": found.get("build_info"), "slots": found["total_slots"]}
            facts |= {"context": found["default_generation_settings"].get("n_ctx")}
            facts |= {"width": (card.get("meta") or {}).get("n_vocab"), "template": found.get("chat_template")}
            return LlamaCpp(client, name, facts)
    return Dialect(client, name, {})


def _is_mlx_lm(client: Client, served_model: str | None) -> bool:
    """It lists every model in the hub's cache, and loads whichever a request names, so none may be guessed."""
    body = {"model": served_model or MLX_DEFAULT, "prompt": GREETING, "max_tokens": 1}
    return bool(MLX_VERSION.match(str(client.optional(COMPLETIONS, body).get("system_fingerprint"))))
