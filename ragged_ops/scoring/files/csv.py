"""CSV and TSV. Every cell stays the text that it is: "042" is not 42, and a leading space is a token."""

import csv
import logging
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from functools import cache
from itertools import chain, islice
from reprlib import repr as brief
from typing import TextIO

from ragged_ops.scoring.files.limits import MAX_RECORD_SIZE, NOT_UTF8, TOO_LARGE, is_utf8
from ragged_ops.scoring.records import Cell, Entry, RecordError, plain_name

DELIMITERS = ",;\t|"
HEADER_LINES = 20
"""The header is looked for in this many lines: titles and notes may come before it."""


def read(file: TextIO, delimiter: str, columns: Collection[str], source: str) -> Iterator[Entry]:
    """`columns` are names by which to know the header. `delimiter` holds unless the header shows another."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_SIZE))
    lines = _lines(file)
    opening = list(islice(lines, HEADER_LINES))
    if not "".join(opening).strip():
        return
    skipped, delimiter = _find_header(opening, delimiter, columns)
    if titles := [line.strip() for line in opening[:skipped] if line.strip() and not line.startswith("sep=")]:
        _warn_of_titles(source, skipped + 1, brief(titles[0]))
    _refuse_spaced_cells(opening[skipped:], delimiter)
    rows = _rows(chain(opening[skipped:], lines), delimiter, skipped)
    place, header = next(rows)
    names = [name or f"column {number}" for number, name in enumerate(header, 1)]
    [(commonest, count)] = Counter(names).most_common(1)
    if count > 1:
        raise ValueError(f"{place}: {count} columns are named {commonest!r}")
    needed = max(number for number, name in enumerate(header, 1) if name)
    for place, cells in rows:
        if not "".join(cells).strip() or [cells[0].lstrip("\ufeff"), *cells[1:]] == header:  # as joined files repeat it
            continue
        if len(cells) < needed or any(cells[len(header) :]):
            cause = (
                f"{len(cells)} cells under a header of {needed}: quote text that holds {delimiter!r} or a line break"
            )
            yield Entry(place, {"input": delimiter.join(cells)}, RecordError(cause))
        else:
            given = zip(names, header, cells, strict=False)
            yield Entry(place, {name: Cell(cell) for name, heading, cell in given if heading or cell})


@cache  # a job reads its input twice
def _warn_of_titles(source: str, header: int, first: str) -> None:
    message = "%s: line %d is taken for the header, so the lines above it, which start with %s, are not read."
    logging.getLogger("ragged_ops.scoring").warning(message, source, header, first)


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_SIZE + 1), ""), 1):
        if len(line) > MAX_RECORD_SIZE:
            raise ValueError(f"line {number}: {TOO_LARGE}")
        if not is_utf8(line) or "\0" in line:
            cause = "it holds a NUL character" if is_utf8(line) else NOT_UTF8
            raise ValueError(f"line {number}: {cause}; save the file as CSV UTF-8")
        yield line


def _find_header(lines: list[str], usual: str, columns: Collection[str]) -> tuple[int, str]:
    """The first line, and its delimiter, that names the most columns. A line inside a cell or a table is not one."""
    known, named = set(map(plain_name, columns)), {(0, usual): 0}
    for index, line in enumerate(lines):
        for delimiter in usual + DELIMITERS:
            cells, above = _cells(line, delimiter), _cells(lines[index - 1] if index else "", delimiter)
            count = len(known & set(map(plain_name, cells)))
            # A row may hold a word such as "text". Taken for the header, it would hide the rows above it.
            is_row = count < len(cells) == len(above) and all(cell.strip() for cell in above)
            named[index, delimiter] = 0 if is_row else count
        best = max(named, key=named.__getitem__)
        if named[best] and (not _is_whole_row(line, best[1]) or _begins_a_table(lines[best[0] :], best[1])):
            break
    if not named[best]:
        first = brief(next(line.strip() for line in lines if line.strip()))
        raise ValueError(
            f"no header names a field such as prompt, completion or text; the file starts with {first}. "
            "Name its columns with --field prompt=COLUMN --field completion=COLUMN, or put a blank line after a title"
        )
    return best


def _begins_a_table(lines: list[str], delimiter: str) -> bool:
    """Whether a row as wide follows. A title is padded with empty cells, but pandas leaves only the first unnamed."""
    header, *rows = (_cells(line, delimiter) for line in lines[:2])
    return len(header) > 1 and all(map(str.strip, header[1:])) and any(len(row) == len(header) for row in rows)


def _cells(line: str, delimiter: str) -> list[str]:
    with suppress(csv.Error):
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return []


def _is_whole_row(line: str, delimiter: str) -> bool:
    try:
        next(csv.reader([line], delimiter=delimiter, strict=True))
    except csv.Error:
        return False
    return True


def _refuse_spaced_cells(lines: list[str], delimiter: str) -> None:
    """Where the header and every row have a space after each delimiter, a text's own first space cannot be told."""
    with suppress(csv.Error):
        header, *rows = csv.reader(lines, delimiter=delimiter)
        # A cell that had to be quoted shows nothing, and nor does a row that a space before a quote has split.
        later = [cell for cells in rows if len(cells) == len(header) for cell in cells[1:]]
        telling = [cell for cell in later if cell and not set(cell) & set(delimiter + '"\r\n')]
        if telling and all(cell.startswith(" ") for cell in header[1:] + telling) and not header[0].startswith(" "):
            raise ValueError(
                f"a space follows each {delimiter!r}, in the header too, and a space changes a text's tokens. "
                "If it belongs to the texts, remove it from the header; if not, from every line"
            )


def _rows(lines: Iterator[str], delimiter: str, skipped: int) -> Iterator[tuple[str, list[str]]]:
    reader = csv.reader(lines, delimiter=delimiter, strict=True)
    place = f"line {skipped + 1}"
    try:
        for cells in reader:
            yield place, cells
            place = f"line {skipped + reader.line_num + 1}"
    except csv.Error as error:
        if "field limit" in str(error):
            raise ValueError(f"{place}: {TOO_LARGE}") from None
        advice = "a cell that starts with a quote must end with one, and double each quote inside it"
        raise ValueError(f"{place}: {advice} ({str(error).expandtabs(1)})") from None
