"""Identify the files that were read through standard input or a pipe, for which no path is known."""

import os
import sys
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
lazy from pathlib import Path

_BUFFER_BYTES = 1 << 20
_checksums_by_size: defaultdict[int, set[int]] = defaultdict(set)


def record_stream(buffers: Iterable[bytes]) -> Iterator[bytes]:
    """Yield `buffers`, and record their total size and checksum for `is_stream_source`."""
    size = checksum = 0
    for buffer in buffers:
        size += len(buffer)
        checksum = zlib.crc32(buffer, checksum)
        yield buffer
    _checksums_by_size[size].add(checksum)


def is_stream_source(path: Path) -> bool:
    """Whether `path` is redirected to standard input (`< path`), or has the content of a pipe (`cat path |`)."""
    status = path.stat()
    if _is_standard_input(status):
        return True
    if status.st_size not in _checksums_by_size:
        return False
    checksum = 0
    with path.open("rb") as file:
        for buffer in iter(partial(file.read, _BUFFER_BYTES), b""):
            checksum = zlib.crc32(buffer, checksum)
    return checksum in _checksums_by_size[status.st_size]


def _is_standard_input(status: os.stat_result) -> bool:
    try:
        return os.path.samestat(status, os.fstat(sys.stdin.fileno()))
    except AttributeError, OSError, ValueError:  # sys.stdin is None, closed, or has no file descriptor
        return False
