"""Immutable records whose fields are both attributes and keys, and may be evaluated lazily."""

import math
from collections.abc import Callable, Mapping
from dataclasses import fields
from fractions import Fraction
from functools import partial
from typing import Any, Self, cast, dataclass_transform

import numpy as np

from steelyard.frozen import FrozenDataclass, freeze
from steelyard.i18n import Message
from steelyard.square_root import SquareRoot


class _LazyField:
    __slots__ = ("compute", "takes_record")

    def __init__(self, compute: Callable[..., Any], takes_record: bool = False) -> None:
        self.compute, self.takes_record = compute, takes_record

    @np.errstate(all="ignore")
    def evaluate(self, record: Record) -> Any:
        return self.compute(record) if self.takes_record else self.compute()


def lazy_field[Value](compute: Callable[[], Value]) -> Value:
    """Defer `compute` until the field is first read. The field must have no default."""
    return cast("Value", _LazyField(compute))


def dependent_field[Value](compute: Callable[[Any], Value]) -> Value:
    """As `lazy_field`, but `compute` takes the record. A closure over it would be a cycle that keeps the data alive."""
    return cast("Value", _LazyField(compute, True))


@dataclass_transform(frozen_default=True, kw_only_default=True)
class Record(FrozenDataclass):
    """Base class that makes each subclass a frozen, keyword-only dataclass with read-only dicts and lists.

    As with `namedtuple`, methods for use inside the library start with an underscore, so that completion offers a
    user only the fields and the documented methods.
    """

    def __init_subclass__(cls) -> None:
        super().__init_subclass__(kw_only=True)

    def __post_init__(self) -> None:
        attributes, pending = self.__dict__, {}
        for name, value in attributes.items():
            value_type = type(value)
            if value_type is _LazyField:
                pending[name] = value
            elif value_type is list or value_type is dict:
                attributes[name] = freeze(value)
        if pending:
            for name in pending:
                del attributes[name]
            attributes["_pending"] = pending

    def __getitem__(self, name: str) -> Any:
        if name not in self._get_field_names():
            raise KeyError(name)
        return getattr(self, name)

    def __dir__(self) -> list[str]:
        members = [name for name in dir(type(self)) if not name.startswith("_")]
        return sorted({*self._get_field_names(), *members})

    def __getstate__(self) -> dict[str, Any]:
        return {name: self._get_saved_value(name) for name in self._get_field_names()}

    def _get_saved_value(self, name: str) -> Any:
        """Override this to save None for a lazy field that is too costly to evaluate unasked."""
        return getattr(self, name)

    @classmethod
    def _get_field_names(cls) -> list[str]:
        return [field.name for field in fields(cast("Any", cls))]

    def _replace(self, **changes: Any) -> Self:
        """Return a copy with the given fields replaced. Its pending lazy fields are read from the original."""
        attributes = self.__dict__ | changes
        for name in attributes.pop("_pending", ()):
            attributes.setdefault(name, _LazyField(partial(getattr, self, name)))
        copy = object.__new__(type(self))
        object.__setattr__(copy, "__dict__", attributes)
        copy.__post_init__()
        return copy

    def _describe_missing_field(self, name: str) -> str:
        return f"{type(self).__name__} has no field {name!r}"

    def _evaluate_lazy_field(self, name: str) -> Any:
        field = self.__dict__.get("_pending", {}).get(name)
        if field is None:
            raise AttributeError(self._describe_missing_field(name))
        return self.__dict__.setdefault(name, freeze(field.evaluate(self)))


# A type checker that saw __getattr__ would accept any misspelt field name.
setattr(Record, "__getattr__", Record._evaluate_lazy_field)  # noqa: B010


def to_json_types(value: Any, messages: dict[str, Message] | None = None) -> Any:
    """Convert `value` to strict JSON types, collecting its translatable messages in `messages`."""
    if type(value) in (str, int) or (type(value) is float and math.isfinite(value)):  # there may be millions
        return value
    if isinstance(value, Record):
        return {name: to_json_types(value._get_saved_value(name), messages) for name in value._get_field_names()}
    if isinstance(value, Mapping):
        return {str(key): to_json_types(item, messages) for key, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [to_json_types(item, messages) for item in value]
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, Message) and messages is not None:
        messages[str(value)] = value
    if isinstance(value, str | Fraction | SquareRoot) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value
