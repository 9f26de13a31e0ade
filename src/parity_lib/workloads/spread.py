"""Thin a workload without losing its spread."""

import random
from collections import defaultdict

from parity_lib.workloads.cases import Case


def spread(cases: list[Case], limit: int | None, seed: int) -> list[Case]:
    """Keep `limit` cases, in their order: of every kind, and within a kind from the longest to the shortest."""
    if limit is None or limit >= len(cases):
        return cases
    longest_first = sorted(range(len(cases)), key=lambda index: -cases[index].size)
    kinds: dict[str, list[int]] = defaultdict(list)
    for index in longest_first:
        kinds[cases[index].kind].append(index)
    shares = dict.fromkeys(kinds, 0)
    for _ in range(limit):
        # One of each kind first, and then to the kind that is furthest below its share.
        shares[min(kinds, key=lambda kind: shares[kind] / len(kinds[kind]))] += 1

    rng = random.Random(seed)
    places = [(members, rank) for kind, members in kinds.items() for rank in _ranks(len(members), shares[kind], rng)]
    places.sort(key=lambda place: place[0][place[1]] not in (longest_first[0], longest_first[-1]))
    kept: set[int] = set()
    states: set[str] = set()
    for members, rank in places:
        # Questions about one state are one observation, so a near neighbour about a new state is worth more.
        near = [members[other] for other in _around(rank, len(members)) if members[other] not in kept]
        near = near or [index for index in members if index not in kept]
        kept.add(index := next((index for index in near if cases[index].subject not in states), near[0]))
        states.add(cases[index].subject or "")
    return [cases[index] for index in sorted(kept)]


def _ranks(size: int, count: int, rng: random.Random) -> list[int]:
    """Both ends, and one from each of the equal stretches between them."""
    stretches = max(count - 2, 1)
    edges = [1 + (size - 2) * step // stretches for step in range(stretches + 1)]
    return [0, size - 1, *(rng.randrange(edges[step], edges[step + 1]) for step in range(count - 2))][:count]


def _around(rank: int, size: int, reach: int = 64) -> list[int]:
    """The ranks within reach, the nearest first."""
    return sorted(range(max(rank - reach, 0), min(rank + reach + 1, size)), key=lambda other: abs(other - rank))
