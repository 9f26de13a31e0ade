"""The sets of questions that laya ships."""

from typing import Any

from parity_lib.common.errors import require_modules

PRESETS = ("triage", "moderation", "guard", "router", "email")


def question_sets() -> dict[str, tuple[str, dict[str, Any]]]:
    """For each, the field of the state that its questions read, and their definitions."""
    require_modules("this workload", ["laya"], "laya")
    from laya import presets

    sets = {name: getattr(presets, f"{name}_questions")() for name in PRESETS}
    return {name: (presets.state_field(questions), questions) for name, questions in sets.items()}
