"""Immutable containers: a base for dataclasses, and a dict and a list that otherwise behave like the built-in types."""

from collections.abc import Callable
from dataclasses import MISSING, FrozenInstanceError, dataclass, field, fields
from typing import Any, ClassVar, NoReturn, cast, dataclass_transform

_MUTABLE_TYPES = (dict, list)
_set_attribute = object.__setattr__


@dataclass_transform(frozen_default=True, field_specifiers=(field,))
class FrozenDataclass:
    """Makes each subclass a frozen dataclass whose special methods are shared.

    `dataclass(frozen=True)` compiles them for each class, which would take a quarter of a short command's time.
    """

    # All the names, the positional names, the defaults and the default factories. A plain tuple is fastest to unpack.
    _field_table: ClassVar[tuple[frozenset[str], tuple[str, ...], dict[str, Any], dict[str, Callable[[], Any]]]]
    _compared_names: ClassVar[tuple[str, ...]]

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        super().__init_subclass__()
        items = fields(cast("Any", dataclass(init=False, repr=False, eq=False, kw_only=kw_only)(cls)))
        cls._compared_names = tuple(item.name for item in items if item.compare)
        cls._field_table = (
            frozenset(item.name for item in items),
            tuple(item.name for item in items if not item.kw_only),
            {item.name: item.default for item in items if item.default is not MISSING},
            {item.name: item.default_factory for item in items if item.default_factory is not MISSING},
        )

    def __init__(self, /, *args: Any, **values: Any) -> None:
        names, positional_names, defaults, factories = type(self)._field_table
        attributes = defaults | values
        for index, value in enumerate(args):
            attributes[positional_names[index]] = value
        if len(attributes) != len(names):
            for name, factory in factories.items():
                if name not in attributes:
                    attributes[name] = factory()
        if len(attributes) != len(names) or (values and not names.issuperset(values)):
            raise TypeError(f"{type(self).__name__} has missing or unknown fields: {sorted(attributes.keys() ^ names)}")
        _set_attribute(self, "__dict__", attributes)
        self.__post_init__()

    def __post_init__(self) -> None:
        """Override this to validate or convert the fields."""

    def __setattr__(self, name: str, value: Any) -> None:
        raise FrozenInstanceError(f"cannot assign to field {name!r}")

    def __delattr__(self, name: str) -> None:
        raise FrozenInstanceError(f"cannot delete field {name!r}")

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return self is other or all(getattr(self, name) == getattr(other, name) for name in self._compared_names)

    def __hash__(self) -> int:
        return hash(tuple([getattr(self, name) for name in self._compared_names]))

    def __repr__(self) -> str:
        items = (f"{item.name}={getattr(self, item.name)!r}" for item in fields(cast("Any", self)) if item.repr)
        return f"{type(self).__qualname__}({', '.join(items)})"


def _reject_mutation(*args: Any, **kwargs: Any) -> NoReturn:
    raise TypeError("Results and objectives cannot be changed. Make a copy with dict() or list().")


class FrozenDict[Key, Value](dict[Key, Value]):
    """Unlike the built-in `frozendict`, this is an instance of `dict`, and its keys can be read as attributes."""

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _reject_mutation

    def __getattr__(self, name: str) -> Value:
        try:
            return self[name]  # type: ignore[index]
        except KeyError:
            raise AttributeError(name) from None

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenDict, (dict(self),)


class FrozenList[Value](list[Value]):
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _reject_mutation
    append = clear = extend = insert = pop = remove = reverse = sort = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenList, (list(self),)


_EMPTY_LIST: FrozenList[Any] = FrozenList()


def freeze(value: Any) -> Any:
    """Convert nested dicts and lists to their immutable subclasses. The inline type tests avoid a call per item."""
    if type(value) is dict:
        return FrozenDict({key: freeze(item) if type(item) in _MUTABLE_TYPES else item for key, item in value.items()})
    if type(value) is list:
        if not value:
            return _EMPTY_LIST
        return FrozenList([freeze(item) if type(item) in _MUTABLE_TYPES else item for item in value])
    return value
