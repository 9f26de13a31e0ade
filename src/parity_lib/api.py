"""A whole comparison, or a whole recording, in one call."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from parity_lib.checks.judge import judge
from parity_lib.checks.result import Result
from parity_lib.collect.diagnosis import diagnose
from parity_lib.collect.latency import time_paths
from parity_lib.collect.measure import measure
from parity_lib.collect.prepare import choose_workload, tokenize
from parity_lib.collect.record import record
from parity_lib.collect.saved import gather_saved
from parity_lib.engines.spec import RECORDING_FILE, parse_engine
from parity_lib.errors import ParityError
from parity_lib.evidence.records import Evidence, Recording
from parity_lib.evidence.storage import recording_files
from parity_lib.report.folder import claim, publish, result_files
from parity_lib.review.sources import snapshot
from parity_lib.settings import Settings
from parity_lib.steps import apart, current_run


def check(*, latency: bool = False, **parameters: Any) -> Result:
    """Compare a candidate with its reference. It takes the notebooks' parameters."""

    def gather(settings: Settings) -> Evidence:
        if settings.evidence is not None:
            return gather_saved(settings)
        workload = choose_workload(settings)
        inputs = tokenize(workload, settings)
        evidence = measure(record(workload, inputs, settings), inputs, settings)
        if latency:
            evidence.timings = time_paths(evidence, settings)
        return evidence

    return conclude(Settings(**parameters), gather)


def conclude(settings: Settings, gather: Callable[[Settings], Evidence]) -> Result:
    """Judge and diagnose what `gather` finds, and keep it in `out`. A folder that cannot take it is refused first."""
    if settings.out_folder:
        claim(settings.out_folder)
    run = current_run()
    sources = snapshot(dict(settings)) if settings.out_folder or run else {}
    with apart():
        result = diagnose(judge(gather(settings)), settings)
    result.evidence._sources = sources
    if run:
        run.adopt(result)
    if settings.out_folder:
        publish(settings.out_folder, result_files(result, sources))
    return result


def record_to(folder: str | Path, **parameters: Any) -> Recording:
    """Record the engine that `candidate` names into a folder, to be judged elsewhere."""
    settings, folder = Settings(**parameters), Path(folder).expanduser()
    if parse_engine(settings.candidate).kind == "recording":
        raise ParityError(f'"{settings.candidate}" is a recording already; name an engine')
    claim(folder, RECORDING_FILE)
    settings = settings.model_copy(update={"reference": settings.candidate})  # the reference need not be installed here
    with apart():
        workload = choose_workload(settings)
        recording = record(workload, tokenize(workload, settings), settings, portable=True)
    publish(folder, recording_files(recording), RECORDING_FILE)
    return recording
