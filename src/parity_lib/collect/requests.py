"""Send a candidate requests one at a time, and keep what it answered, what it reused and the state that it left."""

from collections import Counter, defaultdict
from pathlib import Path

from parity_lib.collect.passes import scores_path, section_of
from parity_lib.engines import reuse
from parity_lib.engines.session import Session
from parity_lib.evidence.inputs import Inputs
from parity_lib.evidence.receipts import Request
from parity_lib.evidence.records import REUSING, Item, Mode, Section
from parity_lib.sampling import Sampling, shared_length


class Client:
    """One run's requests, across the sessions that serve them."""

    def __init__(self, inputs: Inputs, folder: Path) -> None:
        self.inputs, self.folder = inputs, folder
        self.items: dict[Mode, list[Item]] = {mode: [] for mode in REUSING}
        self.requests: list[Request] = []
        self.history: list[list[int]] = []
        self.calls: dict[Mode, Counter[str]] = defaultdict(Counter)
        self.session: Session
        self.offers: set[str] = set()

    def use(self, session: Session) -> None:
        self.session, self.offers = session, session.apply(reuse.attach)

    def forget(self) -> None:
        if "forget" in self.offers:
            self.session.apply(reuse.forget)

    def item(self, case: int, prompt: list[int], request: str = "") -> Item:
        """A request for any prompt, counted as part of this case."""
        kept = shared_length(self.inputs.cases[case].ids, prompt)
        return Item(case=case, kept=kept, lead=prompt[kept:], request=request)

    def try_out(self, prompt: list[int], sampling: Sampling) -> tuple[Item, int | None, float]:
        """A request that is not judged: its answer, its cached tokens and its seconds."""
        (item,) = self.session.generate([self.item(0, prompt)], sampling, [self.folder / "unjudged.safetensors"])
        seconds, (outcome,) = self.session.apply(reuse.latest, False)
        self.history.append(prompt + item.tokens)
        return item, outcome.cached, seconds

    def ask(self, mode: Mode, asked: list[Item], sampling: Sampling, state: bool = False) -> list[Item]:
        """One call. A request that was meant to be cold and was not is filed as what it was."""
        numbered = [item.model_copy(update={"number": len(self.requests) + row}) for row, item in enumerate(asked)]
        paths, before = [scores_path(self.folder, mode, item.key) for item in numbered], self.session.kernel_calls()
        items = self.session.generate(numbered, sampling, paths)
        calls = self.session.kernel_calls() - before
        seconds, shown = self.session.apply(reuse.latest, state)
        for item, path, outcome in zip(items, paths, shown, strict=True):
            prompt = item.prompt(self.inputs)
            seen = max((shared_length(prompt, earlier) for earlier in self.history), default=0)
            self.history.append(prompt + item.tokens)
            self.requests.append(Request(number=item.key, seen=seen, seconds=seconds, **vars(outcome)))
            filed: Mode = "warm" if mode == "cold" and 2 * (outcome.cached or 0) > len(prompt) else mode
            if item.digest is not None:
                path.rename(scores_path(self.folder, filed, item.key))
            self.items[filed].append(item)
            self.calls[filed] += calls
        return items

    def sections(self) -> list[Section]:
        return [section_of(mode, items, self.folder) for mode, items in self.items.items() if items]
