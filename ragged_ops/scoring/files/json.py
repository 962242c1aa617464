"""JSON Lines, and JSON arrays, a record at a time."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain
from typing import Any, TextIO

import ijson

from ragged_ops.scoring.files.limits import MAX_RECORD_SIZE, NOT_UTF8, TOO_LARGE, is_utf8
from ragged_ops.scoring.records import MAX_DEPTH, Entry, RecordError

CHUNK = 1 << 16
TOO_DEEP = f"a record may be nested at most {MAX_DEPTH} deep"
EXCERPT_SIZE = 200
"""How much of a record past a limit is kept, to recognise it by."""
_DOCUMENT = re.compile(r"\s*(\[\s*([{\]]|$)|\{\s*$)")
_GAP = re.compile(r"_*(?:\]_*)?(?:\[_*\]_*)*[\[,]?_*".replace("_", r"[\s\ufeff]"))
"""What may stand between two records of a document."""
_REFUSED_BY_IJSON = re.compile(r"NaN|Infinity|\ufeff|\\u[dD]")
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def read(file: TextIO) -> Iterator[Entry]:
    """A file that opens as an array of objects, or as an indented object, is a document. Any other is lines."""
    number, start = 1, file.readline(CHUNK)
    while start.isspace():
        number, start = number + 1, file.readline(CHUNK)
    if _DOCUMENT.match(start):
        return _document(file, start, number)
    return _lines(file, start, number)


def _lines(file: TextIO, start: str, first: int) -> Iterator[Entry]:
    for number, line in enumerate(chain([start], iter(lambda: file.readline(CHUNK), "")), first):
        parts = [line]
        while len(line) == CHUNK and line[-1] not in "\r\n":
            line = file.readline(CHUNK)
            if len(parts) <= MAX_RECORD_SIZE // CHUNK:  # the rest of a longer line is passed over, not held
                parts.append(line)
        if text := "".join(parts).rstrip("\r\n").lstrip("\ufeff"):  # files that were joined have a BOM each
            if len(text) > MAX_RECORD_SIZE:
                yield Entry.unreadable(f"line {number}", text[:EXCERPT_SIZE], TOO_LARGE)
            elif not text.isspace():
                yield _entry(f"line {number}", text.strip())


def _entry(place: str, text: str) -> Entry:
    if not is_utf8(text):
        return Entry.unreadable(place, text, NOT_UTF8)
    try:
        value = json.loads(text, object_pairs_hook=_object)
        if text.count("[") + text.count("{") > MAX_DEPTH and _too_deep(value):
            raise RecursionError
    except RecursionError:
        return Entry.unreadable(place, text[:EXCERPT_SIZE], TOO_DEEP)
    except json.JSONDecodeError as error:
        hint = "; a table needs --format csv or tsv" if error.pos == 0 and re.search("[,;\t]", text) else ""
        return Entry.unreadable(place, text, f"not valid JSON: {error.msg} (column {error.colno}){hint}")
    except ValueError as error:
        return Entry.unreadable(place, text, str(error))
    return Entry.of(place, value)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        raise RecordError(f"the key {Counter(key for key, _ in pairs).most_common(1)[0][0]!r} is given twice")
    return fields


def _too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH):
        inside = chain.from_iterable(each.values() if isinstance(each, dict) else each for each in level)
        level = [each for each in inside if type(each) in (dict, list)]
    return bool(level)


def _document(file: TextIO, text: str, line: int) -> Iterator[Entry]:
    """Values one after another, and the items of those that are arrays.

    ijson says when a record has ended, and `json` decodes it as it does a line: ijson alone would refuse the NaN that
    Python writes, and turn half a surrogate pair into "?". After a fault there is no telling where the next record
    starts, so it is a fault of the whole file.
    """
    counter, count, sent, more = _RecordCounter(), 0, 0, text
    parser = ijson.basic_parse_coro(counter, multiple_values=True)
    while more:
        if len(text) > MAX_RECORD_SIZE:
            raise ValueError(f"line {line}: {TOO_LARGE}")
        # Doubling keeps the work on a long record linear.
        text += (more := file.read(min(max(CHUNK, len(text)), MAX_RECORD_SIZE + 1 - len(text))))
        cut = max(text.rfind(",") + 1, text.rfind("}") + 1, sent) if more else len(text)  # never inside a word
        fault, at = None, 0
        try:
            if cut > sent:
                parser.send(_REFUSED_BY_IJSON.sub(_plain_spelling, text[sent:cut]).encode("ascii", "replace"))
            if not more:
                parser.close()
        except ijson.JSONError as error:
            fault = str(error).partition("\n")[0].partition("error: ")[2] or error
        while True:
            start = gap.end() if (gap := _GAP.match(text, at)) else at
            if count == counter.count:
                break
            count, line = count + 1, line + text.count("\n", at, start)
            try:
                _, at = json.JSONDecoder().raw_decode(text, start)
            except RecursionError:
                raise ValueError(f"line {line}: {TOO_DEEP}") from None
            yield _entry(f"record {count} (line {line})", text[start:at])
            line += text.count("\n", start, at)
        if fault:
            line += text.count("\n", at, start)
            raise ValueError(f"line {line}: not valid JSON, in the record that starts here: {fault}")
        text, sent = text[at:], cut - at


def _plain_spelling(match: re.Match[str]) -> str:
    """Something of the same structure that ijson takes."""
    return {"N": "0", "I": "0", "\ufeff": " "}.get(match[0][0], "\\u0")


class _RecordCounter:
    """Takes ijson's events, and counts the records that have ended."""

    def __init__(self) -> None:
        self.count = self._depth = self._records_at = 0

    def send(self, event: tuple[str, Any]) -> None:
        kind = event[0]
        if not self._depth:
            self._records_at = int(kind == "start_array")
        self._depth += _NESTING.get(kind, 0)
        self.count += self._depth == self._records_at and kind != "start_array"
