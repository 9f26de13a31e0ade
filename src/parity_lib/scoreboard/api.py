"""A whole scoreboard in one call."""

from typing import Any

from parity_lib.api import conclude
from parity_lib.checks.result import Result
from parity_lib.collect.prepare import choose_workload, tokenize
from parity_lib.evidence.records import Evidence
from parity_lib.scoreboard.bench import PARAMETERS, Bench
from parity_lib.scoreboard.plants import choose_plants
from parity_lib.settings import Settings, refuse_unknown

DEFAULTS = {"workload": "quick", "max_tokens": 8}


def check_faults(**parameters: Any) -> Result:
    """Score the verdicts on planted faults. It takes the faults notebook's parameters, with the same defaults."""
    refuse_unknown(parameters, dict.fromkeys([*PARAMETERS, "out"]))

    def gather(settings: Settings) -> Evidence:
        chosen, workload = choose_plants(settings), choose_workload(settings)
        bench = Bench(workload, tokenize(workload, settings), chosen, settings)
        return bench.evidence([bench.run(entry) for entry in chosen])

    return conclude(Settings(**DEFAULTS | parameters), gather)
