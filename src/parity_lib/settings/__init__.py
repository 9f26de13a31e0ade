"""The parameters of a run, checked before any model loads."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator, model_validator

from parity_lib.engines.spec import parse_engine
from parity_lib.errors import ParityError, explain, suggest
from parity_lib.evidence.masks import OPTIONAL
from parity_lib.precision import PRECISIONS, Precision
from parity_lib.privacy import public_name
from parity_lib.settings.checkpoint import CheckpointSettings
from parity_lib.settings.diagnosis import DiagnosisSettings
from parity_lib.settings.fields import Count, Engine, Natural, Temperature, Text, a_number, as_list, as_mapping
from parity_lib.settings.scoreboard import ScoreboardSettings
from parity_lib.settings.server import ServerSettings
from parity_lib.workloads import locate_workload
from parity_lib.workloads.cases import TemplateArguments

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHOICES = {"dtype": PRECISIONS, "require": ("equivalent", "identical"), "loop": ("auto", "parity")}
NOTHING = ("None", "none", "null")
DRAFTS = ("lookup", "mtp")
SAMPLING = ("temperature", "top_k", "top_p", "samples")
DRAFTING = ("draft", "depth", "loop", "adaptive", "draft_vocabulary", "long_tokens", "cross", "speculative")
GRAMMAR = ("engine", "grammar", "skip")
CACHING = ("caching", "temperatures", "splits", "baseline")
DEVICES = ("auto", "cpu", "cuda", "mps")
SHOWN_IF_SET = (
    "subfolder",
    "evidence",
    "timeout",
    *GRAMMAR,
    *CheckpointSettings.model_fields,
    *ServerSettings.model_fields,
    *DiagnosisSettings.model_fields,
    *ScoreboardSettings.model_fields,
)


class Settings(CheckpointSettings, ServerSettings, DiagnosisSettings, ScoreboardSettings, BaseModel):
    """What to compare, on what, and how strictly. docs/parameters.md describes each field."""

    model_config = ConfigDict(frozen=True, protected_namespaces=())

    model: Text = DEFAULT_MODEL
    subfolder: Text | None = None
    candidate: Engine = "torch+eager"
    candidate_model: Text | None = None
    reference: Engine = "torch"
    dtype: Precision = "bfloat16"
    device: Text = "auto"
    evidence: Text | None = None
    workload: Text = "sample"
    chat_template_kwargs: Annotated[TemplateArguments | None, BeforeValidator(as_mapping)] = None
    limit: Count | None = None
    max_tokens: Count = 12
    long_tokens: Count | None = None
    cross: Annotated[int, BeforeValidator(a_number), Field(gt=1)] | None = None
    temperature: Temperature = 0.0
    top_k: Natural = 0
    top_p: Annotated[float, BeforeValidator(a_number), Field(gt=0, le=1)] = 1.0
    samples: Count = 2000
    draft: Text | None = None
    depth: Count = 4
    loop: Literal["auto", "parity"] = "auto"
    adaptive: bool = False
    draft_vocabulary: Count | None = None
    speculative: bool = False
    caching: bool = False
    temperatures: Annotated[list[Temperature], BeforeValidator(as_list), Field(min_length=1)] = [0.6, 1.0]
    splits: Annotated[list[Annotated[Count, Field(gt=1)]], BeforeValidator(as_list)] = [63, 64, 65, 255, 256, 257]
    baseline: Text | None = None
    engine: Text = "auto"
    grammar: Text | dict[str, Any] | None = None
    skip: list[str] = []
    seed: Natural = 0
    require: Literal["equivalent", "identical"] = "equivalent"
    budget: Annotated[float, BeforeValidator(a_number), Field(gt=0, allow_inf_nan=False)] | None = None
    timeout: Annotated[float, BeforeValidator(a_number), Field(gt=0, le=7 * 86_400)] = 1800.0
    trust_remote_code: bool = False
    out: Text | None = None

    def __init__(self, **parameters: Any) -> None:
        refuse_unknown(parameters, type(self).model_fields)
        try:
            super().__init__(**_one_source(parameters) if "evidence" in parameters else parameters)
        except ValidationError as error:
            raise ParityError(f"parameter {explain(error)}") from None

    @field_validator("*", mode="before")
    @classmethod
    def _none_as_text(cls, value: Any, info: Any) -> Any:
        optional = cls.model_fields[info.field_name].default is None
        return None if optional and value in NOTHING else value

    @field_validator(*CHOICES, mode="before")
    @classmethod
    def _one_of(cls, value: Any, info: Any) -> Any:
        if value not in CHOICES[info.field_name]:
            spelt_out = re.sub(r"^fp?(?=\d)", "float", re.sub(r"^bf(?=\d)", "bfloat", str(value)))
            raise ValueError(f'"{value}" is not valid; {suggest(spelt_out, CHOICES[info.field_name])}')
        return value

    @field_validator("skip", mode="before")
    @classmethod
    def _trials_to_skip(cls, value: Any) -> Any:
        names = [] if value in (None, *NOTHING) else value
        names = names.replace(",", " ").split() if isinstance(names, str) else names
        for name in names if isinstance(names, list | tuple) else []:
            if str(name) not in OPTIONAL:
                raise ValueError(f'"{name}" cannot be skipped; {suggest(str(name), OPTIONAL)}')
        return names

    @field_validator("device")
    @classmethod
    def _known_device(cls, value: str) -> str:
        if value not in DEVICES and not re.fullmatch(r"cuda:\d+", value):
            raise ValueError(f'"{value}" is not valid; {suggest(value, DEVICES)}')
        return value

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.require == "identical" and self.budget is not None:
            raise ValueError('"budget" allows a loss, and require=identical allows none; drop one of them')
        if parse_engine(self.candidate).kind == "recording" and self.candidate_model is not None:
            raise ValueError('"candidate_model" cannot change the weights that a recording ran on; drop it')
        if parse_engine(self.reference).bits:
            raise ValueError('"reference" cannot be quantized; quantize the candidate')
        needs_loop = self.loop == "parity" or self.adaptive or self.draft_vocabulary is not None
        if needs_loop and self.draft in (None, "mtp"):
            raise ValueError(
                '"loop", "adaptive" and "draft_vocabulary" choose parity\'s own loop; set draft to lookup or to a model'
            )
        if self.caching and self.speculates and parse_engine(self.candidate).kind != "server":
            raise ValueError('"caching" and speculation are checked one at a time; drop one of them')
        if self.caching and parse_engine(self.reference).kind == "recording":
            raise ValueError('"reference" must score the prompts that a cache is sent, so it cannot be a recording')
        locate_workload(self.workload)
        return self

    @property
    def speculates(self) -> bool:
        return self.draft is not None or self.speculative

    def public(self) -> dict[str, Any]:
        """The parameters as a report shows them: without `out`, and with no path of this machine."""
        values = dict(self) | {role: parse_engine(getattr(self, role)).name for role in ("candidate", "reference")}
        del values["out"]
        for name in SHOWN_IF_SET:
            if values[name] == type(self).model_fields[name].default:
                del values[name]
        return {name: public_name(value) if isinstance(value, str) else value for name, value in values.items()}

    @property
    def out_folder(self) -> Path | None:
        return None if self.out is None else Path(self.out).expanduser()


def _one_source(parameters: dict[str, Any]) -> dict[str, Any]:
    """Where `evidence` is a parameter, it is that or two recordings."""
    optional = ("evidence", "candidate", "reference", "budget")
    given = {name: value for name, value in parameters.items() if name not in optional or value not in (None, *NOTHING)}
    if "evidence" in given and (others := given.keys() & {"candidate", "reference", "budget"}):
        raise ParityError(f'"evidence" holds a whole comparison, so "{min(others)}" does not apply; drop one of them')
    if "evidence" not in given and not {"candidate", "reference"} <= given.keys():
        raise ParityError('give two recordings as "candidate" and "reference", or a file or a report as "evidence"')
    return given


def refuse_unknown(given: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for name in given:
        if name not in known:
            raise ParityError(f'unknown parameter "{name}"; {suggest(name, known)}')
