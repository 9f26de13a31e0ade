"""The workloads that ship with parity. Their texts are in data/."""

import json
from collections.abc import Callable
from itertools import groupby
from pathlib import Path
from typing import Any

from parity_lib.common.defaults import FEWEST_CASES
from parity_lib.common.strict_yaml import as_text, parse
from parity_lib.workloads.cases import Case
from parity_lib.workloads.files import read_cases
from parity_lib.workloads.laya_format import laya_fields

DATA = Path(__file__).parent / "data"

QUICK_SHORT = ("proverb", "sql", "german", "counting", "python", "russian", "recipe", "chat-one-word")
QUICK_LONG = ("tide-63", "shell-65", "observatory-272")
QUICK_QUESTIONS = ("routing/parcel/team", "urgency/leak/today", "tone/praise/warmth")
SAMPLE_LEAVES_OUT = ("observatory-272", "chat-long", "ledger-520")
SAMPLE_STEP = 4
"""From one state to the next, the sample moves on by this many questions, and so meets every set and type."""


def prompts() -> list[Case]:
    return read_cases(DATA / "prompts.yaml")


def chats() -> list[Case]:
    """With a system turn, tools, a tool's result and thinking."""
    return read_cases(DATA / "chats.yaml")


def _question_data() -> dict[str, Any]:
    return as_text(parse((DATA / "questions.yaml").read_text(encoding="utf-8")))


def questions() -> list[Case]:
    """Every question of every set, about every state."""
    data = _question_data()
    return [
        Case(id=f"{set_name}/{state_name}/{question_name}", state=state, **question)
        for state_name, state in data["states"].items()
        for set_name, question_set in data["sets"].items()
        for question_name, question in question_set.items()
    ]


def presets() -> list[Case]:
    """laya's ready-made questions about every state, and about all of them in one, which fills its context."""
    from parity_lib.workloads.laya_presets import question_sets

    states = _question_data()["states"]
    states["inbox"] = "\n".join(states.values())
    return [
        Case(
            id=f"{set_name}/{state_name}/{question_name}",
            state=json.dumps({field: text}, ensure_ascii=False),
            **laya_fields(definition),
        )
        for set_name, (field, definitions) in question_sets().items()
        for state_name, text in states.items()
        for question_name, definition in definitions.items()
    ]


def sample() -> list[Case]:
    """The prompts at every length boundary, and one question about each state."""
    by_state = [list(cases) for _, cases in groupby(questions(), key=lambda case: case.state)]
    asked = [cases[number * SAMPLE_STEP % len(cases)] for number, cases in enumerate(by_state)]
    return [case for case in prompts() if case.id not in SAMPLE_LEAVES_OUT] + asked


def quick() -> list[Case]:
    cases = {case.id: case for case in prompts() + questions()}
    scored_only = [cases[name].model_copy(update={"decode": False}) for name in QUICK_LONG + QUICK_QUESTIONS]
    return [cases[name] for name in QUICK_SHORT] + scored_only


def decode_enough(cases: list[Case]) -> list[Case]:
    """Long built-in cases skip decoding only to save time. The shortest take it up if `limit` has left too few."""
    skipping = sorted((case for case in cases if case.decode is False), key=lambda case: case.size)
    needed = skipping[: max(FEWEST_CASES - (len(cases) - len(skipping)), 0)]
    return [case.model_copy(update={"decode": True}) if case in needed else case for case in cases]


BUILT_IN: dict[str, Callable[[], list[Case]]] = {
    "prompts": prompts,
    "questions": questions,
    "presets": presets,
    "sample": sample,
    "quick": quick,
    "speculative": lambda: read_cases(DATA / "speculative.yaml"),
    "grammar": lambda: read_cases(DATA / "grammar.yaml"),
}
