"""A record on its way in, and on its way out."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Record = dict[str, Any]


class RecordError(ValueError):
    """One record cannot be scored. The others still can."""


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

    def scored(self, scores: Record) -> Record:
        return self._with(scores=scores)

    def failed(self, error: RecordError) -> Record:
        return self._with(scores=None, error=f"{self.place}: {error}")

    def _with(self, **fields: Any) -> Record:
        """A copy of the record with these fields. A value that one would replace is kept, as `input_<name>`."""
        record = dict(self.record)
        for name in fields:
            if record.get(name) is not None:
                spare = name
                while spare in record:
                    spare = f"input_{spare}"
                record[spare] = record[name]
        return record | fields
