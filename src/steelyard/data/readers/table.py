"""The concatenation of one or more files as a `Table`."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

from steelyard.data.block_cache import block_cache
from steelyard.data.na_values import NaValues, mask_labels
from steelyard.data.readers.cell_parsing.scalars import MISSING_MARKERS
from steelyard.data.readers.options import format_option
from steelyard.data.readers.source import FileChunk, FileSource, get_requested_names
from steelyard.data.table import Array, Block, ColumnKind, ColumnRequest, DecodedPartition, Partition, Table
from steelyard.data.threads import raise_if_cancelled
from steelyard.errors import InputError
from steelyard.frozen import FrozenDataclass
from steelyard.i18n import _, format_list, join_messages

_MAX_FILE_NOTES = 10


class _MaskedChunk(FrozenDataclass):
    """A chunk with the missing values that its parsers cannot see: native numbers, and other files' conventions."""

    chunk: FileChunk
    na_values: NaValues
    temporal_names: Sequence[str]
    numeric_label_names: Sequence[str]  # label columns that hold only NA in this file, and numbers in another

    @property
    def record_count(self) -> int:
        return self.chunk.record_count

    @property
    def slow_to_decode(self) -> bool:
        return self.chunk.slow_to_decode

    @property
    def portable(self) -> bool:
        return self.chunk.portable

    def decode(self, source_name: str | None) -> Iterator[Block]:
        for block in self.chunk.decode(source_name):
            self.na_values.mask_block(block, self.temporal_names)
            for name in self.numeric_label_names:
                block.labels[name] = mask_labels(block.labels[name], MISSING_MARKERS)
            yield block


class _FilePartition(FrozenDataclass):
    """A `Part` that decodes one chunk through the block cache."""

    start: int
    row_count: int
    chunk: FileChunk
    source_name: str | None
    cache_key: str
    fits_in_memory: bool

    @property
    def portable(self) -> bool:
        return self.chunk.portable

    def read_blocks(self) -> Iterator[Block]:
        on_disk = self.chunk.slow_to_decode
        if not (self.fits_in_memory or on_disk):
            return self._decode_chunk()
        blocks = block_cache.get(self.cache_key, self.start)
        if blocks is None:
            blocks = list(self._decode_chunk())
            block_cache.put(self.cache_key, self.start, blocks, in_memory=self.fits_in_memory, on_disk=on_disk)
        # Shallow copies, because callers add columns to the blocks that they receive.
        return (block.take(slice(None)) for block in blocks)

    def _decode_chunk(self) -> Iterator[Block]:
        for block in self.chunk.decode(self.source_name):
            yield block
            raise_if_cancelled()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.portable:
            return _FilePartition, (
                self.start,
                self.row_count,
                self.chunk,
                self.source_name,
                self.cache_key,
                self.fits_in_memory,
            )
        return DecodedPartition, (self.start, self.row_count, list(self.read_blocks()))


def _list_column_names(sources: Sequence[FileSource]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for source in sources for name in source.column_indices))


class _LazyColumnNames(Sequence[str]):
    """Makes the sources search for rare columns only to list all names, or to look up one that was not sampled."""

    def __init__(self, sources: Sequence[FileSource]) -> None:
        self._sources = sources
        self._sampled_names = frozenset(_list_column_names(sources))

    @cached_property
    def _all_names(self) -> tuple[str, ...]:
        for source in self._sources:
            source.index_all_columns()
        return _list_column_names(self._sources)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._sampled_names or name in self._all_names)

    def __getitem__(self, index: Any) -> Any:
        return self._all_names[index]

    def __len__(self) -> int:
        return len(self._all_names)


