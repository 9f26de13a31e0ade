"""Markdown in which users' text stays text."""

import re
from collections.abc import Iterable, Sequence

SPECIAL = re.compile(r"[\\`*_\[\]<>|~&$]")
SUMMONS = re.compile(r"(?<=[@#])(?=\w)|(?<=:)(?=//)|(?<=www)(?=\.)")
"""Where GitHub would notify a person, cite an issue or make a link."""


def markdown_text(text: object) -> str:
    line = SPECIAL.sub(r"\\\g<0>", " ".join(str(text).split()))
    return SUMMONS.sub("&#8203;", line)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [[markdown_text(cell) for cell in row] for row in (header, *rows)]
    lines.insert(1, ["---"] * len(header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
