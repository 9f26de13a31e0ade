"""Choose entries of the registry, and turn each into a candidate."""

from collections import defaultdict
from functools import partial
from typing import Any, get_args

from parity_lib.common.errors import ParityError, suggest
from parity_lib.common.precision import Precision
from parity_lib.common.steps import step
from parity_lib.core.plugins import engines
from parity_lib.core.settings import Settings
from parity_lib.faults.errors import NotApplicableError
from parity_lib.faults.registry import Fault, Kind, Surroundings, Value, faults
from parity_lib.runtime.checkpoint import TORCH, Checkpoint, find_checkpoint
from parity_lib.runtime.runner import Load
from parity_lib.runtime.sides import checkpoint_of
from parity_lib.techniques.scoreboard.parameters import ScoreboardParameters
from parity_lib.techniques.speculative.drafting import drafting_of

KINDS: tuple[Kind, ...] = get_args(Kind)
STOCK = Fault("stock", lambda site: None)


class UnfitError(ParityError):
    """A `NotApplicableError`, in the form that passes through a worker."""


@step
def choose_plants(settings: Settings) -> list[Fault]:
    """Those that `plants` names, by kind or one by one. Within a kind, the honest differences come first."""
    engines()["torch"].require()
    known = faults()
    for name in ScoreboardParameters.of(settings).plants:
        if name not in (choices := ("all", *KINDS, *known)):
            raise ParityError(f'parameter "plants": there is no "{name}"; {suggest(name, choices)}')
    if checkpoint_of(settings, "reference").is_laya or checkpoint_of(settings, "reference").foreign:
        raise ParityError(
            f'faults are planted in a transformers model, and transformers cannot load "{settings.model}"'
        )
    chosen = [
        entry
        for entry in known.values()
        if {"all", entry.kind, entry.name} & set(ScoreboardParameters.of(settings).plants)
    ]
    return sorted(chosen, key=lambda entry: (KINDS.index(entry.kind), entry.expected != "equivalent"))


def _worded(value: Value) -> str:
    return f"{value:.10g}" if isinstance(value, float) else str(value)


class Planted:
    """A candidate function: the model as the reference loads it, with one plant."""

    def __init__(self, entry: Fault, settings: Settings) -> None:
        self.entry, self.settings, self.__name__ = entry, settings, entry.name
        self.about = entry.claim
        self.memory: dict[Precision, dict[str, Any]] = defaultdict(dict)

    def __call__(self, model: str, dtype: Precision) -> Any:
        from parity_lib.engines.torch import model as torch_engine

        def load(checkpoint: Checkpoint) -> Any:
            return torch_engine.load(Load(TORCH, checkpoint, dtype, self.settings.device)).model

        loaded, drafting = load(find_checkpoint(model, self.settings.trust_remote_code)), drafting_of(self.settings)
        try:
            if values := self.entry.values(loaded):
                self.about = self.entry.claim.format(value=_worded(values[0]), own=_worded(self.entry.own(loaded)))
            planted = self.entry.plant(loaded)
            if hasattr(planted, "settle"):
                drafter = partial(load, drafting.checkpoint) if drafting and drafting.checkpoint else None
                planted.settle(Surroundings(drafter, self.memory[dtype]))
        except NotApplicableError as error:
            raise UnfitError(str(error)) from None
        return planted
