"""Send a candidate requests one at a time, and keep what it answered, what it reused and the state that it left."""

from bisect import bisect, insort
from collections import Counter, defaultdict
from pathlib import Path

from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, SequenceOutput
from parity_lib.core.generation import Sampling, shared_length
from parity_lib.core.passes import PassId
from parity_lib.runtime.outputs import output_of, scores_path
from parity_lib.runtime.worker import Worker
from parity_lib.techniques.prefix_cache import jobs as reuse
from parity_lib.techniques.prefix_cache.evidence import REUSING, Request


def longest_shared(prompt: list[int], texts: list[list[int]]) -> int:
    """The longest start that it shares with any of these sorted texts: that is with a neighbour in their order."""
    place = bisect(texts, prompt)
    return max((shared_length(prompt, text) for text in texts[max(place - 1, 0) : place + 1]), default=0)


class CacheClient:
    """One run's requests, across the sessions that serve them."""

    def __init__(self, inputs: Inputs, folder: Path) -> None:
        self.inputs, self.folder = inputs, folder
        self.items: dict[PassId, list[SequenceOutput]] = {spec.id: [] for spec in REUSING}
        self.requests: list[Request] = []
        self.history: list[list[int]] = []
        """Each prompt with its answer, in sorted order."""
        self.calls: dict[PassId, Counter[str]] = defaultdict(Counter)
        self.worker: Worker
        self.offers: set[str] = set()

    def use(self, worker: Worker) -> None:
        self.worker, self.offers = worker, worker.apply(reuse.attach)

    def forget(self) -> None:
        if "forget" in self.offers:
            self.worker.apply(reuse.forget)

    def item(self, case: int, prompt: list[int], request: str = "") -> SequenceOutput:
        """A request for any prompt, counted as part of this case."""
        kept = shared_length(self.inputs.cases[case].ids, prompt)
        return SequenceOutput(case=case, kept=kept, lead=prompt[kept:], request=request)

    def try_out(self, prompt: list[int], sampling: Sampling) -> tuple[SequenceOutput, int | None, float]:
        """A request that is not judged: its answer, its cached tokens and its seconds."""
        (item,) = self.worker.generate([self.item(0, prompt)], sampling, [self.folder / "unjudged.safetensors"])
        seconds, _, (outcome,) = self.worker.apply(reuse.latest, False)
        insort(self.history, prompt + item.tokens)
        return item, outcome.cached, seconds

    def ask(
        self, pass_id: PassId, asked: list[SequenceOutput], sampling: Sampling, state: bool = False
    ) -> list[SequenceOutput]:
        """One call. A request that was meant to be cold and was not is filed as what it was."""
        numbered = [item.model_copy(update={"number": len(self.requests) + row}) for row, item in enumerate(asked)]
        paths = [scores_path(self.folder, pass_id, item.key) for item in numbered]
        items = self.worker.generate(numbered, sampling, paths)
        seconds, calls, shown = self.worker.apply(reuse.latest, state)
        for item, path, outcome in zip(items, paths, shown, strict=True):
            prompt = item.prompt(self.inputs)
            seen = longest_shared(prompt, self.history)
            insort(self.history, prompt + item.tokens)
            self.requests.append(Request(number=item.key, seen=seen, seconds=seconds, **vars(outcome)))
            filed: PassId = "warm" if pass_id == "cold" and 2 * (outcome.cached or 0) > len(prompt) else pass_id
            if item.digest is not None and filed != pass_id:
                path.rename(scores_path(self.folder, filed, item.key))
            self.items[filed].append(item)
            self.calls[filed] += calls
        return items

    def passes(self) -> list[PassOutput]:
        return [output_of(spec, self.items[spec.id], self.folder) for spec in REUSING if self.items[spec.id]]
