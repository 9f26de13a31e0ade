"""A whole grammar report's verdict in one call."""

from typing import Any

from parity_lib.checks.judge import judge
from parity_lib.checks.result import Result
from parity_lib.collect.masks import PARAMETERS, plan_trials, replay_calls, time_processor, watch_processor
from parity_lib.collect.prepare import choose_workload, tokenize
from parity_lib.report.folder import claim, publish, result_files
from parity_lib.settings import Settings, refuse_unknown

DEFAULTS = {"candidate": "mlx", "workload": "grammar", "dtype": "float32", "max_tokens": 32, "draft": "lookup"}


def check_grammar(*, latency: bool = False, **parameters: Any) -> Result:
    """Check a logits processor. It takes the grammar notebook's parameters, with the same defaults."""
    refuse_unknown(parameters, dict.fromkeys([*PARAMETERS, "out"]))
    settings = Settings(**DEFAULTS | parameters)
    if settings.out_folder:
        claim(settings.out_folder)
    workload = choose_workload(settings)
    inputs = tokenize(workload, settings)
    watching = watch_processor(plan_trials(workload, inputs, settings), inputs, settings)
    evidence = replay_calls(watching, inputs, settings)
    if latency:
        evidence.timings = time_processor(evidence, settings)
    result = judge(evidence)
    if settings.out_folder:
        publish(settings.out_folder, result_files(result))
    return result
