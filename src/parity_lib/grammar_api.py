"""A whole grammar report's verdict in one call."""

from typing import Any

from parity_lib.api import conclude
from parity_lib.checks.result import Result
from parity_lib.collect.masks import PARAMETERS, plan_trials, replay_calls, time_processor, watch_processor
from parity_lib.collect.prepare import choose_workload, tokenize
from parity_lib.evidence.records import Evidence
from parity_lib.settings import Settings, refuse_unknown

DEFAULTS = {"candidate": "mlx", "workload": "grammar", "dtype": "float32", "max_tokens": 32, "draft": "lookup"}


def check_grammar(*, latency: bool = False, **parameters: Any) -> Result:
    """Check a logits processor. It takes the grammar notebook's parameters, with the same defaults."""
    refuse_unknown(parameters, dict.fromkeys([*PARAMETERS, "out"]))

    def gather(settings: Settings) -> Evidence:
        workload = choose_workload(settings)
        inputs = tokenize(workload, settings)
        watching = watch_processor(plan_trials(workload, inputs, settings), inputs, settings)
        evidence = replay_calls(watching, inputs, settings)
        if latency:
            evidence.timings = time_processor(evidence, settings)
        return evidence

    return conclude(Settings(**DEFAULTS | parameters), gather)
