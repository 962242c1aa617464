"""Reading and writing files of records."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from ragged_ops.scoring.records import Entry, Record, RecordError


def read_records(file: BinaryIO) -> Iterator[Entry]:
    """The records of a JSONL file. A line that cannot be read is an entry too, with its text and an error."""
    for number, line in enumerate(file, 1):
        place = f"line {number}"
        try:
            if text := line.decode("utf-8-sig").strip():
                yield Entry.of(place, json.loads(text))
        except (ValueError, RecursionError) as error:
            kept = {"input": line.decode(errors="backslashreplace").strip()}
            yield Entry(place, kept, RecordError(_why_unreadable(error)))


def count_records(file: BinaryIO) -> int | None:
    """How many records `read_records` will find, or None if the file can be read only once."""
    if not file.seekable():
        return None
    count = sum(not line.isspace() for line in file)
    file.seek(0)
    return count


def _why_unreadable(error: Exception) -> str:
    if isinstance(error, UnicodeDecodeError):
        return "not UTF-8 text"
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON: {error.msg} (column {error.colno})"
    return f"not readable as JSON: {error}"


def check_output(output: Path | None, source: BinaryIO, overwrite: bool) -> None:
    """Refuse an output that would destroy something, or that has nowhere to go."""
    if output is None:
        return
    if output.is_dir():
        raise ValueError(f"the output {output} is a directory")
    if not output.parent.is_dir():
        raise ValueError(f"the output's directory {output.parent} does not exist")
    if output.is_file():
        if os.path.samestat(output.stat(), os.fstat(source.fileno())):
            raise ValueError(f"the output {output} is the input; choose another name")
        if not overwrite:
            raise ValueError(f"{output} already exists; pass --overwrite to replace it")


@contextmanager
def writing(output: Path | None) -> Iterator[Callable[[Record], None]]:
    """A function that writes one record as a line of strict JSON, to `output` or standard output."""
    with nullcontext(sys.stdout.buffer) if output is None else output.open("wb") as file:

        def write(record: Record) -> None:
            # Half of a surrogate pair has no UTF-8, and its backslash escape is the JSON for it.
            file.write(f"{strict_json(record)}\n".encode(errors="backslashreplace"))
            file.flush()

        yield write


def strict_json(value: Any) -> str:
    """JSON has no infinity or NaN: they are written as null."""
    try:
        return json.dumps(value, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return json.dumps(_finite(value), ensure_ascii=False, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
