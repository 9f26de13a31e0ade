"""Thin a workload without losing its spread."""

import random
from collections import defaultdict

from parity_lib.workloads.cases import Case


def spread(cases: list[Case], limit: int | None, seed: int) -> list[Case]:
    """Keep `limit` cases, in their order: of every kind, and within a kind from the longest to the shortest."""
    if limit is None or limit >= len(cases):
        return cases
    kinds: dict[str, list[int]] = defaultdict(list)
    for index in sorted(range(len(cases)), key=lambda index: -cases[index].size):
        kinds[cases[index].kind].append(index)
    shares = dict.fromkeys(kinds, 0)
    for _ in range(limit):
        # One of each kind first, and then to the kind that is furthest below its share.
        shares[min(kinds, key=lambda kind: shares[kind] / len(kinds[kind]))] += 1
    rng = random.Random(seed)
    kept = [index for kind, share in shares.items() for index in _across(kinds[kind], share, rng)]
    return [cases[index] for index in sorted(kept)]


def _across(longest_first: list[int], count: int, rng: random.Random) -> list[int]:
    """Both ends, and one from each of the equal stretches between them."""
    if count <= 2:
        return [longest_first[0], longest_first[-1]][:count]
    middle, stretches = longest_first[1:-1], count - 2
    edges = [len(middle) * step // stretches for step in range(stretches + 1)]
    inner = [rng.choice(middle[edges[step] : edges[step + 1]]) for step in range(stretches)]
    return [longest_first[0], *inner, longest_first[-1]]
