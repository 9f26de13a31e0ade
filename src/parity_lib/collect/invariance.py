"""Does a row's result depend on the rows beside it, or on how its sequence was cut up?"""

from typing import Any

from parity_lib.collect.prepare import checkpoint_of
from parity_lib.engines.base import Load
from parity_lib.engines.host import open_session
from parity_lib.engines.spec import parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.kernels import Invariance
from parity_lib.evidence.records import Evidence
from parity_lib.privacy import publishable
from parity_lib.progress import track
from parity_lib.settings import Settings
from parity_lib.steps import step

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
        for rung in track(evidence.rungs, "batch invariance"):
            with open_session(engine, "candidate", settings.timeout) as session:
                session.load(Load(engine, checkpoint_of(settings, "candidate"), rung.asked, settings.device), inputs)
                found += session.apply(_compare_ways, cases, inputs.task, rung.precision)
    except ParityError as error:
        evidence.notes.append(f"Batch invariance was not checked in full ({publishable(error)}).")
    return found


def _compare_ways(*arguments: Any) -> list[Invariance]:
    """Runs beside the model, so that torch is imported only there."""
    from parity_lib.engines.invariance import compare_ways

    return compare_ways(*arguments)
