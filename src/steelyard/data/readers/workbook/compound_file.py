"""Read the streams of a compound file ([MS-CFB]), the container of xls files and of encrypted xlsx files."""

import struct
from collections.abc import Sequence

_HEADER = struct.Struct("<30xH12xII8xI4xI4x")
_HEADER_FAT_SECTORS = struct.Struct("<109I")
_DIRECTORY_ENTRY = struct.Struct("<64sH50xII4x")
_MINI_SECTOR_BYTES = 64
_MIN_REGULAR_STREAM_BYTES = 4096  # a smaller stream is stored in mini sectors, within the root entry's stream


class CompoundFile:
    def __init__(self, content: bytes) -> None:
        sector_shift, fat_sector_count, directory_start, self._mini_fat_start, next_sector = _HEADER.unpack_from(
            content
        )
        self._sector_bytes = 1 << sector_shift
        self._sectors = memoryview(content)[self._sector_bytes :]
        sector_count = -(-len(self._sectors) // self._sector_bytes)
        fat_sectors = list(_HEADER_FAT_SECTORS.unpack_from(content, _HEADER.size))
        while len(fat_sectors) < min(fat_sector_count, sector_count):
            *indices, next_sector = _unpack_indices(_join_sectors(self._sectors, self._sector_bytes, [next_sector]))
            fat_sectors += indices
        self._fat = _unpack_indices(_join_sectors(self._sectors, self._sector_bytes, fat_sectors[:fat_sector_count]))
        entries = list(_DIRECTORY_ENTRY.iter_unpack(self._read_chain(directory_start)))
        self._mini_stream_start = entries[0][2]
        self.streams: dict[str, tuple[int, int]] = {}  # the first sector and the size, by lowercase name
        for name, name_bytes, start, size in entries:
            self.streams.setdefault(name[: name_bytes - 2].decode("utf-16-le", "replace").lower(), (start, size))

    def read_stream(self, name: str) -> bytes:
        start, size = self.streams[name]
        if size >= _MIN_REGULAR_STREAM_BYTES:
            return self._read_chain(start)[:size]
        chain = _follow_chain(_unpack_indices(self._read_chain(self._mini_fat_start)), start)
        return _join_sectors(memoryview(self._read_chain(self._mini_stream_start)), _MINI_SECTOR_BYTES, chain)[:size]

    def _read_chain(self, start: int) -> bytes:
        return _join_sectors(self._sectors, self._sector_bytes, _follow_chain(self._fat, start))


def _follow_chain(allocation_table: Sequence[int], index: int) -> list[int]:
    chain: list[int] = []
    while index < len(allocation_table):  # the end-of-chain marker exceeds every index
        if len(chain) > len(allocation_table):
            raise ValueError("cyclic sector chain")
        chain.append(index)
        index = allocation_table[index]
    return chain


def _join_sectors(sectors: memoryview, sector_bytes: int, indices: Sequence[int]) -> bytes:
    return b"".join(sectors[index * sector_bytes : (index + 1) * sector_bytes] for index in indices)


def _unpack_indices(content: bytes) -> tuple[int, ...]:
    return struct.unpack_from(f"<{len(content) // 4}I", content)
