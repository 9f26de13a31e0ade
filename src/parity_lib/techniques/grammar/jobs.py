"""What runs beside the model. Each imports its module there, so that no other process imports xgrammar."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from parity_lib.core.engines import EngineSpec
from parity_lib.core.evidence.inputs import Inputs
from parity_lib.runtime.checkpoint import Checkpoint
from parity_lib.runtime.runner import Load, Runner
from parity_lib.techniques.grammar.evidence import Track, UnconstrainedOutput
from parity_lib.techniques.grammar.grammars import Grammar
from parity_lib.techniques.grammar.scripts import SyntheticTest

if TYPE_CHECKING:
    from parity_lib.techniques.grammar.harness import Harness
    from parity_lib.techniques.grammar.watch import Watched

Found = TypeVar("Found")


def plan(
    runner: Runner, checkpoint: Checkpoint, inputs: Inputs, grammars: list[Grammar], owners: list[int], seed: int
) -> list[SyntheticTest]:
    from parity_lib.techniques.grammar import synthetic

    return synthetic.plan(runner, checkpoint, inputs, grammars, owners, seed)


def engine_for(runner: Runner, spec: EngineSpec) -> str | None:
    from parity_lib.techniques.grammar import harness

    return harness.engine_for(runner, spec)


def start(runner: Runner, request: Load, inputs: Inputs, grammars: list[Grammar], maker: EngineSpec | None) -> str:
    from parity_lib.techniques.grammar import harness

    return harness.start(runner, request, inputs, grammars, maker)


def on_harness(runner: Runner, job: "Callable[[Harness], Found]") -> Found:
    return job(runner.kept["Harness"])


def replay(
    runner: Runner,
    checkpoint: Checkpoint,
    inputs: Inputs,
    grammars: list[Grammar],
    free: dict[tuple[int, int], list[int]],
    rows: "list[Watched]",
) -> tuple[list[UnconstrainedOutput], list[Track]]:
    from parity_lib.techniques.grammar import replay

    return replay.replay(runner, checkpoint, inputs, grammars, free, rows)
