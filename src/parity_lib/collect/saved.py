"""Evidence for which no model runs: from two recordings, from an earlier report, or from another tool's file."""

from pathlib import Path

from parity_lib.collect.measure import measure
from parity_lib.collect.prepare import choose_workload, recording_of
from parity_lib.engines.spec import RECORDING_FILE, parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.laya_import import import_laya
from parity_lib.evidence.records import Evidence
from parity_lib.evidence.storage import load_evidence
from parity_lib.privacy import public_name
from parity_lib.settings import Settings
from parity_lib.steps import step
from parity_lib.thresholds import Thresholds


@step
def gather_saved(settings: Settings) -> Evidence:
    """What `evidence` names or, without it, the recording `candidate` beside the recording `reference`."""
    if settings.evidence is None:
        return _from_recordings(settings)
    path, name = Path(settings.evidence).expanduser(), public_name(settings.evidence)
    if (path / RECORDING_FILE).is_file():
        raise ParityError(f'"{name}" is a recording; give it as candidate, and another as reference')
    if not path.is_dir():
        return import_laya(path, {"evidence": name, "require": settings.require, "budget": None})
    evidence = load_evidence(path)
    evidence.thresholds = Thresholds()  # those that it brings could be wide enough to pass anything
    evidence.parameters |= {"evidence": name} | ({"require": "identical"} if settings.require == "identical" else {})
    return evidence


def _from_recordings(settings: Settings) -> Evidence:
    candidate, reference = recording_of(settings, "candidate"), recording_of(settings, "reference")
    if candidate is None or reference is None:
        role = "candidate" if candidate is None else "reference"
        raise ParityError(
            f'the {role} "{parse_engine(getattr(settings, role)).name}" is not a recording; make one with parity '
            "record, or use the torch notebook, which runs engines"
        )
    choose_workload(settings)  # refuses two recordings of different cases
    return measure(candidate, reference.inputs, settings)
