"""The types of parameters, which take them as a notebook or a command line gives them."""

import os
from collections.abc import Callable, Hashable
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from parity_lib.common.errors import ParityError, suggest
from parity_lib.common.strict_yaml import as_text, parse, typed
from parity_lib.core.loaded_models import as_function

NOTHING = ("None", "none", "null")


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float):
        raise ValueError(f"expected text and got {value!r}; papermill's -p turns digits into numbers, so use -r")
    if isinstance(value, str) and not value.strip():
        raise ValueError("is empty")
    return value


def _engine(value: Any) -> Any:
    if callable(value := as_function(_text(value))) or isinstance(value, str):
        return value
    raise ValueError(f"expected an engine's name, a function or a loaded model, and got a {type(value).__name__}")


def a_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number and got {value}")
    return value


def as_list(value: Any) -> Any:
    """A command line gives a list as `[a, b]`, `a,b` or `a`. Each item then takes the type of its parameter."""
    if isinstance(value, str):
        try:
            value = [] if value in NOTHING else as_text(parse(f"[{value.strip().strip('[]()')}]"))
        except ParityError:
            value = value.split(",")  # such as a case's id that is no YAML
    values = list(value) if isinstance(value, list | tuple) else [] if value is None else [value]
    return list({_identity(each): each for each in values}.values())


def _identity(value: Any) -> Hashable:
    """A model that is a mapping, alone or with its tokenizer, would be compared by its tensors."""
    return value if isinstance(value, Hashable) and not isinstance(value, tuple) else (id(value),)


def one_of(*choices: str) -> BeforeValidator:
    def check(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f'"{value}" is not valid; {suggest(str(value), choices)}')
        return value

    return BeforeValidator(check)


def as_mapping(value: Any) -> Any:
    """A command line gives it as JSON or YAML. An empty one is none."""
    if isinstance(value, str):
        try:
            value = typed(parse(value))
        except ParityError as error:
            raise ValueError(str(error)) from None
    if not isinstance(value, dict | None):
        raise ValueError('expected names with values, as in {"enable_thinking": false}')
    return value or None


Text = Annotated[str, BeforeValidator(_text)]
Engine = Annotated[str | Callable[..., Any], BeforeValidator(_engine)]
Count = Annotated[int, BeforeValidator(a_number), Field(gt=0)]
Temperature = Annotated[float, BeforeValidator(a_number), Field(ge=0, allow_inf_nan=False)]
Natural = Annotated[int, BeforeValidator(a_number), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(a_number), Field(gt=0, allow_inf_nan=False)]
Names = Annotated[list[Annotated[str, BeforeValidator(lambda name: str(name))]], BeforeValidator(as_list)]
"""papermill turns a name of digits into a number."""
Words = Annotated[Names, AfterValidator(lambda names: [word for name in names for word in name.split()])]
"""Names that hold no space, so that spaces part them too."""
