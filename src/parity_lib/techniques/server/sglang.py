"""SGLang, through /generate, which names tokens by their ids and scores prompts."""

from itertools import zip_longest
from typing import Any

from parity_lib.core.generation import NEUTRAL
from parity_lib.runtime.asking import KNOWN_ORDER
from parity_lib.techniques.server.dialects import Ask, Dialect, sampler_fields
from parity_lib.techniques.server.replies import Name, Reply, Step, reading, require_finished, step_of


class Sglang(Dialect):
    kind = "SGLang"
    path = "/generate"
    without_path = "this is SGLang, so give an address that serves /generate too"
    order = ("temperature", "top_p", "top_k")
    """It applies both filters to the same distribution, which comes to this."""
    optional = (
        {"top_p": 1.0, "top_k": -1, "min_p": 0.0},
        {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0},
        {"sampling_seed": 0},
    )
    able = frozenset({*NEUTRAL, KNOWN_ORDER})
    forces_cold, streams_deltas = True, False

    def body(self, ask: Ask) -> dict[str, Any]:
        sampler = self.extras | sampler_fields(ask) | {"max_new_tokens": ask.sampling.max_tokens}
        if "sampling_seed" in sampler:
            sampler["sampling_seed"] = ask.sampling.seed
        body = {"text" if isinstance(ask.prompt, str) else "input_ids": ask.prompt, "sampling_params": sampler}
        body |= dict.fromkeys(("cache_salt", "extra_key"), self.salt(ask))  # older releases know only the second
        if ask.alternatives is None:
            return body
        start = 0 if ask.score_prompt else -1
        return body | {"return_logprob": True, "top_logprobs_num": ask.alternatives, "logprob_start_len": start}

    def read(self, document: Any) -> Reply:
        """An entry is [logprob, id, text]. The first position of a prompt has none."""
        with reading("an SGLang completion"):
            meta = document["meta_info"]
            require_finished(reason := meta["finish_reason"]["type"])
            chosen = meta.get("output_token_logprobs") or []
            pairs = zip_longest(chosen, meta.get("output_top_logprobs") or [])
            steps = [step_of(own[1], own[0], _listed(top)) for own, top in pairs]
            return Reply(
                text=document["text"],
                ids=[own[1] for own in chosen] or None,
                steps=steps,
                prompt_steps=[Step(alternatives=_listed(top)) for top in (meta.get("input_top_logprobs") or [])[1:]],
                stopped=reason != "length",
                prompt_tokens=meta["prompt_tokens"],
                generated=meta["completion_tokens"],
                cached=meta.get("cached_tokens"),
            )

    def read_event(self, event: Any) -> tuple[str, int | None]:
        return event.get("text") or "", event.get("meta_info", {}).get("completion_tokens")


def _listed(entries: Any) -> list[tuple[Name, float | None]]:
    return [(token, logprob) for logprob, token, *_ in entries or []]
