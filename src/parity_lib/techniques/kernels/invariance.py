"""Does a row's result depend on the rows beside it, or on how its sequence was cut up?"""

from parity_lib.common.errors import ParityError
from parity_lib.common.precision import Precision
from parity_lib.common.privacy import publishable
from parity_lib.common.progress import track
from parity_lib.common.steps import step
from parity_lib.core.evidence.inputs import Task
from parity_lib.core.evidence.records import Evidence
from parity_lib.core.plugins import parse_engine
from parity_lib.core.settings import Settings
from parity_lib.runtime.host import open_worker
from parity_lib.runtime.runner import Load, Runner
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.techniques.kernels.evidence import Invariance

LONGEST = 160


@step
def try_invariance(evidence: Evidence, settings: Settings) -> list[Invariance]:
    """The workload's shortest, middle and longest cases, in each precision that the candidate was judged in."""
    engine, inputs = parse_engine(settings.candidate), evidence.inputs
    by_length = sorted((case.ids for case in inputs.cases), key=len)
    cases = [by_length[index][:LONGEST] for index in (len(by_length) // 2, -1, 0)]
    found: list[Invariance] = []
    try:
        if engine.kind == "recording":
            raise ParityError("a recording cannot run again")
        for comparison in track(evidence.comparisons, "batch invariance"):
            with open_worker(engine, "candidate", settings.timeout) as worker:
                worker.load(
                    Load(engine, checkpoint_of(settings, "candidate"), comparison.asked, settings.device), inputs
                )
                found += worker.apply(_compare_ways, cases, inputs.task, comparison.precision)
    except ParityError as error:
        evidence.notes.append(f"Batch invariance was not checked in full ({publishable(error)}).")
    return found


def _compare_ways(runner: Runner, cases: list[list[int]], task: Task, precision: Precision) -> list[Invariance]:
    """Runs beside the model, so that torch is imported only there."""
    from parity_lib.techniques.kernels.other_ways import compare_ways

    return compare_ways(runner, cases, task, precision)
