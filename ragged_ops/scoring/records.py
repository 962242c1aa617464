"""A record on its way in, and on its way out."""

import json
import math
import re
from base64 import b64encode
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]

MAX_RECORD_SIZE = 64 << 20
"""In characters."""
MAX_DEPTH = 64
TOO_LARGE = f"a record may have at most {MAX_RECORD_SIZE >> 20} Mi characters"
TOO_DEEP = f"a record may be nested at most {MAX_DEPTH} deep"
NOT_UTF8 = "not UTF-8 text"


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

    def failed(self, error: RecordError) -> Record:
        return self.scored(None, f"{self.place}: {error}")


def entries_of(records: Iterable[Any]) -> Iterator[Entry]:
    if isinstance(records, Mapping | str):
        raise TypeError("expected an iterable of records; put a single record in a list")
    for number, record in enumerate(records, 1):
        yield record if isinstance(record, Entry) else Entry.of(f"record {number}", record)


def scores_of(record: Mapping[str, Any]) -> list[Any]:
    """The scores of each completion in a scored record: None for one that failed."""
    scores = record.get("scores")
    return scores if isinstance(scores, list) else [scores]


def plain_name(name: str) -> str:
    """A field's name however it was typed: " Prompt IDs", "promptIds" and "prompt_ids" are one."""
    return re.sub(r"[\s_\-\ufeff]+", "", name).casefold()


def is_utf8(text: str) -> bool:
    """Whether text that was decoded with `surrogateescape` was all UTF-8."""
    return text.isascii() or not re.search("[\udc80-\udcff]", text)


def to_json(value: Any, allow_nan: bool = True) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=allow_nan, default=_as_text)


def strict_json(value: Any) -> str:
    """JSON has no infinity or NaN: they are written as null."""
    try:
        return to_json(value, allow_nan=False)
    except ValueError:
        return to_json(_finite(value), allow_nan=False)


def _as_text(value: Any) -> str:
    """For the types that Parquet has and JSON lacks."""
    if isinstance(value, bytes):
        return b64encode(value).decode()
    return str(value.isoformat() if hasattr(value, "isoformat") else value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
