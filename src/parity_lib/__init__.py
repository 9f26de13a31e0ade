"""Does a faster inference path give the same answers as its reference?

The names below are imported on first use, so that the command line starts quickly.
"""

import importlib
from typing import Any

_HOMES = {
    "api": ("check", "record_to"),
    "checkpoint_api": ("prove", "settle_proof"),
    "checks.judge": ("judge",),
    "checks.result": ("Check", "Result"),
    "collect.conversion": ("inspect_checkpoint", "measure_checkpoint", "reload_checkpoint"),
    "collect.diagnosis": ("diagnose",),
    "collect.invariance": ("try_invariance",),
    "collect.latency": ("time_paths",),
    "collect.masks": ("plan_trials", "replay_calls", "time_processor", "watch_processor"),
    "collect.measure": ("measure",),
    "collect.prepare": ("choose_workload", "tokenize"),
    "collect.record": ("record",),
    "collect.saved": ("gather_saved",),
    "collect.subject": ("prepare_checkpoint",),
    "engines.kernels.definitions": ("built_in_kernels",),
    "engines.kernels.modules": ("accelerate",),
    "engines.trials": ("Kernel", "time_kernels", "try_kernels"),
    "engines.masks.processor": ("GrammarProcessor", "compile_grammar"),
    "errors": ("ParityError",),
    "evidence.receipt_files": ("load_receipts",),
    "evidence.storage": ("load_evidence", "load_recording"),
    "fingerprints": ("fingerprint_array",),
    "grammar_api": ("check_grammar",),
    "progress": ("track",),
    "report.live": ("Report",),
    "report.spreadsheets": ("to_csv",),
    "review.diff": ("diff",),
    "review.verify": ("verify",),
    "sampling": ("Generation", "Sampling"),
    "scoreboard.api": ("check_faults",),
    "scoreboard.bench": ("Bench",),
    "scoreboard.plants": ("choose_plants",),
    "settings": ("Settings",),
    "suite.testing": ("assert_parity",),
    "workloads": ("load_workload",),
}
_MODULES = {name: module for module, names in _HOMES.items() for name in names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
