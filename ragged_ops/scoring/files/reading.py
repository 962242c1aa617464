"""A file's name -> its records, each with its place in the file."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, TextIO

from ragged_ops.scoring.files import csv
from ragged_ops.scoring.files.limits import MAX_RECORD_SIZE, NOT_UTF8, TOO_LARGE, is_utf8
from ragged_ops.scoring.records import Entry

STANDARD_INPUT = Path("-")
FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "arrow", "txt", "document")
COLUMNAR = ("parquet", "arrow")
ENDINGS = {name: name for name in FORMATS if name != "document"}
ENDINGS |= {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", "feather": "arrow", "arrows": "arrow"}
UNREAD = ("xlsx", "xls", "ods", "zip", "tar", "tgz", "pkl", "pickle", "pt", "npy")
COMPRESSED_NAME = re.compile(r"\.(gz|bz2|xz|zstd?)$", re.IGNORECASE)
_OPENS_AS_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')


def _open_zstd(file: Any) -> Any:
    from ragged_ops.scoring.files import arrow

    return arrow.open_zstd(file)


COMPRESSIONS: dict[str, tuple[bytes, Callable[[Any], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P\x90)", bz2.open),
    "xz": (rb"\xfd7zXZ\0", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[P-_]\x2a\x4d\x18", _open_zstd),
}
"""How the data of each begins, and what opens it."""


def ending_of(path: Path) -> str:
    return Path(COMPRESSED_NAME.sub("", path.name.lower()) or "-").suffix[1:]


def format_of(path: Path, given: str | None = None) -> str:
    """The format that is given, or that the name ends in. Any other name is taken for JSON Lines."""
    if given is not None and given not in FORMATS:
        raise ValueError(f"unknown format {given!r}; valid formats: {', '.join(FORMATS)}")
    if given is None and (ending := ending_of(path)) in UNREAD:
        raise ValueError(f"{path}: .{ending} is not a format of records; valid formats: {', '.join(FORMATS)}")
    return given or ENDINGS.get(ending, "jsonl")


def read_records(path: Path, format: str | None = None, columns: Collection[str] = ()) -> Iterator[Entry]:
    """Lazily. A record that cannot be read is an entry too, with an error; a fault of the whole file raises.

    A table's header is the line that names some of `columns`.
    """
    chosen = format_of(path, format)
    name = "standard input" if path == STANDARD_INPUT else path
    with nullcontext(sys.stdin.buffer) if path == STANDARD_INPUT else path.open("rb") as raw:
        file: Any = raw if hasattr(raw, "peek") else io.BufferedReader(raw)
        compression = next((each for each, (magic, _) in COMPRESSIONS.items() if re.match(magic, file.peek(10))), None)
        try:
            if compression and chosen in COLUMNAR:
                raise ValueError(
                    f"{chosen.title()} has its own compression, so it cannot be in {compression}: unpack it"
                )
            file = io.BufferedReader(COMPRESSIONS[compression][1](file)) if compression else file
            if chosen == "txt" and not format and _OPENS_AS_JSON.match(file.peek(256).decode(_codec(file), "ignore")):
                chosen = "jsonl"
            yield from _read(file, chosen, columns, path)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not compression:
                raise
            raise ValueError(f"{name}: the {compression} data is damaged or cut short: {error}") from error
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error


def _read(file: Any, format: str, columns: Collection[str], path: Path) -> Iterator[Entry]:
    if format in COLUMNAR:
        from ragged_ops.scoring.files import arrow

        yield from arrow.read(file, format)
        return
    from ragged_ops.scoring.files import json  # ijson is an extra, and `--help` needs only the formats' names

    # Bytes that are not UTF-8 are let through, so that the error can name their line.
    newline = "" if format in ("csv", "tsv", "document") else None  # a cell and a document keep their line breaks
    with io.TextIOWrapper(file, _codec(file), "surrogateescape", newline=newline) as decoded:
        if format in ("csv", "tsv"):
            yield from csv.read(decoded, "," if format == "csv" else "\t", columns, str(path))
        elif format == "document":
            named = {} if path == STANDARD_INPUT else {"file": path.name}
            yield from _text_entry("line 1", decoded.read(MAX_RECORD_SIZE + 1), **named)
        else:
            yield from (_text_lines if format == "txt" else json.read)(decoded)


def _codec(file: Any) -> str:
    """Either one drops the byte-order mark."""
    return "utf-16" if file.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _text_lines(file: TextIO) -> Iterator[Entry]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_SIZE + 1), ""), 1):
        text = line.removesuffix("\n").lstrip("\ufeff")  # joined files have a BOM each
        yield from _text_entry(f"line {number}", text)


def _text_entry(place: str, text: str, **fields: str) -> Iterator[Entry]:
    if len(text) > MAX_RECORD_SIZE:
        raise ValueError(f"{place}: {TOO_LARGE}")
    if "\0" in text:  # as in UTF-16 with no byte-order mark, which would otherwise pass for text
        raise ValueError(f"{place}: it holds a NUL character; save the file as UTF-8")
    if text.strip():
        yield Entry(place, fields | {"text": text}) if is_utf8(text) else Entry.unreadable(place, text, NOT_UTF8)
