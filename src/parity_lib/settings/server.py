"""The parameters of a candidate that is a server."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from parity_lib.engines.spec import is_url, parse_engine
from parity_lib.sampling import ORDER
from parity_lib.settings.fields import Natural, Text, a_number, as_list

NEEDS_DTYPE = (
    '"dtype" is not set, and a server does not state it; give the coarsest of its weights, arithmetic and cache'
)
NOT_FOR_SERVERS = {
    "candidate_model": (None, "cannot change the weights of a server; to pick one of its models, set served_model"),
    "require": ("equivalent", "cannot be identical for a server, which shows no whole logits"),
    "baseline": (None, "pins the state of a cache, which a server does not show"),
}


class ServerSettings(BaseModel):
    served_model: Text | None = None
    request_timeout: Annotated[float, BeforeValidator(a_number), Field(gt=0, le=86_400)] = 300.0
    retries: Annotated[Natural, Field(le=10)] = 3
    sampler_order: tuple[str, ...] | None = None

    @field_validator("sampler_order", mode="before")
    @classmethod
    def _each_step_once(cls, value: Any) -> Any:
        if value not in (None, "None", "none", "null") and sorted(map(str, value := as_list(value))) != sorted(ORDER):
            raise ValueError(f"must list each of {', '.join(ORDER)} once")
        return value

    @model_validator(mode="before")
    @classmethod
    def _fit_for_a_server(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The server notebook has no default for `candidate` or `dtype`, and passes None."""
        if given.get("candidate", "") is None:
            raise ValueError('"candidate" is not set; give the URL of a running server, as in -p candidate URL')
        if is_url(reference := given.get("reference")):
            raise ValueError('"reference" cannot be a server: the floor is measured on the reference\'s own code')
        if not is_url(given.get("candidate")):
            return {name: value for name, value in given.items() if (name, value) != ("dtype", None)}
        if given.get("dtype") is None:
            raise ValueError(NEEDS_DTYPE)
        for name, (default, why) in NOT_FOR_SERVERS.items():
            if given.get(name, default) not in (default, "None", "none", "null"):
                raise ValueError(f'"{name}" {why}')
        if isinstance(reference, str) and parse_engine(reference).kind == "recording":
            raise ValueError('"reference" must score the tokens that a server lists, so it cannot be a recording')
        return given
