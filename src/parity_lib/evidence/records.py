"""What is kept of a run: one engine's `Recording`, and the `Evidence` that sets it beside the reference."""

from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, PrivateAttr

from parity_lib.arrays import Array
from parity_lib.evidence.conversion import Conversion
from parity_lib.evidence.diagnosis import Diagnosis
from parity_lib.evidence.draws import Draws
from parity_lib.evidence.inputs import Departures, Inputs
from parity_lib.evidence.kernels import Invariance, KernelTrial, KernelUse
from parity_lib.evidence.masks import Masks
from parity_lib.evidence.receipts import Baseline, Reuse
from parity_lib.evidence.scoreboard import Scoreboard
from parity_lib.evidence.served import Listed, Served
from parity_lib.evidence.trace import ANY_STOP, Errors, Span, Trace
from parity_lib.precision import Precision
from parity_lib.sampling import Sampling
from parity_lib.thresholds import Thresholds
from parity_lib.workloads import Workload

Mode = Literal[
    "forward", "action", "alone", "batch", "plain", "stop", "sampled", "warm", "cold", "seeded", "restored", "switched"
]
SCORING: tuple[Mode, ...] = ("forward", "action")
"""The passes that score the workload as it is, the second through a decision model's action head. Others decode."""
REUSING: tuple[Mode, ...] = ("warm", "cold", "seeded", "restored", "switched")
"""The requests that are sent to a cache. The first kind must show equivalence, and any can show a fault."""
PROBES: tuple[Mode, ...] = ("stop", "sampled", *REUSING[1:])
"""The passes whose tokens no other path is expected to repeat."""
Whose = Literal["original", "rounded", "candidate", "unknown"]


class Item(BaseModel):
    """What a path did with one case."""

    case: int
    digest: str | None = None
    """The fingerprint of all of its logits."""
    missing_rows: int = 0
    """Rows of logits that it owed, less those that it gave."""
    row: int = 0
    """Its place in the batch."""
    tokens: list[int] = []
    pieces: list[str] = []
    logprobs: list[float] | None = None
    ending: Literal["complete", "silent", "overrun"] = "complete"
    """Silent: before `max_tokens` and with no stop token. Overrun: past a stop token or `max_tokens`."""
    cycles: list[tuple[int, int]] | None = None
    number: int | None = None
    """Its place in a sample, which draws from a case many times."""
    request: str = ""
    """What it asks of a cache."""
    kept: int | None = None
    """How many of the case's tokens begin the prompt, if not all."""
    lead: list[int] = []
    """Tokens that were added to the prompt."""
    lead_text: str = ""
    stop: int | None = None
    """A token that was added to the stop tokens."""
    inferred: bool = False
    """A server gave its text, and the tokens are those that the tokenizer makes of that."""
    broken: bool = False
    """That text went on with part of a character, which names no token."""

    @property
    def key(self) -> int:
        """What no other item of its pass has."""
        return self.case if self.number is None else self.number

    @property
    def drafted(self) -> int:
        return sum(drafted for drafted, _ in self.cycles or [])

    def prompt(self, inputs: Inputs) -> list[int]:
        return inputs.cases[self.case].ids[: self.kept] + self.lead

    @property
    def targets(self) -> list[int]:
        return [*self.tokens, ANY_STOP] if self.ending == "silent" else self.tokens

    def span(self, inputs: Inputs, mode: Mode = "forward") -> Span:
        """The sequence whose rows decide this item: the case itself, or the case and its generated tokens."""
        if not self.targets:
            return inputs.span(self.case, action=mode == "action")
        prompt, stop_ids = self.prompt(inputs), (*inputs.stop_ids, *([] if self.stop is None else [self.stop]))
        ids = (*prompt, *self.targets[:-1])
        return Span(ids, len(prompt) - 1, targets=tuple(self.targets), stop_ids=stop_ids)


class Section(BaseModel):
    """One pass over the workload: scoring it, or decoding from it alone or in batches."""

    mode: Mode
    items: list[Item]
    trace: Trace | None
    """None where the engine gave tokens only."""
    sampling: Sampling | None = None
    """What a sample was asked to follow."""
    listed: Listed | None = None
    """From a server, in place of the trace."""


