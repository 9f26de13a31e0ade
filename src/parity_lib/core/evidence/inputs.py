"""A workload as one tokenizer turned it into token ids."""

from collections.abc import Sequence
from typing import Literal

from pydantic import BaseModel, Field

from parity_lib.core.evidence.trace import Question, ScoringRequest
from parity_lib.core.slots import Extensible, stored_under
from parity_lib.workloads import Case

Task = Literal["causal", "masked", "classifier", "decision"]


class Decision(BaseModel):
    """A case as a decision model takes it. Such a model gives one logit for each option that it is shown."""

    question: Question
    batch: list[int]
    """The cases that are answered in one padded batch, this one among them."""
    temperature: float
    """What the model's `predict` divides these logits by."""
    dropped: int
    """How many tokens of the state, the question and the options the model's own limits cut off."""


class Encoded(BaseModel):
    id: str
    kind: str
    ids: list[int]
    segments: list[int] = []
    """The token type of each id. Empty where all are 0."""
    pieces: list[str] = []
    """The text of each token."""
    group: int = 0
    """Cases of one group are not independent: one repeats or begins another, or they ask about one state."""
    start: int = 0
    """The first row that is scored. The rows before it belong to a prefix that an earlier case has too."""
    question: str | None = None
    options: list[str] = []
    labels: list[int] = []
    answer_row: int = -1
    decode: bool = False
    max_tokens: int | None = None
    """For a case that is decoded for longer than the others."""
    decision: Decision | None = None


class AddedCase(Encoded):
    """One that parity adds to the workload."""

    rows: list[int] = []
    """The positions that are scored, if not all."""
    stride: int = 1
    """For its answers; see `ScoringRequest`."""
    source: Case | None = None
    """For a chat that both sides render."""


class Departures(BaseModel):
    """How the candidate's handling of the cases differs from the reference's, beyond the ids themselves."""

    segments: dict[str, tuple[list[int], list[int]]] = {}
    """The reference's and the candidate's, for each case with the same ids and other segments."""
    defaults: dict[str, bool | None] = {}
    """The template arguments that it had to be given, since by itself it takes other values."""
    rendered: list[str] = []
    """The cases whose ids differ because it makes another text of the chat."""
    no_template: bool = False
    """It has none, so the added chats were not compared."""


class Inputs(Extensible):
    workload: str
    available: int
    task: Task
    vocab_size: int = stored_under("width")
    """How many logits the model gives in a row; a decision model, at most."""
    classes: list[str] = []
    """A classifier's outputs. One more than `vocab_size` means that a logit of 0 is appended, as a sigmoid implies."""
    actions: int = 0
    """How many logits a decision model's action head gives."""
    stop_ids: list[int]
    cases: list[Encoded]
    added: list[AddedCase] = []
    """They are numbered after the workload's."""
    rope_switch: int | None = None
    """A longer sequence has other RoPE frequencies at all of its positions."""
    fingerprints: dict[str, str]
    """Of the workload, the tokenizer, its vocabulary and its chat template."""
    disputed: dict[str, list[int]] = {}
    """The ids that the checkpoint's own tokenizer.json gives, for the cases where transformers gives others."""
    template_defaults: dict[str, bool | None] = {}
    """What the chat template does where a switch, such as `enable_thinking`, is left out."""
    on_other_days: dict[str, list[list[int]]] = Field(default={}, exclude=True)
    """For a case that holds the date, its ids by a real clock. They change daily, and so are not saved."""
    stride: int = 1
    """Above 1 where the logits are too many to keep whole; see `ScoringRequest`."""
    notes: list[str] = []
    """What of the workload did not reach the model, or did in a way that its author may not expect."""

    def case(self, number: int) -> Encoded:
        return self.cases[number] if number < len(self.cases) else self.added[number - len(self.cases)]

    def added_of(self, kind: str) -> list[int]:
        """The numbers of the added cases of this kind."""
        return [number for number, case in enumerate(self.added, len(self.cases)) if case.kind == kind]

    def spellings(self, case: Encoded) -> list[list[int]]:
        """Its ids, and those that an engine with a clock of its own may give."""
        return [case.ids, *self.on_other_days.get(case.id, [])]

    def span(self, case: int, action: bool = False) -> ScoringRequest:
        encoded = self.case(case)
        if encoded.decision is not None:
            members = encoded.decision.batch
            batch = tuple(other.question for member in members if (other := self.cases[member].decision))
            options = () if action else tuple(encoded.labels)
            return ScoringRequest(
                tuple(encoded.ids), labels=options, batch=batch, row=members.index(case), action=action
            )
        labels = range(len(self.classes)) if self.task == "classifier" else encoded.labels
        ids, segments = tuple(encoded.ids), tuple(encoded.segments)
        if isinstance(encoded, AddedCase):
            return ScoringRequest(ids, labels=tuple(labels), rows=tuple(encoded.rows))
        return ScoringRequest(
            ids, encoded.start, tuple(labels), encoded.answer_row, segments=segments, stride=self.stride
        )

    def positions(self, span: ScoringRequest) -> Sequence[int]:
        """Where a span's rows of logits are. A decision counts as made at its last token, so lengths can be sliced."""
        if self.task == "decision":
            return range(len(span.ids) - 1, len(span.ids))
        return span.rows or range(span.start, 1 if self.task == "classifier" else len(span.ids))

    def options(self, case: int) -> list[str]:
        return self.classes if self.task == "classifier" else self.case(case).options

    def __repr__(self) -> str:
        lengths = [len(case.ids) for case in self.cases]
        return (
            f"{len(self.cases)} cases of {self.workload}: {sum(lengths):,} tokens, "
            f"from {min(lengths)} to {max(lengths)} in a case"
        )
