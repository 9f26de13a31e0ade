"""The limits on what a file's values may nest and expand to, checked before anything walks them."""

from typing import Any

import yaml

from parity_lib.errors import ParityError

DEEPEST = 64
TOO_DEEP = f"its values are nested past the limit of {DEEPEST} levels"
LEAST_COST = 16
"""In bytes, what a value takes once it is built, however short its text."""


def require_shallow(value: Any) -> None:
    level = [value]
    for _ in range(DEEPEST + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return
        level = [part for each in level for part in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


def load_yaml(text: str, loader: type[yaml.SafeLoader], most: int) -> list[Any]:
    """Each document, unless its aliases would make it larger than `most` bytes."""
    reader, sizes = loader(text), dict[int, int]()

    def size(node: yaml.Node) -> int:
        if isinstance(node, yaml.ScalarNode):
            return LEAST_COST + len(node.value)
        if id(node) not in sizes:
            parts = [part for pair in node.value for part in pair] if isinstance(node, yaml.MappingNode) else node.value
            sizes[id(node)] = LEAST_COST + sum(map(size, parts))
        return sizes[id(node)]

    nodes = []
    while reader.check_node():
        nodes.append(reader.get_node())
    if sum(map(size, filter(None, nodes))) > most:
        raise ParityError(f"its aliases expand past the limit of {most >> 20} MiB")
    return [reader.construct_document(node) for node in nodes if node]
