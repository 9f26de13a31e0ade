"""A workload as one tokenizer turned it into token ids."""

from typing import Literal

from pydantic import BaseModel

from parity_lib.evidence.trace import Span

Task = Literal["causal", "masked", "classifier"]


class Encoded(BaseModel):
    id: str
    kind: str
    ids: list[int]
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


class Inputs(BaseModel):
    workload: str
    available: int
    task: Task
    width: int
    """How many logits the model gives in a row."""
    classes: list[str] = []
    """A classifier's outputs. One more than `width` means that a logit of 0 is appended, as a sigmoid implies."""
    stop_ids: list[int]
    cases: list[Encoded]
    fingerprints: dict[str, str]
    """Of the workload, the tokenizer, its vocabulary and its chat template."""
    disputed: dict[str, list[int]] = {}
    """The ids that the checkpoint's own tokenizer.json gives, for the cases where transformers gives others."""

    def span(self, case: int) -> Span:
        encoded = self.cases[case]
        labels = range(len(self.classes)) if self.task == "classifier" else encoded.labels
        return Span(tuple(encoded.ids), encoded.start, tuple(labels), encoded.answer_row)

    def options(self, case: int) -> list[str]:
        return self.classes if self.task == "classifier" else self.cases[case].options

    def __repr__(self) -> str:
        lengths = [len(case.ids) for case in self.cases]
        return (
            f"{len(self.cases)} cases of {self.workload}: {sum(lengths):,} tokens, "
            f"from {min(lengths)} to {max(lengths)} in a case"
        )
