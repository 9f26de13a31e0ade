"""Set the fields that a user asks for in a twin's config."""

import copy
from collections.abc import Mapping

from parity_lib.common.errors import ParityError, suggest
from parity_lib.miniatures.sizes import Config

APART = ("rope_theta", "partial_rotary_factor")
"""What the older layout has beside `rope_scaling`, and the newer inside `rope_parameters`."""


def text_of(config: Config) -> Config:
    return config.get("text_config") or config


def older_rope(rope: Config) -> Config:
    scaling = {name: value for name, value in rope.items() if name not in APART}
    apart = {name: rope[name] for name in APART if name in rope}
    return apart | {"rope_scaling": None if rope.get("rope_type") == "default" else scaling}


def changed(small: Config, full: Config, changes: Config, aliases: Mapping[str, str]) -> Config:
    """A name is of the text model's field, or a path such as `vision_config.patch_size`. `full` has the defaults."""
    small = copy.deepcopy(small)
    for path, value in changes.items():
        names = path.split(".")
        text, part, known = text_of(small), small, full
        if names[0] in text_of(full) | text or names[0] not in full | small:
            part, known = text, text_of(full)
        for depth, name in enumerate(names, 1):
            fields = known | part | dict.fromkeys((*APART, "rope_scaling") if "rope_parameters" in known else ())
            if name not in fields or (depth < len(names) and not isinstance(part.get(name, known.get(name)), dict)):
                raise ParityError(f'its config has no field "{path}" to set; {suggest(name, fields)}')
            if depth < len(names):
                part, known = part.setdefault(name, {}), known.get(name) or {}
        same = {each for pair in aliases.items() if name in pair for each in pair if each in part}
        part.update(dict.fromkeys({name, *same}, value))
        _one_rope(text, names[0])
    return small


def _one_rope(text: Config, changed: str) -> None:
    """A config that has both layouts must say one thing in them."""
    if "rope_type" not in (text.get("rope_parameters") or {}):
        return
    if changed == "rope_parameters":
        text |= {name: value for name, value in older_rope(text[changed]).items() if name in text}
    elif changed in APART:
        text["rope_parameters"][changed] = text[changed]
    elif changed == "rope_scaling":
        apart = {name: value for name, value in text["rope_parameters"].items() if name in APART}
        text["rope_parameters"] = apart | (text[changed] or {"rope_type": "default"})
