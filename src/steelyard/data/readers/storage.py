"""Random access to input bytes: either the file itself, or a temporary copy of a stream."""

import io
import os
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from typing import IO, Protocol

from steelyard.data.progress import track_progress
from steelyard.data.scratch import ScratchFile
from steelyard.errors import InputError
from steelyard.i18n import _

COPY_BUFFER_BYTES = 1 << 20
_STREAM_BUFFER_BYTES = 1 << 14


class Storage(Protocol):
    """Bytes that can be read at any offset."""

    name: str
    size: int
    portable: bool  # whether another process can read it

    def read(self, start: int, end: int) -> bytes: ...


@contextmanager
def translate_io_errors(path: str) -> Iterator[None]:
    """Re-raise I/O and decompression errors as `InputError`."""
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or str(error)
        raise InputError(_("Cannot read {path}: {reason}.", path=path, reason=reason.rstrip("."))) from None


class FileStorage:
    """A regular file, which is reopened for each read."""

    portable = True

    def __init__(self, name: str) -> None:
        status = os.stat(name)
        self.name = name
        self.path = os.path.abspath(name)
        self.size = status.st_size
        self.mtime_ns = status.st_mtime_ns

    def check_unchanged(self) -> None:
        """Reject a file that was rewritten between passes, or that differs on a remote worker."""
        try:
            status = os.stat(self.path)
        except OSError:
            raise InputError(
                _("{path} no longer exists. On a cluster, every worker needs the file at this path.", path=self.path)
            ) from None
        if (status.st_size, status.st_mtime_ns) != (self.size, self.mtime_ns):
            raise InputError(_("{path} has changed since it was opened. Compute the result again.", path=self.name))

    def read(self, start: int, end: int) -> bytes:
        self.check_unchanged()
        with translate_io_errors(self.name), open(self.path, "rb") as file:
            file.seek(start)
            return file.read(end - start)


class ScratchStorage:
    """A copy of a stream in a scratch file. The files of a table share one, to save file descriptors."""

    portable = False

    def __init__(self, scratch: ScratchFile, name: str, buffers: Iterable[bytes]) -> None:
        self.name = name
        self._scratch = scratch
        self._offset = scratch.size
        for buffer in track_progress(buffers, None, _("Unpacking {path}", path=name)):
            scratch.append(buffer)
        self.size = scratch.size - self._offset

    def read(self, start: int, end: int) -> bytes:
        start = min(max(start, 0), self.size)
        end = min(end, self.size)
        return self._scratch.read(self._offset + start, self._offset + end)


class _StorageStream(io.RawIOBase):
    def __init__(self, storage: Storage, position: int) -> None:
        self._storage = storage
        self._position = position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._storage.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._storage.read(self._position, self._position + len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def open_stream(storage: Storage, offset: int = 0) -> IO[bytes]:
    """Return a buffered binary file object positioned at `offset`."""
    return io.BufferedReader(_StorageStream(storage, offset), _STREAM_BUFFER_BYTES)


def iter_buffers(file: IO[bytes] | io.BufferedIOBase) -> Iterator[bytes]:
    return iter(partial(file.read, COPY_BUFFER_BYTES), b"")


def find_line_start(storage: Storage, offset: int) -> int:
    """Return the offset of the first line that starts at or after `offset`."""
    if offset == 0:
        return 0
    rest_of_line = open_stream(storage, offset - 1).readline()
    return min(storage.size, offset - 1 + len(rest_of_line))


def split_byte_range(storage: Storage, start: int, end: int, step: int) -> list[tuple[int, int]]:
    """Split `start:end` at line boundaries into ranges of about `step` bytes."""
    boundaries = {find_line_start(storage, offset) for offset in range(start, end, step)}
    return list(pairwise(sorted(boundaries | {start, end})))