class Run(BaseModel):
    """An engine at one precision."""

    asked: Precision
    precision: Precision
    """What it was found to run in."""
    presumed: bool = False
    """Only its outputs suggest float32: it gave the same ones whichever dtype was asked for."""
    outputs: Precision | None = None
    """The coarsest format that holds the values of its logits."""
    quantized: bool = False
    sections: list[Section]
    crashes: dict[Mode, str] = {}
    """The passes that did not finish, and why."""
    not_run: list[str] = []
    """In a float32 rerun, the functions that only the 16-bit run called."""
    kernels: KernelUse | None = None
    reuse: Reuse | None = None

    def section(self, mode: Mode) -> Section | None:
        return next((section for section in self.sections if section.mode == mode), None)

    def rung(self, blocks: list["Block"], **more: Any) -> "Rung":
        shared = self.model_dump(include={"asked", "precision", "presumed", "outputs", "crashes", "kernels"})
        return Rung(**shared, blocks=blocks, reuse=self.reuse, **more)


class Side(BaseModel):
    """Where the results of the candidate or of the reference came from."""

    engine: str
    model: str
    device: str
    fingerprints: dict[str, str]
    environment: dict[str, str]
    stored_as: Precision | None = None
    """The format of most tensors in the checkpoint."""
    kept_in_float32: list[str] = []
    speculation: dict[str, str] = {}
    """What drafted for it, and whose loop verified the drafts alone and in a batch."""
    unloaded: str | None = None
    """What shows that it did not run the checkpoint that it was given."""


class OwnTokens(BaseModel):
    """How the candidate's own tokenizer and checkpoint see the workload."""

    differing: dict[str, list[int]]
    """Its ids, for the cases where they are not those of the inputs."""
    template: str
    stop_ids: list[int] | None = None
    temperatures: dict[str, float] = {}
    """A decision model's, for each case."""
    departures: Departures = Departures()


class Recording(BaseModel):
    format: Literal["parity-recording/1"] = "parity-recording/1"
    side: Side
    parameters: dict[str, Any]
    """The workload, limit, seed, dtype and max_tokens that it was made with."""
    workload: Workload
    inputs: Inputs
    own: OwnTokens | None = None
    """None where the engine has no tokenizer of its own."""
    runs: list[Run]
    reorderings: list[Trace] = []
    """From a stock engine only: the float32 floor, which lets the recording serve as a reference."""
    action_reorderings: list[Trace] = []
    words: dict[int, str] = {}
    notes: list[str] = []
    server: Served | None = None
    _scratch: Any = PrivateAttr(default=None)
    """While the recording is fresh, the folder that holds its whole logits and its weights."""

    def __repr__(self) -> str:
        modes = {"forward": "scored", "alone": "decoded alone", "batch": "decoded in batches"}
        modes |= {"plain": "decoded without drafts", "stop": "given a stop token inside a block", "sampled": "sampled"}
        modes |= {"warm": "served warm", "cold": "served cold", "seeded": "sampled for receipts"}
        modes |= {"restored": "restored from disk", "switched": "served after other weights"}
        modes |= {"alone": "decoded alone and cold", "batch": "decoded concurrently"} if self.server else {}
        sections = [section for section in self.runs[0].sections if section.mode != "action"]
        passes = ", ".join(
            f"{len(section.items)} {'requests' if section.mode in REUSING else 'cases'} {modes[section.mode]}"
            for section in sections
        )
        return f"{self.side.engine} in {' and '.join(run.precision for run in self.runs)}: {passes}"


class Block(BaseModel):
    """One section of the candidate beside the reference and the floor. The rows of its arrays correspond."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    mode: Mode
    items: list[Item]
    reference: Trace
    floor: Errors
    candidate: Trace | None = None
    error: Errors | None = None
    stock: Trace | None = None
    stock_items: list[Item] | None = None
    """What the stock path gave for the same cases, where bit-for-bit equality was in question."""
    own_plain: bool = False
    """Whether `stock_items` are the candidate's own plain decoding, one row at a time."""
    sampling: Sampling | None = None
    draws: Draws | None = None
    stock_finite: bool = True
    original_option_logits: np.ndarray | None = None
    loss: np.ndarray | None = None
    """The candidate's KL from the original model, where the reference holds the candidate's weights."""
    listed: Listed | None = None
    """What a server listed. If that has alternatives, `error` and `floor` are taken over them alone."""

    @property
    def told(self) -> Array:
        """The rows for which the candidate gave its numbers, if it gave any."""
        return np.ones(len(self.floor.kl), bool) if self.listed is None else self.listed.told

    @property
    def rests_on_tokens(self) -> bool:
        """Whether it is greedy decoding, most steps of which came with no number."""
        if self.mode in (*SCORING, "sampled") or self.candidate is not None:
            return False
        return 2 * self.told.mean() < 1 if self.listed else any(item.logprobs is None for item in self.items)


