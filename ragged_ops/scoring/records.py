"""A record on its way in, and on its way out."""

import json
import math
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

MAX_DEPTH = 64
ITEM_SIZE = 32
"""About what Python spends on a number, or on a text beyond its characters."""
FORWARD_FAILED = "the model's forward failed"
"""The one error that says nothing about the record: with more memory, or a smaller batch, it may pass."""


class RecordError(ValueError):
    """One record cannot be scored. The others still can."""


class Cell(str):
    """Text from a CSV or TSV file, which has no other type: it may spell a list or a number."""


@dataclass(frozen=True)
class Entry:
    """A record, and where it came from."""

    place: str
    """Such as "line 3". It begins the record's error, if there is one."""
    record: Mapping[str, Any]
    error: RecordError | None = None
    """Why it could not be read."""
    decoded: Mapping[str, Any] | None = None
    """What some fields held before their format changed them. The output still gets the record as it was read."""
    kept: Record | None = None
    """The record with the scores that an earlier run of its job gave it."""

    @property
    def values(self) -> Mapping[str, Any]:
        """The record as layouts read it."""
        return {name: _plain(value) for name, value in {**self.record, **(self.decoded or {})}.items()}

    @classmethod
    def of(cls, place: str, value: object) -> "Entry":
        if isinstance(value, Mapping):
            return cls(place, value)
        return cls(place, {"input": value}, RecordError(f"expected an object with fields, not {type(value).__name__}"))

    @classmethod
    def unreadable(cls, place: str, text: str, cause: str) -> "Entry":
        """Keeps the text, with any bytes that were not UTF-8 as backslash escapes."""
        kept = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
        return cls(place, {"input": kept}, RecordError(cause))

    def scored(self, scores: Record | list[Record | None] | None, error: str | None = None) -> Record:
        """A copy of the record with these fields. A value that one would replace is kept, as `input_<name>`."""
        record = dict(self.record)
        failed_before = "scores" in record and None in scores_of(record)  # then its error was ours, and is out of date
        for name in ("scores", "error") if error or failed_before else ("scores",):
            if record.get(name) is not None:
                spare = name
                while spare in record:
                    spare = f"input_{spare}"
                record[spare] = record.pop(name)
        return record | {"scores": scores} | ({"error": error} if error else {})


def entries_of(records: Iterable[Any]) -> Iterator[Entry]:
    if isinstance(records, Mapping | str):
        raise TypeError("expected an iterable of records, not a path; put a single record in a list")
    for number, record in enumerate(records, 1):
        yield record if isinstance(record, Entry) else Entry.of(f"record {number}", _copied(record))


def _copied(value: Any, depth: int = 0) -> Any:
    """Records are read ahead, and a generator may yield one object again and again, changed."""
    if isinstance(value, Mapping) and depth <= MAX_DEPTH:
        return {key: _copied(item, depth + 1) for key, item in value.items()}
    if type(value) in (list, tuple) and depth <= MAX_DEPTH:
        return type(value)(item if isinstance(item, int | float | str) else _copied(item, depth + 1) for item in value)
    if hasattr(value, "tolist"):  # a tensor, or an array
        return value.clone() if hasattr(value, "clone") else copy(value)
    return value


def _plain(value: Any, from_arrow: bool = False, depth: int = 0) -> Any:
    """Python's own types in place of arrays and tensors, and None in place of pandas' missing values.

    pandas gives Arrow's lists as arrays. Each object in one has the keys of all, with None for those that it lacked,
    and integers beside such a None have become floats.
    """
    if isinstance(value, str | int | None) or depth > MAX_DEPTH:
        return value
    if hasattr(value, "tolist"):
        value, from_arrow = value.tolist(), True
    if isinstance(value, Mapping):
        items = ((key, _plain(item, from_arrow, depth + 1)) for key, item in value.items())
        if not from_arrow:
            return dict(items)
        return {key: int(x) if isinstance(x, float) and x.is_integer() else x for key, x in items if x is not None}
    if isinstance(value, list | tuple):
        is_flat = set(map(type, value)) <= {int, float, str}
        return list(value) if is_flat else [_plain(item, from_arrow, depth + 1) for item in value]
    is_missing = (isinstance(value, float) and math.isnan(value)) or type(value).__name__ == "NAType"
    return None if is_missing and not depth else value


def size_of(value: Any, depth: int = 0) -> int:
    """Roughly, in bytes."""
    if isinstance(value, str | bytes):
        return len(value) + ITEM_SIZE
    if isinstance(value, list | tuple) and value and isinstance(value[0], int | float):
        return len(value) * ITEM_SIZE
    if isinstance(value, Mapping | list | tuple) and depth < MAX_DEPTH:
        return sum(size_of(item, depth + 1) for item in (value.values() if isinstance(value, Mapping) else value))
    return int(getattr(value, "nbytes", ITEM_SIZE))


def scores_of(record: Mapping[str, Any]) -> list[Any]:
    """The scores of each completion in a scored record: None for one that failed."""
    scores = record.get("scores")
    return scores if isinstance(scores, list) else [scores]


def plain_name(name: str) -> str:
    """A field's name however it was typed: " Prompt IDs", "promptIds" and "prompt_ids" are one."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def to_json(value: Any, allow_nan: bool = True) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=allow_nan, default=_as_text)


def strict_json(value: Any) -> str:
    """JSON has no infinity or NaN: they are written as null."""
    try:
        return to_json(value, allow_nan=False)
    except ValueError:
        return to_json(finite(value))


def finite(value: Any) -> Any:
    """In plain JSON values, with None for infinity and NaN."""
    return json.loads(to_json(value), parse_constant=lambda _: None)


def _as_text(value: Any) -> str:
    """For the types that Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def common_prefix(first: Sequence[Any], second: Sequence[Any]) -> int:
    """How many leading items two sequences of one type share. Comparing halves keeps the loop out of Python."""
    low, high = 0, min(len(first), len(second)) + 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if first[low:middle] == second[low:middle] else (low, middle)
    return low
