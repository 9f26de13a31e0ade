"""One list of faults: the scoreboard plants them, and the diagnosis tries those that are suspects on the reference."""

import importlib.util
import pkgutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from parity_lib.core.plugins import plugins
from parity_lib.core.verdicts import Verdict
from parity_lib.faults.errors import NotApplicableError

if TYPE_CHECKING:
    from parity_lib.faults.site import Site

Kind = Literal["forward", "decoding", "inputs", "weights", "budget", "sampling", "speculation", "cache", "serving"]
"""Where a plant lives."""
Value = int | float | str | None


@dataclass(frozen=True)
class Surroundings:
    """What the scoreboard hands to a wrapper's `settle`, if it has one."""

    drafter: Callable[[], Any] | None
    """Loads the draft model."""
    memory: dict[str, Any]
    """It outlives the model, as a program's globals do."""


@dataclass(frozen=True)
class Knob:
    """The value that a fault has."""

    own: Callable[["Site"], Any]
    """The model's own, at which there is no fault."""
    usual: Callable[[Any], Sequence[Value]]
    """Given the model's own, the wrong ones that turn up in practice. The first is planted by default."""
    step: float | None = None
    """For a positive number that can be fitted: the smallest factor that is a fault, and not a rounded constant."""
    setting: str | None = None
    """The name under which `runtime.weights.loaded` reads it from a candidate."""
    onset: bool = False
    """Whether the first position at which the fault shows is its value."""
    any_name: bool = False
    """Whether it takes any text as its value, and not only the usual ones."""


@dataclass(frozen=True)
class Fault:
    name: str
    change: Callable[..., Any]
    """`change(site)`, or `change(site, value)` with a knob. It may return a wrapper to run in place of the model."""
    claim: str = ""
    """What follows "The candidate". It may hold {value} and {own}."""
    kind: Kind = "forward"
    knob: Knob | None = None
    suspect: bool = False
    """Whether the diagnosis tries it."""
    detects: bool = True
    """Whether its signature alone, under the limit, proves a fault. False where rounding can leave the same one."""
    layered: bool = True
    """Whether it can be confined to one layer."""
    expected: Verdict = "different"
    """The right verdict on it: `equivalent` for an honest difference."""
    control: "Fault | None" = None
    """The same path without it, where that is not the stock model."""
    parameters: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Those that a report needs to reach it."""

    def own(self, model: Any, layer: int | None = None) -> Value:
        return self.knob.own(_site(model, layer)) if self.knob else None

    def values(self, model: Any, layer: int | None = None) -> list[Value]:
        """The usual wrong values for this model; `[None]` for a fault that has no value."""
        if self.knob is None:
            return [None]
        own = self.own(model, layer)
        return [value for value in dict.fromkeys(self.knob.usual(own)) if value != own]

    @contextmanager
    def planted(self, model: Any, value: Value = None, layer: int | None = None) -> Iterator[Any]:
        """The faulty model, or its wrapper. On leaving, the model is as it was, bit for bit."""
        site = _site(model, layer)
        try:
            yield self._change(site, value)
        finally:
            site.undo()

    def plant(self, model: Any, value: Value = None, layer: int | None = None) -> Any:
        """Like `planted`, for good."""
        return self._change(_site(model, layer), value)

    def applies(self, model: Any, layer: int | None = None) -> bool:
        try:
            with self.planted(model, layer=layer):
                return True
        except NotApplicableError:
            return False

    def takes(self, model: Any, value: Value) -> bool:
        """Whether it applies, and can have this value."""
        if self.knob is None or not self.applies(model):
            return False
        if isinstance(value, str):
            return self.knob.any_name or value in self.values(model)
        return value is not None and value > 0

    def candidate(self, value: Value = None, layer: int | None = None) -> Callable[[str, str], Any]:
        """A function to give as `candidate`: the stock model with this fault."""

        def load(model: str, dtype: str) -> Any:
            from parity_lib.faults.site import stock

            return self.plant(stock(model, dtype), value, layer)

        load.__name__ = self.name
        return load

    def _change(self, site: "Site", value: Value) -> Any:
        import torch

        if site.layer is not None and not self.layered:
            raise NotApplicableError(f"{self.name} does not live in a layer")
        values = self.values(site.model, site.layer)[:1] if value is None else [value]
        if not values:
            raise NotApplicableError(f"{self.name} has no wrong value for this model")
        with torch.no_grad():
            wrapper = self.change(site, *(values if self.knob else []))
        return site.model if wrapper is None else wrapper


_FAULTS: dict[str, Fault] = {}


def fault(claim: str = "", **options: Any) -> Callable[[Callable[..., Any]], Fault]:
    """Register a change under its function's name. The options are the fields of `Fault`."""

    def register(change: Callable[..., Any]) -> Fault:
        _FAULTS[change.__name__] = Fault(change.__name__, change, claim, **options)
        return _FAULTS[change.__name__]

    return register


def suspect(claim: str, **options: Any) -> Callable[[Callable[..., Any]], Fault]:
    """A fault that the diagnosis tries too. It must change the model in place, through its `Site`."""
    return fault(claim, suspect=True, **options)


def honest(claim: str, **options: Any) -> Callable[[Callable[..., Any]], Fault]:
    """A difference that must pass."""
    return fault(claim, expected="equivalent", **options)


def faults() -> dict[str, Fault]:
    """Every entry of this package and of each technique's `faults.py`, by name. This imports torch."""
    package = importlib.import_module("parity_lib.faults")
    modules = [f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__)]
    modules += [f"parity_lib.techniques.{plugin.name}.faults" for plugin in plugins()]
    for module in filter(importlib.util.find_spec, modules):
        importlib.import_module(module)
    return dict(sorted(_FAULTS.items(), key=lambda entry: entry[1].change.__module__))


def suspects() -> dict[str, Fault]:
    return {name: entry for name, entry in faults().items() if entry.suspect}


def added_suspects() -> dict[str, Fault]:
    """Those that the user's own code has registered. The reference's process must be handed them."""
    foreign = (entry for entry in _FAULTS.values() if not entry.change.__module__.startswith("parity_lib."))
    return {entry.name: entry for entry in foreign if entry.suspect}


def _site(model: Any, layer: int | None) -> "Site":
    from parity_lib.faults.site import Site

    return Site(model, layer)
