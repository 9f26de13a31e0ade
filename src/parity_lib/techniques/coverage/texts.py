"""The texts of the added cases. They follow from a seed."""

import random
import re
from collections.abc import Iterator
from functools import cache
from itertools import count

from parity_lib.workloads.built_in import prompts

COLOURS = [
    "amber",
    "black",
    "blue",
    "brown",
    "copper",
    "crimson",
    "golden",
    "green",
    "grey",
    "ivory",
    "olive",
    "pink",
    "purple",
    "silver",
    "violet",
    "yellow",
]
THINGS = [
    "anchor",
    "barrel",
    "basket",
    "blanket",
    "bucket",
    "candle",
    "compass",
    "drum",
    "flag",
    "hammer",
    "helmet",
    "kettle",
    "ladder",
    "lantern",
    "mirror",
    "needle",
    "saddle",
    "shovel",
    "telescope",
    "trumpet",
    "umbrella",
    "violin",
    "wheel",
    "whistle",
]
PLACES = [
    "attic",
    "barn",
    "cellar",
    "chapel",
    "garage",
    "harbour",
    "kitchen",
    "library",
    "mill",
    "orchard",
    "stable",
    "tower",
]
KEEPERS = ["baker", "doctor", "farmer", "judge", "miller", "painter", "pilot", "sailor", "tailor", "teacher"]
ENTRIES = (
    "The {item} has the code {code}, and lies in the {place}.",
    "The {keeper} left the {item} in the {place}; its code is {code}.",
    "Code {code} stands for the {item}, which the {keeper} owns.",
)
RECALL = "As noted before, the code of the {item} is"
ECHOES = (" no", " 0,")
"""Repeated, these lead a model to go on repeating."""
PROSE = ("tide-63", "proof-129", "bees-257", "observatory-272", "spanish-127")


def ledger(seed: str, words: int) -> tuple[str, str]:
    """An inventory of at least this many words, and the start of a line that only its first line can complete.

    Every third line repeats the code of an earlier one, which may lie anywhere before it. So distant tokens matter.
    """
    lines, total = [], 0
    for line in _lines(random.Random(seed)):
        lines.append(line)
        if (total := total + len(line[0].split())) >= words:
            break
    return "\n".join(text for text, _ in lines), f"\n{RECALL.format(item=lines[0][1])}"


def _lines(rng: random.Random) -> Iterator[tuple[str, str]]:
    codes: dict[str, int] = {}
    for number in count(1):
        if number % 3 == 0:
            item = rng.choice(list(codes))
            yield f"{RECALL.format(item=item)} {codes[item]}.", item
            continue
        item = f"{rng.choice(COLOURS)} {rng.choice(THINGS)}"
        item = f"{item} no. {number}" if item in codes else item
        codes[item] = rng.randrange(1000, 10_000)
        words = {"item": item, "code": codes[item], "place": rng.choice(PLACES), "keeper": rng.choice(KEEPERS)}
        yield rng.choice(ENTRIES).format(**words), item


@cache
def _passages() -> list[str]:
    """Ordinary prose, from each later sentence to the end of its text. So none begins as a built-in case does."""
    texts = [case.text for case in prompts() if case.id in PROSE]
    return [text[found.start() :] for text in texts for found in re.finditer(r"(?<=[.;] )", text)]


def openings(seed: int, number: int) -> list[str]:
    """So many texts, as far as possible with different beginnings."""
    passages = random.Random(seed).sample(_passages(), len(_passages()))
    return [
        f"{f'{turn}. ' if turn else ''}{passages[index]} {passages[index - 1]}"
        for turn, index in (divmod(each, len(passages)) for each in range(number))
    ]
