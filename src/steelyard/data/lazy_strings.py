"""A sequence of strings that are formatted only if they are read."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any


class LazyStrings(Sequence[str]):
    """A subclass also defines `__len__`, without formatting."""

    @abstractmethod
    def format_strings(self) -> Iterable[str]: ...

    @cached_property
    def strings(self) -> tuple[str, ...]:
        return tuple(self.format_strings())

    def __getitem__(self, index: Any) -> Any:
        return self.strings[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self.strings)

    def __contains__(self, value: object) -> bool:
        return value in self.strings

    def index(self, *arguments: Any) -> int:
        return self.strings.index(*arguments)
