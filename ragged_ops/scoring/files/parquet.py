"""Writing records as Parquet."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from ragged_ops.scoring.files.arrow import BATCH_ROWS, JSON_COLUMNS, Table
from ragged_ops.scoring.records import Record, to_json

GROUP_BYTES = 16 << 20
MAX_STRUCT_FIELDS = 256
"""An object with more keys than this, over all rows, is a table of its own and not a struct."""
SCALARS = {type(None): pa.null(), bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}


def write(file: BinaryIO, records: Callable[[], Iterable[Record]], sources: Sequence[tuple[Path, str]] = ()) -> None:
    """Write what `records()` gives, each time that it is called.

    If they are the rows of `sources`, which are files and their formats, the columns that all of those have with one
    type are copied, and so keep that type.
    """
    originals = [(table.schema, table.json_columns) for table in _tables(sources)]
    first, first_as_json = originals[0] if originals else ((), [])
    copied = {
        field.name: field
        for field in first
        if field.name not in ("scores", "error")
        and all(
            field in schema and (field.name in texts) == (field.name in first_as_json) for schema, texts in originals
        )
    }
    types = _column_types(records(), copied)
    as_json = [name for name, kind in types.items() if kind is None]
    as_json += [name for name in first_as_json if name in copied]
    fields = [*copied.values(), *(pa.field(name, kind or pa.string()) for name, kind in types.items())]
    schema = pa.schema(fields, {JSON_COLUMNS: json.dumps(as_json)})
    rows, batches = iter(records()), (batch for table in _tables(sources) for batch in table.batches)
    group, size = [], 0
    with pq.ParquetWriter(file, schema) as writer:
        while chunk := list(islice(rows, len(batch) if (batch := next(batches, None)) else BATCH_ROWS)):
            columns = [batch[name] for name in copied if batch]
            columns += [_column([row.get(name) for row in chunk], kind) for name, kind in types.items()]
            group.append(pa.record_batch(columns, schema=schema))
            if (size := size + group[-1].nbytes) >= GROUP_BYTES:
                writer.write_table(pa.Table.from_batches(group))
                group, size = [], 0
        if group:
            writer.write_table(pa.Table.from_batches(group))


def _tables(sources: Sequence[tuple[Path, str]]) -> Iterator[Table]:
    for path, format in sources:
        with path.open("rb") as file:
            yield Table.open(file, format)


def _column(values: list[Any], kind: Any) -> Any:
    if kind is not None:
        return pa.array(values, kind)
    texts = [None if value is None else to_json(value).encode(errors="backslashreplace") for value in values]
    return pa.array(texts, pa.string())


def _column_types(records: Iterable[Record], copied: dict[str, Any]) -> dict[str, Any]:
    """The type that holds all of a column's values exactly, or None if there is none.

    Arrow's own inference sees one batch, and would turn true into 1.0 beside a float.
    """
    shapes: dict[str, _Shape] = {}
    for record in records:
        for name, value in record.items():
            if name not in copied:
                shapes.setdefault(name, _Shape()).add(value)
    return {name: shape.arrow_type() for name, shape in shapes.items()} or {"scores": pa.null()}


class _Shape:
    """What has been seen at one place in the records."""

    def __init__(self) -> None:
        self.types: set[type] = set()
        self.inside: dict[str, _Shape] = {}
        """An object's fields, or under "" a list's items."""
        self.largest, self.irregular = 0, False

    def add(self, *values: Any) -> None:
        types = set(map(type, values)) - {type(None)}
        self.types |= types
        for value in values if types - {float, bool} else ():
            if type(value) is int:
                self.largest = max(self.largest, abs(value))
            elif isinstance(value, str):
                self.irregular |= not _encodable(value)
            elif isinstance(value, list):
                self.inside.setdefault("", _Shape()).add(*value)
            elif isinstance(value, dict) and not self.irregular:
                for name, item in value.items():
                    self.inside.setdefault(name, _Shape()).add(item)
                self.irregular = len(self.inside) > MAX_STRUCT_FIELDS or not all(map(_encodable, value))

    def arrow_type(self, depth: int = 0) -> Any:
        types = {float} if self.types == {int, float} and self.largest <= 2**53 else self.types or {type(None)}
        inside = {name: shape.arrow_type(depth + 1) for name, shape in self.inside.items()}
        # Readers limit a schema's depth.
        if self.irregular or len(types) > 1 or self.largest >= 2**63 or depth > 16 or None in inside.values():
            return None
        if types == {dict}:
            return pa.struct(inside) if inside else None
        return pa.list_(inside[""]) if types == {list} else SCALARS[next(iter(types))]


def _encodable(text: str) -> bool:
    """JSON can spell half of a surrogate pair. UTF-8 cannot."""
    return text.isascii() or text.encode(errors="replace").decode() == text
