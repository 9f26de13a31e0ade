"""Which of a workload's fields reach the model, and which template arguments it gets by default.

Both are found by experiment: encode a case again with one thing changed, and see whether its ids change.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from parity_lib.common.errors import ParityError
from parity_lib.workloads import Case
from parity_lib.workloads.cases import Message

Encode = Callable[[Case], list[int]]
MOST_TRIALS = 32
"""How many cases a value of an argument is tried on."""


def unread_fields(cases: Sequence[Case], encode: Encode) -> list[str]:
    """In words, those that change the ids of no case."""
    holders: dict[str, list[tuple[Case, Callable[[], Case]]]] = {}
    for case in cases:
        for name, without in _removals(case):
            holders.setdefault(name, []).append((case, without))
    return [
        name for name, trials in holders.items() if all(_same_ids(encode, case, without()) for case, without in trials)
    ]


def unread_note(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    return [f"These change nothing in what the reference model sees: {', '.join(names)}."]


def optional_fields(case: Case) -> list[str]:
    return [name for name, _ in _removals(case)]


def _removals(case: Case) -> Iterator[tuple[str, Callable[[], Case]]]:
    """The name of each part that a template may pass over, and a way to make the case without it."""

    def changed(**fields: Any) -> Callable[[], Case]:
        return lambda: case.model_copy(update=fields)

    def without_key(key: str, role: str | None = None) -> Callable[[], Case]:
        turns = case.messages or []
        return lambda: changed(messages=[_blank(turn, key) if role in (None, turn.role) else turn for turn in turns])()

    if case.tools:
        yield '"tools"', changed(tools=None)
    for name in (options := case.chat_template_kwargs or {}):
        others = {key: value for key, value in options.items() if key != name}
        yield f'the template argument "{name}"', changed(chat_template_kwargs=others)
    for role in dict.fromkeys(turn.role for turn in case.messages or [] if turn.content):
        yield f'the content of "{role}" turns', without_key("content", role)
    extras = (pair for turn in case.messages or [] for pair in (turn.model_extra or {}).items())
    for key in dict.fromkeys(key for key, value in extras if value is not None):
        yield f'"{key}" in a turn', without_key(key)


def _blank(turn: Message, key: str) -> Message:
    kept = {name: value for name, value in turn.model_dump().items() if name != key}
    return Message(**kept | {"content": ""} if key == "content" else kept)


def template_defaults(cases: Sequence[Case], arguments: Sequence[str], encode: Encode) -> dict[str, bool | None]:
    """For each argument that switches something, the value that gives what the template does when it is left out."""
    found: dict[str, bool | None] = {}
    for name in arguments:
        silent = [case for case in cases if case.is_templated and name not in case.template_arguments]
        silent = silent[:: len(silent) // MOST_TRIALS + 1]
        values = [
            value
            for value in (False, True, None)
            if all(_same_ids(encode, case, case.with_defaults({name: value})) for case in silent)
        ]
        if values and not {False, True} <= set(values):
            found[name] = values[0]
    return found


def _same_ids(encode: Encode, case: Case, changed: Case) -> bool:
    try:
        return encode(case) == encode(changed)
    except ParityError:  # the template refuses the changed case, so it does read that part
        return False
