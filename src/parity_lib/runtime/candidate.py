"""The loaded candidate at one precision, as a pass sees it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from parity_lib.common.errors import ParityError
from parity_lib.common.progress import track
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.core.evidence.records import PassOutput, Run, SequenceOutput
from parity_lib.core.generation import Sampling
from parity_lib.core.passes import PassId, PassSpec
from parity_lib.core.settings import Settings
from parity_lib.runtime.asking import BATCHES, KNOWN_ORDER, KNOWN_PENALTIES, STOP_IDS, Asking, Call
from parity_lib.runtime.lengths import context_length
from parity_lib.runtime.outputs import calls_of, decodable, decode_all, output_of, score_all, scores_path
from parity_lib.runtime.runner import Load
from parity_lib.runtime.worker import Loaded, Worker


@dataclass
class Candidate:
    worker: Worker
    request: Load
    loaded: Loaded
    inputs: Inputs
    settings: Settings
    greedy: Sampling
    run: Run
    """It has the outputs of the passes so far."""
    folder: Path
    """For this run's logits."""
    portable: bool
    """Whether the recording is to be saved, and so keeps no whole logits."""
    notes: list[str]
    calls: dict[PassId, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """What the runner's `kernel_calls` counted in each pass."""
    brief: bool = False
    """See `Asking`."""
    afterwards: list[Callable[[], None]] = field(default_factory=list)
    """What is to be done, in order, once the model is unloaded."""

    @property
    def label(self) -> str:
        return f"candidate in {self.run.asked}"

    @property
    def lossy(self) -> bool:
        return self.loaded.quantized or self.settings.budget is not None

    @property
    def decodes(self) -> bool:
        return self.loaded.generates and not self.loaded.streamed and bool(decodable(self.inputs))

    def score(self, spec: PassSpec, cases: Sequence[int] = ()) -> PassOutput | None:
        if not self.loaded.scores or (spec.action_head and self.inputs.actions < 2):
            return None
        return score_all(
            self.worker, self.inputs, spec, self.folder, self.label, not self.portable, self.loaded.streamed, cases
        )

    def decode(
        self, spec: PassSpec, asked: list[SequenceOutput], sampling: Sampling | None = None
    ) -> PassOutput | None:
        """None if it cannot make these requests."""
        able = self.loaded.generates and not self.loaded.streamed and (spec.batch == 1 or self.loaded.batches)
        if not (able and calls_of(self.inputs, asked, spec.batch)):
            return None
        if len({item.key for item in asked}) < len(asked):
            raise ParityError(f'the pass "{spec.id}" asks for a case twice; give each request its own number')
        room = context_length(self.request.checkpoint) - max(len(item.prompt(self.inputs)) for item in asked)
        if (spec.max_tokens or 0) > room:
            raise ParityError(f'the pass "{spec.id}" has too high a max_tokens: the context has room for {room:,}')
        return decode_all(self.worker, self.inputs, spec, asked, sampling or self.greedy, self.folder, self.label)

    def make_calls(self, spec: PassSpec, calls: Callable[[Asking], Iterable[Call]]) -> PassOutput | None:
        if not self.decodes:
            return None
        has = {BATCHES: self.loaded.batches, KNOWN_ORDER: not self.loaded.presumed_order}
        able = (
            self.loaded.features | {"top_k", "top_p", STOP_IDS, KNOWN_PENALTIES} | {name for name in has if has[name]}
        )
        asking = Asking(self.inputs, self.greedy, able, self.brief)

        def answer(call: Call) -> Call:
            paths = [scores_path(self.folder, spec.id, item.key) for item in call]
            return self.worker.generate(call, self.greedy, paths)

        for _ in track([spec], f"{self.label}: {spec.name}"):
            asking.make(calls(asking), answer)
        widest = max((item.row + 1 for item in asking.done), default=0)
        return output_of(spec.model_copy(update={"batch": widest}), asking.done, self.folder) if widest else None