class Rung(BaseModel):
    """The comparison at one precision."""

    asked: Precision
    precision: Precision
    presumed: bool = False
    outputs: Precision | None = None
    altered: str | None = None
    """A tensor of the candidate that is further from the original than quantization takes one."""
    weights: Whose = "original"
    """Whose weights the reference holds. Unknown: the original ones, for want of the candidate's lossy ones."""
    exact: bool = True
    """False where errors were estimated from traces."""
    blocks: list[Block]
    crashes: dict[Mode, str] = {}
    other_code: str | None = None
    """In a float32 rerun, what shows that it ran other code than the 16-bit run."""
    kernels: KernelUse | None = None
    reuse: Reuse | None = None

    def block(self, mode: Mode) -> Block | None:
        return next((block for block in self.blocks if block.mode == mode), None)

    @property
    def scores_as_stock(self) -> bool:
        """Whether its forward pass gave the very numbers of the stock path."""
        block = self.block("forward")
        if block is None or block.candidate is None or block.stock is None:
            return False
        return np.array_equal(block.candidate.sketch, block.stock.sketch, equal_nan=True)

    @property
    def compared(self) -> list[Block]:
        """The blocks that can be `identical`. With no forward pass, plain decoding is only the others' yardstick."""
        aside = PROBES if self.block("forward") else (*PROBES, "plain")
        return [block for block in self.blocks if block.mode not in aside]


class Timing(BaseModel):
    """Seconds for one piece of work. The two paths took turns, so the lists pair up."""

    work: str
    stock: list[float]
    candidate: list[float]
    depth: int | None = None
    """For speculation at this depth against plain decoding. Then a pair is the seconds a token for one of `cases`."""
    cases: list[str] = []
    of_kernel: bool = False
    """One kernel against torch's own operation, and not the whole model."""


class Evidence(BaseModel):
    format: Literal["parity-evidence/1"] = "parity-evidence/1"
    parameters: dict[str, Any]
    thresholds: Thresholds = Thresholds()
    reference: Side
    candidate: Side
    inputs: Inputs
    """The ids that the candidate ran."""
    mismatches: dict[str, tuple[list[int], list[int]]] | None
    """The reference's and the candidate's ids, for each case where they differ. None: it has no tokenizer."""
    same_template: bool = True
    departures: Departures = Departures()
    other_stop_ids: tuple[list[int], list[int]] | None = None
    """The reference's and the candidate's stop tokens, if they differ."""
    other_temperatures: dict[str, tuple[float, float]] = {}
    """The reference's and the candidate's temperature, for each case where they differ."""
    imported: bool = False
    """From another tool's file, which holds probabilities and no token ids."""
    rungs: list[Rung]
    words: dict[int, str]
    notes: list[str]
    timings: list[Timing] = []
    baseline: Baseline | None = None
    trials: list[KernelTrial] = []
    invariance: list[Invariance] = []
    masks: Masks | None = None
    """From the grammar notebook, in place of the rungs."""
    scoreboard: Scoreboard | None = None
    """From the faults notebook, in place of the rungs."""
    conversion: Conversion | None = None
    diagnosis: Diagnosis | None = None
    server: Served | None = None
    _sources: dict[str, Any] | None = PrivateAttr(default=None)
    """Where one call made all of it: the files that it read, as they were then."""

    def __repr__(self) -> str:
        if instead := self.masks or self.scoreboard:
            return repr(instead)
        precisions = " and ".join(rung.precision for rung in self.rungs)
        return f"Evidence for {self.scored_positions:,} scored positions, in {precisions}"

    @property
    def scored_positions(self) -> int:
        """Each position of the workload once, and each step that was decoded."""
        blocks = [block for rung in self.rungs for block in rung.blocks if block.mode not in SCORING]
        blocks += [block for rung in self.rungs[:1] for block in rung.blocks if block.mode == "forward"]
        return sum(int(block.told.sum()) if block.mode in SCORING else len(block.floor.kl) for block in blocks)