class FileTable(Table):
    """The records of `sources` in order, with columns matched by name."""

    def __init__(self, sources: Sequence[FileSource], paths: Sequence[str], na_values: NaValues) -> None:
        self._na_values = na_values
        self.sources = sources
        self.paths = tuple(paths)
        self.row_count = sum(source.record_count for source in sources)
        is_partial = any(source.has_unindexed_columns for source in sources)
        self.column_names = _LazyColumnNames(sources) if is_partial else _list_column_names(sources)
        self.index_names = tuple(dict.fromkeys(name for source in sources for name in source.index_names))
        self._cache_keys: dict[ColumnRequest, str] = {}

    def get_column_kind(self, name: str) -> ColumnKind:
        self._check_column_exists(name)
        return self._find_kind(name) or "number"

    def is_temporal(self, name: str) -> bool:
        self._check_column_exists(name)
        return any(source.is_temporal(name) for source in self.sources)

    def get_level_order(self, name: str) -> Sequence[str]:
        self._check_column_exists(name)
        return self.sources[0].get_level_order(name)

    def get_partitions(self, request: ColumnRequest) -> Sequence[Partition]:
        has_multiple_files = len(self.sources) > 1
        for name in get_requested_names(request):
            self._check_column_exists(name)
        if has_multiple_files:
            for name in request.numbers:
                self._check_kinds_agree(name)
        if request not in self._cache_keys:
            self._cache_keys[request] = block_cache.create_key(self)
        cache_key = self._cache_keys[request]
        decoded_bytes = 8 * self.row_count * (len(request.numbers) + len(request.labels))
        fits_in_memory = decoded_bytes <= block_cache.max_memory_bytes
        numeric_labels = [name for name in request.labels if self._find_kind(name) in ("number", "date")]
        partitions = []
        start = 0
        for source in self.sources:
            source_name = source.name if has_multiple_files else None
            chunks = source.get_chunks(request)
            empty_labels = [name for name in numeric_labels if source.get_kind(name) is None]
            if self._na_values or empty_labels:
                temporal_names = [name for name in request.numbers if source.is_temporal(name)]
                chunks = [_MaskedChunk(chunk, self._na_values, temporal_names, empty_labels) for chunk in chunks]
            for chunk in chunks:
                if chunk.record_count:
                    partitions.append(
                        _FilePartition(start, chunk.record_count, chunk, source_name, cache_key, fits_in_memory)
                    )
                    start += chunk.record_count
        return partitions

    def get_notes(self, request: ColumnRequest) -> list[str]:
        date_notes = [
            _("Dates in column {name} count as days since 1970-01-01.", name=name)
            for name in request.numbers
            if self.get_column_kind(name) == "date"
        ]
        return [*self._merge_file_notes(request), *date_notes]

    def infer_notation_from(self, request: ColumnRequest, select: Callable[[Block], Array]) -> None:
        for source in self.sources:
            source.infer_notation_from(request, select)

    def suggest_column(self, name: str) -> str:
        choices = super().suggest_column(name)
        line = self.sources[0].find_header_candidate(name)
        if line is None:
            return choices
        option = format_option("header_row", line)
        remedy = _("Row {row} contains {name}. If it is the header, pass {option}.", row=line, name=name, option=option)
        return join_messages([choices, remedy])

    def _find_kind(self, name: str) -> ColumnKind | None:
        return next(filter(None, (source.get_kind(name) for source in self.sources)), None)

    def _merge_file_notes(self, request: ColumnRequest) -> list[str]:
        if len(self.sources) == 1:
            return self.sources[0].get_notes(request)
        paths_by_note: dict[str, list[str]] = {}
        for source in self.sources:
            for note in source.get_notes(request):
                paths_by_note.setdefault(note, []).append(source.name)
        file_notes: list[str] = [
            _("{paths}: {note}", paths=format_list(paths, 3), note=note) for note, paths in paths_by_note.items()
        ]
        omitted_count = len(file_notes) - _MAX_FILE_NOTES
        if omitted_count > 0:
            file_notes[_MAX_FILE_NOTES:] = [
                _("There are {count} more such notes; inspect shows those of each file.", count=omitted_count)
            ]
        return [_("Read {count} files as one table.", count=len(self.sources)), *file_notes]

    def _check_column_exists(self, name: str) -> None:
        for source in self.sources:
            if name not in source.column_indices:
                source.index_all_columns()
            if name not in source.column_indices:
                raise InputError(
                    _(
                        "{path} has no column {name}, though other files do. Its columns are: {names}. Rename the "
                        "column, or narrow the pattern.",
                        path=source.name,
                        name=name,
                        names=format_list(source.column_indices, 20),
                    )
                )

    def _check_kinds_agree(self, name: str) -> None:
        path_by_kind = {source.get_kind(name): source.name for source in self.sources}
        if "date" in path_by_kind and "number" in path_by_kind:
            raise InputError(
                _(
                    "Column {name} has dates in {first} but numbers in {second}. Use the same type in both files.",
                    name=name,
                    first=path_by_kind["date"],
                    second=path_by_kind["number"],
                )
            )
