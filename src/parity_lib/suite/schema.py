"""The layout of reports.yml."""

import shlex
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field, field_validator, model_validator

from parity_lib.common.errors import suggest
from parity_lib.common.privacy import foreign
from parity_lib.core.verdicts import SEVERITY, Verdict
from parity_lib.suite.programs import PORT

FORMAT = "parity-reports/1"
OPERATORS = {"|", "||", "&", "&&", ";", "<", ">", ">>", "2>&1"}
NO_OUT = 'a run takes no "out": its folder is its "name", under outputs/ or under --out'


def _words(command: Any) -> list[str]:
    if not isinstance(command, str):
        raise ValueError("a command is one text")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise ValueError(f"cannot read the command {foreign(command)}: {str(error).lower()}") from None
    if operators := OPERATORS.intersection(words):
        raise ValueError(f'a command runs without a shell, so "{min(operators)}" means nothing; use a script')
    if not words or not words[0]:
        raise ValueError("the command names no program")
    return words


def _axis(values: Any) -> Any:
    if not isinstance(values, list | dict) or not values:
        raise ValueError("takes a list of values, or a mapping from labels to values")
    return values


Text = Annotated[str, Field(pattern=r"\S")]
Command = Annotated[list[str], BeforeValidator(_words)]
OneOrMore = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
MayBeEmpty = BeforeValidator(lambda value: {} if value is None else value)


class Plan(BaseModel):
    format: str = FORMAT
    runs: Any = None

    @field_validator("format")
    @classmethod
    def _known(cls, value: str) -> str:
        if value != FORMAT:
            raise ValueError(f'is "{value}"; this version of parity reads "{FORMAT}"')
        return value


class Run(BaseModel):
    """One item under `runs`. Its matrix makes several entries of it."""

    notebook: Text
    name: Text | None = None
    parameters: Annotated[dict[str, Any], MayBeEmpty] = {}
    matrix: Annotated[dict[str, Annotated[Any, AfterValidator(_axis)]], MayBeEmpty] = {}
    expect: Verdict = "equivalent"
    resource: Text | None = None
    prepare: Annotated[list[Command], OneOrMore] = []
    serve: Command = []
    needs: Annotated[list[Text], OneOrMore] = []

    @field_validator("expect", mode="before")
    @classmethod
    def _a_verdict(cls, value: Any) -> Any:
        if isinstance(value, str) and value not in SEVERITY:
            raise ValueError(f'"{value}" is not a verdict; {suggest(value, SEVERITY)}')
        return str(value) if isinstance(value, str) else value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if "out" in self.parameters.keys() | self.matrix.keys():
            raise ValueError(NO_OUT)
        if both := self.parameters.keys() & self.matrix.keys():
            raise ValueError(f'"{min(both)}" is under both "parameters" and "matrix"')
        if self.serve and not any(PORT in word for word in self.serve):
            raise ValueError(f'"serve" must take its port as {PORT}, so that no other server is checked in its place')
        return self
