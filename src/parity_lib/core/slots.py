"""How a technique keeps data of its own in the core's records."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, model_validator

Data = TypeVar("Data")
Record = TypeVar("Record", bound="Extensible")


def stored_under(key: str, **options: Any) -> Any:
    """A field whose key in the files is not its name."""
    return Field(validation_alias=key, serialization_alias=key, **options)


class Extensible(BaseModel):
    """A record with slots. What it holds for a technique that is not installed is kept as it was read."""

    model_config = ConfigDict(extra="allow", arbitrary_types_allowed=True, populate_by_name=True)

    @property
    def slots(self) -> dict[str, Any]:
        assert self.__pydantic_extra__ is not None
        return self.__pydantic_extra__

    @model_validator(mode="after")
    def _read_slots(self) -> Self:
        for key in self.slots.keys() & _SLOTS.keys():
            self.slots[key] = _SLOTS[key].adapter.validate_python(self.slots[key])
        return self

    if not TYPE_CHECKING:  # a notebook may write `evidence.trials`; the library goes through the typed slot

        def __getattr__(self, name: str) -> Any:
            if name not in _SLOTS:
                return super().__getattr__(name)
            value = _SLOTS[name].of(self)
            return value if value is None else self.slots.setdefault(name, value)  # so that `.append` is kept


class Slot(Generic[Data]):
    """One key of a record, with its type. `empty` gives the value of a record that lacks it."""

    def __init__(self, key: str, kind: Any, empty: Callable[[], Any] = lambda: None) -> None:
        self.key, self.adapter, self.empty = key, TypeAdapter[Data](kind), empty
        _SLOTS[key] = self

    def of(self, record: Extensible) -> Data:
        return record.slots[self.key] if self.key in record.slots else self.empty()

    def put(self, record: Record, value: Data) -> Record:
        record.slots[self.key] = value
        return record


_SLOTS: dict[str, Slot[Any]] = {}
