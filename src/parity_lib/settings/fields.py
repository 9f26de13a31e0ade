"""The types of parameters, which take them as a notebook or a command line gives them."""

import os
from collections.abc import Callable
from typing import Annotated, Any

import yaml
from pydantic import BeforeValidator, Field

from parity_lib.errors import ParityError
from parity_lib.strict_yaml import parse, typed


def _text(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, int | float):
        raise ValueError(f"expected text and got {value!r}; papermill's -p turns digits into numbers, so use -r")
    if isinstance(value, str) and not value.strip():
        raise ValueError("is empty")
    return value


def a_number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError(f"expected a number and got {value}")
    return value


def as_list(value: Any) -> Any:
    """A command line gives `[0.6, 1.0]` or `0.6,1.0` as text."""
    try:
        value = yaml.safe_load(f"[{value.strip().strip('[]()')}]") if isinstance(value, str) else value
    except yaml.YAMLError:
        raise ValueError(f'expected a list and got "{value}"') from None
    values = list(value) if isinstance(value, list | tuple) else [value]
    return [each for index, each in enumerate(values) if each not in values[:index]]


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
Engine = Annotated[str | Callable[..., Any], BeforeValidator(_text)]
Count = Annotated[int, BeforeValidator(a_number), Field(gt=0)]
Temperature = Annotated[float, BeforeValidator(a_number), Field(ge=0, allow_inf_nan=False)]
Natural = Annotated[int, BeforeValidator(a_number), Field(ge=0)]
