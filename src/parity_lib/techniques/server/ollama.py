"""Ollama, through /api/generate. Its /v1/completions wraps a prompt in the chat template, and has no logprobs."""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from parity_lib.core.generation import NEUTRAL, PENALTIES, Sampling
from parity_lib.techniques.server.codec import BROKEN
from parity_lib.techniques.server.dialects import Ask, Chat, Dialect, llama_cpp_fields
from parity_lib.techniques.server.replies import Reply, read_entry, reading

PENALTY_WINDOW = 2048
"""Its docs offer -1 for the whole context, and that switches the penalties off."""


class Ollama(Dialect):
    kind = "Ollama"
    path = "/api/generate"
    without_path = "this is Ollama, whose /v1 cannot run a prompt as it is, so give an address that serves /api too"
    order = ("top_k", "top_p", "min_p", "temperature")
    able = frozenset(NEUTRAL)
    widths = (20,)
    optional = ()
    cache = "float16"

    def body(self, ask: Ask) -> dict[str, Any]:
        """It always asks for logprobs: nothing else says which tokens a text is made of.

        It gets every setting, which overrides its defaults, such as a `repeat_penalty` of 1.1, and the Modelfile's.
        """
        options = llama_cpp_fields(ask) | {"typical_p": 1}
        options |= {"repeat_last_n": PENALTY_WINDOW} if ask.sampling.active & PENALTIES.keys() else {}
        body = {"model": self.model, "prompt": ask.prompt, "raw": True, "think": False, "stream": False}
        listing = {"logprobs": True, "top_logprobs": ask.alternatives or 0}
        return body | listing | {"options": options | {"num_predict": ask.sampling.max_tokens}}

    def read(self, document: Any) -> Reply:
        """It gives up on a long run of one token, and then the reply is not `done` and has no counts."""
        with reading("an Ollama completion"):
            return Reply(
                text=document["response"],
                steps=[read_entry(entry) for entry in document.get("logprobs") or []],
                stopped=document.get("done_reason") == "stop",
                prompt_tokens=document.get("prompt_eval_count"),
                generated=document.get("eval_count"),
            )

    def read_event(self, event: Any) -> tuple[str, int | None]:
        return event.get("response") or "", event.get("eval_count")

    def send(self, asks: Sequence[Ask]) -> list[Reply]:
        return [self._readable(ask, reply) for ask, reply in zip(asks, super().send(asks), strict=True)]

    def _readable(self, ask: Ask, reply: Reply) -> Reply:
        """The part before the first token that is not whole characters. Ollama may drop that, and not say where."""
        if reply.text and not reply.steps:  # a release that has no logprobs
            return reply
        steps = list(takewhile(lambda step: BROKEN not in str(step.token), reply.steps))
        dropped = reply.generated != len(reply.steps) + reply.stopped
        if not dropped and len(steps) == len(reply.steps):
            return reply
        if dropped and 0 < len(steps) < ask.sampling.max_tokens:  # a shorter completion that is whole shows where
            (shorter,) = self.send([replace(ask, sampling=replace(ask.sampling, max_tokens=len(steps)))])
            pairs = takewhile(lambda pair: pair[0].token == pair[1].token, zip(steps, shorter.steps, strict=False))
            steps = [step for step, _ in pairs]
        text = "".join(str(step.token) for step in steps) or BROKEN
        changes = {"text": text, "steps": steps, "generated": len(steps), "stopped": False, "cut": True}
        return reply.model_copy(update=changes)

    def weights_file(self) -> str | None:
        modelfile = self.client.optional("/api/show", {"model": self.model}).get("modelfile")
        found = re.search(r"^FROM (.+)$", str(modelfile), re.MULTILINE)
        return found[1] if found else None

    def count(self, prompt: str | Chat) -> int | None:
        if isinstance(prompt, str):
            return self.send([Ask(prompt, Sampling(max_tokens=1))])[0].prompt_tokens
        return super().count(prompt)
