"""The layers of any torch or MLX model and the blocks inside them, found by their sizes and not by their names."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from parity_lib.runtime.hooks import Named
from parity_lib.runtime.roles import role_of

NUMBERED = re.compile(r"(.*?)(\d+)")
EXPERTS = re.compile("expert|router|indexer|moe(block|layer|mlp|feedforward)?$", re.IGNORECASE)
ALIKE = 0.05
"""Two modules hold the same weights if their counts are within this share. A port may drop or fold a bias."""


@dataclass(frozen=True)
class Part:
    """A layer or one of its children, as both sides can describe it."""

    path: str
    weights: int
    matrices: bool

    @property
    def name(self) -> str:
        return self.path.rpartition(".")[2]

    def weighs_as(self, other: "Part") -> bool:
        return abs(self.weights) > 0 and abs(self.weights - other.weights) <= ALIKE * self.weights


class Layout:
    """The stack of layers is the numbered family of modules that holds the most weights."""

    def __init__(self, model: Any) -> None:
        named = [Named(re.sub(r"\.?_orig_mod", "", path).lstrip("."), module) for path, module in model.named_modules()]
        self.modules = [each for each in named if role_of(f"{each.path}.", {}) == "text"]
        self.children: dict[str, list[Named]] = defaultdict(list)
        self.weights, self.matrices, self.experts = defaultdict[str, int](int), set[str](), set[str]()
        """By path: how many weights lie under it, and whether a matrix or a mixture of experts does."""
        families: dict[str, list[Named]] = defaultdict(list)
        for each in self.modules:
            if not hasattr(each.module, "_orig_mod"):
                self.children[each.path.rpartition(".")[0]].append(each)
                self._count(each)
        for each in (each for members in self.children.values() for each in members):
            if (found := NUMBERED.fullmatch(each.path)) and each.path in self.children and each.path in self.matrices:
                families[found[1]].append(each)
        stack = max(families.values(), key=lambda members: sum(self.weights[each.path] for each in members), default=[])
        self.layers = sorted(stack, key=lambda each: (len(each.path), each.path))

    def _count(self, named: Named) -> None:
        own, names = _own_tensors(named.module), named.path.split(".")
        routes = EXPERTS.search(type(named.module).__name__)
        for path in (".".join(names[:end]) for end in range(1, len(names) + 1)):
            self.weights[path] += sum(size for size, _ in own)
            self.matrices |= {path} if any(dimensions > 1 for _, dimensions in own) else set()
            self.experts |= {path} if routes else set()

    def part(self, named: Named) -> Part:
        return Part(named.path, self.weights[named.path], named.path in self.matrices)

    def layer_of(self, path: str) -> int | None:
        return next((at for at, each in enumerate(self.layers) if f"{path}.".startswith(f"{each.path}.")), None)

    @property
    def leaves(self) -> list[Named]:
        return [each for each in self.modules if each.path and each.path not in self.children]


def _own_tensors(module: Any) -> list[tuple[int, int]]:
    """The count and the dimensions of each. A packed MLX matrix counts for the weights that it stands for."""
    if not isinstance(module, dict):
        return [(each.numel(), each.ndim) for each in module.parameters(recurse=False)]
    if "scales" in module and hasattr(module, "bits"):
        return [(module["weight"].size * 32 // module.bits, 2)]
    return [(each.size, each.ndim) for name, each in module.items() if hasattr(each, "ndim") and name[0] != "_"]


def partner(own: Part, unpaired: list[Part]) -> Part | None:
    """The candidate's block for one of the reference's. `unpaired` are those that ran after the last pair, in order."""
    if named := next((each for each in unpaired if each.name == own.name), None):
        return named
    for each in unpaired:
        if each.weighs_as(own) and each.matrices == own.matrices:
            return each
        if each.matrices and not own.matrices:  # a norm that comes after the next block is another norm
            break
    return None
