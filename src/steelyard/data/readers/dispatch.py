"""Expand a path or glob, and open each file with the reader for its format, which is detected from its content."""

import os
import re
import sys
from collections.abc import Iterable, Mapping
from typing import Any
lazy import glob
lazy import gzip

from steelyard.data.progress import track_progress
from steelyard.data.readers.encoding import UNICODE_ENCODINGS, transcode_to_utf8
from steelyard.data.readers.options import ReaderSettings, parse_settings
from steelyard.data.readers.row_set import RowSet
from steelyard.data.readers.source import FileSource
from steelyard.data.readers.storage import (
    FileStorage,
    ScratchStorage,
    Storage,
    iter_buffers,
    open_stream,
    translate_io_errors,
)
from steelyard.data.readers.table import FileTable
from steelyard.data.scratch import ScratchFile
from steelyard.errors import InputError, suggest_choices
from steelyard.i18n import _, join_messages
lazy from steelyard.data.readers.jsonl import JsonSource
lazy from steelyard.data.readers.parquet import ParquetSource
lazy from steelyard.data.readers.text.delimited import DelimitedSource
lazy from steelyard.data.readers.workbook.reader import open_workbook
lazy from steelyard.data.streams import record_stream

_STDIN_PATH = "-"
_GZIP_MAGIC = b"\x1f\x8b"
PARQUET_MAGIC = b"PAR1"
WORKBOOK_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # zip and OLE compound file
_JSON_PREFIX = re.compile(rb'(?:\xef\xbb\xbf)?(?:(?:#|//|```).*\n)*\s*(?P<array>\[\s*)?\{\s*["}]')
_MARKUP_PREFIX = re.compile(rb"(?:\xef\xbb\xbf)?\s*<(\?xml|!doctype|html|table|meta)\b", re.IGNORECASE)
_MAX_SAMPLED_BYTES = 1 << 20  # files after this many bytes of input release their sampled rows
_LAYOUT_OPTIONS = ("header_row", "last_row", "skip_rows", "delimiter")


def open_files(path: str, options: Mapping[str, Any]) -> FileTable:
    """Open a file, all the files that match a glob, or standard input (`-`) as one table."""
    settings = parse_settings(options)
    paths = [] if path == _STDIN_PATH else expand_pattern(os.path.expanduser(path))
    names: Iterable[str] = paths or [_STDIN_PATH]
    if len(paths) > 1:
        names = track_progress(paths, len(paths), _("Opening files"))
    scratch = ScratchFile()
    sources = []
    preceding_bytes = 0
    for name in names:
        with translate_io_errors(name):
            storage = open_storage(name, scratch)
            source = _open_source(storage, settings, scratch, preceding_bytes)
        if preceding_bytes > _MAX_SAMPLED_BYTES:
            source.release_sample()
        sources.append(source)
        preceding_bytes += storage.size
    return FileTable(sources, [os.path.abspath(name) for name in paths], settings.na_values)


def expand_pattern(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        example = os.path.join(pattern, "**", "*.parquet")
        raise InputError(
            _("{path} is a directory. Give a file path or a glob, such as {example}.", path=pattern, example=example)
        )
    if os.path.exists(pattern):
        return [pattern]
    matches_by_real_path: dict[str, str] = {}
    for match in sorted(glob.glob(pattern, recursive=True)):
        is_excel_lock_file = os.path.basename(match).startswith("~$")
        if os.path.isfile(match) and not is_excel_lock_file:
            matches_by_real_path.setdefault(os.path.realpath(match), match)
    if matches_by_real_path:
        return list(matches_by_real_path.values())
    if "://" in pattern:
        raise InputError(_("{path} is a URL, not a file path. Download it first.", path=pattern))
    sentences = [_("There is no file {path}.", path=pattern)]
    directory, file_name = os.path.split(pattern)
    if sibling_names := glob.glob("*", root_dir=directory or None):
        sentences.append(suggest_choices(file_name, sibling_names))
    raise InputError(join_messages(sentences))


def open_storage(name: str, scratch: ScratchFile) -> Storage:
    """Return seekable, decompressed bytes. Pipes and gzip streams are copied to `scratch`."""
    storage: Storage
    if name == _STDIN_PATH:
        if sys.stdin is None or sys.stdin.isatty():
            raise InputError(_("Nothing is piped to standard input. Pipe a table in, or give a file path."))
        storage = ScratchStorage(scratch, _("standard input"), record_stream(iter_buffers(sys.stdin.buffer)))
    elif os.path.isfile(name):
        storage = FileStorage(name)
    else:
        with open(name, "rb") as pipe:
            storage = ScratchStorage(scratch, name, record_stream(iter_buffers(pipe)))
    if storage.read(0, 2) == _GZIP_MAGIC:
        return ScratchStorage(scratch, storage.name, iter_buffers(gzip.GzipFile(fileobj=open_stream(storage))))
    return storage


def _open_source(storage: Storage, settings: ReaderSettings, scratch: ScratchFile, preceding_bytes: int) -> FileSource:
    magic = storage.read(0, 8)
    if magic.startswith(WORKBOOK_MAGIC):
        return open_workbook(storage, settings)
    _reject_options(settings, ("sheet",), storage.name)
    # A text file can also start with PAR1, so a binary byte or the closing magic number must confirm it.
    if magic.startswith(PARQUET_MAGIC) and (
        magic[4:5] < b" " or storage.read(storage.size - 4, storage.size) == PARQUET_MAGIC
    ):
        _reject_options(settings, _LAYOUT_OPTIONS, storage.name)
        return ParquetSource(storage, settings)
    text, encoding = transcode_to_utf8(storage, settings.encoding, scratch)
    prefix = text.read(0, 1024)
    if _MARKUP_PREFIX.match(prefix):
        raise InputError(
            _("{path} is a web page or XML. Open it in a spreadsheet program and save it as xlsx.", path=storage.name)
        )
    source: FileSource
    if json_match := _JSON_PREFIX.match(prefix):
        _reject_options(settings, _LAYOUT_OPTIONS, storage.name)
        source = JsonSource(text, settings, is_array=bool(json_match["array"]))
    else:
        source = DelimitedSource(text, settings, preceding_bytes)
        if encoding not in UNICODE_ENCODINGS and not settings.encoding:
            source.file_notes.append(
                _("Read as {encoding} text. If words look garbled, pass encoding (--encoding).", encoding=encoding)
            )
    source.format = _("{format}, in {encoding}", format=source.format, encoding=encoding)
    return source


def _reject_options(settings: ReaderSettings, names: tuple[str, ...], path: str) -> None:
    for name in names:
        if getattr(settings, name) not in (None, RowSet()):
            raise InputError(
                _("The option {name} does not apply to the format of {path}. Remove it.", name=name, path=path)
            )
