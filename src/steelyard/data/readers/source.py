"""The interface that the reader of each file format implements."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from steelyard.data.readers.storage import Storage
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list

MAX_COLUMNS = 20_000


class FileChunk(Protocol):
    """Consecutive records of one file, with everything needed to decode the requested columns."""

    @property
    def record_count(self) -> int: ...

    @property
    def slow_to_decode(self) -> bool:
        """Whether decoding is slower than reading the decoded blocks back from disk."""

    @property
    def portable(self) -> bool:
        """Whether another process can decode it."""

    def decode(self, source_name: str | None) -> Iterator[Block]:
        """Yield the records in blocks whose source is `source_name`."""


class LazyChunk(FrozenDataclass):
    """Base class of chunks that hold no records and read from `storage` on demand."""

    storage: Storage

    @property
    def portable(self) -> bool:
        return self.storage.portable


class FileSource(ABC):
    """One open file."""

    name: str
    format: str
    record_count: int
    header_row: int | None = None
    column_indices: dict[str, int]
    index_names: tuple[str, ...] = ()
    has_unindexed_columns = False  # whether `index_all_columns` may add to `column_indices`
    _duplicate_aliases: dict[str, list[str]]

    def set_column_names(self, names: Sequence[str]) -> None:
        """Index the named columns. Columns with a duplicate name get the aliases `name_1`, `name_2` and so on."""
        name_counts = Counter(names)
        self.column_indices = {}
        self._duplicate_aliases = {}
        for index, name in enumerate(names):
            if not name:
                continue
            self.column_indices.setdefault(name, index)
            if name_counts[name] > 1:
                aliases = self._duplicate_aliases.setdefault(name, [])
                alias = f"{name}_{len(aliases) + 1}"
                while alias in name_counts:
                    alias += "_"
                aliases.append(alias)
                self.column_indices[alias] = index

    def get_column_index(self, name: str) -> int:
        """Return the index of a column. Raise `InputError` if `name` is a duplicate."""
        if name in self._duplicate_aliases:
            raise InputError(
                _(
                    "{source} has {count} columns named {name}. Rename them, or select one by its alias, from left "
                    "to right: {names}.",
                    source=self.name,
                    count=len(self._duplicate_aliases[name]),
                    name=name,
                    names=format_list(self._duplicate_aliases[name]),
                )
            )
        return self.column_indices[name]

    @abstractmethod
    def get_kind(self, name: str) -> ColumnKind | None:
        """Return the kind of a column, or None if all its sampled cells are missing."""

    @abstractmethod
    def get_chunks(self, request: ColumnRequest) -> Sequence[FileChunk]:
        """Split the records into chunks that decode the columns of `request`."""

    @abstractmethod
    def get_notes(self, request: ColumnRequest) -> list[str]:
        """Describe what was skipped or interpreted in reading the columns of `request`."""

    def is_temporal(self, name: str) -> bool:
        """Whether a column holds dates or durations, which are read as days."""
        return self.get_kind(name) == "date"

    def get_level_order(self, name: str) -> Sequence[str]:
        """Return the order that the file declares for a column's categories, if any."""
        return ()

    def find_header_candidate(self, name: str) -> int | None:
        """Return the number of a row near the header that has the cell `name`, if any."""
        return None

    def infer_notation_from(self, request: ColumnRequest, select: Callable[[Block], Array]) -> None:  # noqa: B027
        """See `Table.infer_notation_from`."""

    def index_all_columns(self) -> None:  # noqa: B027
        """Add to `column_indices` the columns that only a pass over the whole file finds."""

    def release_sample(self) -> None:  # noqa: B027
        """Infer every column's format now and free the sampled rows, to bound memory over thousands of files."""


def get_requested_names(request: ColumnRequest) -> list[str]:
    return list(dict.fromkeys(request.numbers + request.labels))


def check_column_count(column_count: int, path: str) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            _(
                "{source} has {width} columns; the limit is {limit}. Save the columns that you need as a new file.",
                source=path,
                width=f"{column_count:,}",
                limit=f"{MAX_COLUMNS:,}",
            )
        )
