"""Temporary storage for decompressed input and for blocks that do not fit in memory."""

import os
import threading
import weakref
from functools import cached_property
from typing import IO
lazy import tempfile

from steelyard.errors import InputError
from steelyard.forking import hold_during_fork
from steelyard.i18n import _

_MAX_SPOOLED_BYTES = 1 << 21
_lock = threading.Lock()
hold_during_fork(_lock)


class ScratchFile:
    """An append-only, thread-safe temporary file. It has no directory entry, so a killed process cannot leak it."""

    def __init__(self) -> None:
        self.size = 0

    @cached_property
    def _file(self) -> IO[bytes]:
        """Created on first use, under `_lock`. Most small commands never write to it."""
        file = tempfile.SpooledTemporaryFile(_MAX_SPOOLED_BYTES, prefix="steelyard-")  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def append(self, data: bytes) -> tuple[int, int]:
        """Write `data` at the end of the file, and return its start and end offsets."""
        with _lock:
            start = self.size
            try:
                self._file.seek(start)
                self._file.write(data)
                self._file.flush()
            except OSError as error:
                raise InputError(
                    _(
                        "Cannot write a temporary file in {directory}: {reason}. Set TMPDIR to a directory with "
                        "more free space.",
                        directory=tempfile.gettempdir(),
                        reason=error.strerror,
                    )
                ) from None
            self.size += len(data)
            return start, self.size

    def read(self, start: int, end: int) -> bytes:
        if self.size > _MAX_SPOOLED_BYTES and hasattr(os, "pread"):  # forked processes share the file offset
            return os.pread(self._file.fileno(), min(end, self.size) - start, start)
        with _lock:
            self._file.seek(start)
            return self._file.read(end - start)
