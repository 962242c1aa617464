"""Totals over scored records, for `score` and `show`. Nothing here loads torch."""

import hashlib
import heapq
import json
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ragged_ops.scoring.encoding.texts import printable
from ragged_ops.scoring.records import Record, scores_of, strict_json
from ragged_ops.scoring.verdicts import Verdict, judge, value_at

MAX_GROUPS = 1000
MAX_FLAGS = 64
MAX_NAME = 100
ERRORS_KEPT = MOVED_KEPT = 5
ALWAYS_COUNTED = ("failed", "tied", "truncated", "retokenized")


@dataclass
class Mean:
    """A sum over a weight, such as log-prob over tokens. Each record is one sample, since its tokens go together."""

    records: int = 0
    total: float = 0.0
    weight: float = 0.0
    # Squares are taken around the first record's mean, or rounding would swamp a small spread.
    _origin: float = 0.0
    _squares: float = 0.0
    _products: float = 0.0
    _weight_squares: float = 0.0

    def add(self, total: float, weight: float) -> None:
        if weight and not self.records:
            self._origin = total / weight
        gap = total - self._origin * weight
        self.records, self.total, self.weight = self.records + 1, self.total + total, self.weight + weight
        self._squares += gap * gap
        self._products += gap * weight
        self._weight_squares += weight * weight

    @property
    def value(self) -> float:
        return self.total / self.weight

    @property
    def standard_error(self) -> float | None:
        """That of a ratio estimator. Where every weight is 1, it is the usual one of a mean."""
        shift = self.value - self._origin
        squares = self._squares - 2 * shift * self._products + shift * shift * self._weight_squares
        if self.records < 2 or not math.isfinite(squares):
            return None
        return math.sqrt(max(squares, 0) * self.records / (self.records - 1)) / self.weight


class Tally:
    """The counts and means of some records."""

    def __init__(self) -> None:
        self.records = self.completions = self.tokens = 0
        self.flags = Counter(dict.fromkeys(ALWAYS_COUNTED, 0))
        self.means: defaultdict[str, Mean] = defaultdict(Mean)

    def count(self, verdict: Verdict) -> None:
        self.records += 1
        self.completions += verdict.completions
        self.tokens += verdict.tokens
        self.flags.update(flag for flag in verdict.flags if flag in self.flags or len(self.flags) < MAX_FLAGS)
        for name, (total, weight) in verdict.sums.items():
            self.means[name].add(total, weight)


class Totals(Tally):
    """The figures of a job. `answer` and `group_by` are paths into a record, as `--field` takes them."""

    def __init__(self, *, answer: str | None = None, group_by: str | None = None) -> None:
        super().__init__()
        for name, path in {"answer": answer, "group_by": group_by}.items():
            if path is not None and not path.strip():
                raise ValueError(f"{name} needs a path, such as a.b")
        self.answer, self.group_by = answer, group_by
        self.errors: list[str] = []
        """The first few, safe to print."""
        self.moved: list[tuple[float, str]] = []
        """The completions with the greatest mean KL."""
        self.others = Tally()
        """The records whose value of `group_by` came after `MAX_GROUPS` others."""
        self._groups: defaultdict[str, Tally] = defaultdict(Tally)
        self._withheld: set[str] = set()
        self._index_bases: set[int] = set()

    @property
    def failed(self) -> int:
        return self.flags["failed"]

    @property
    def counts_from_one(self) -> bool:
        """Some answer is one past its last choice and none is 0, so the others cannot be trusted as indices."""
        return self._index_bases == {1}

    def add(self, record: Mapping[str, Any], place: str | None = None) -> Verdict:
        verdict = judge(record, self.answer)
        self.count(verdict)
        self._withheld |= verdict.lacks
        self._index_bases |= verdict.index_bases
        if self.group_by:
            key = _group_key(value_at(record, self.group_by))
            (self._groups[key] if key in self._groups or len(self._groups) < MAX_GROUPS else self.others).count(verdict)
        if None in scores_of(record) and len(self.errors) < ERRORS_KEPT:
            self.errors.append(printable(str(record.get("error") or "there are no scores")))
        for kl, label in verdict.moved:
            latest = kl, ", ".join(filter(None, (place or f"record {self.records:,}", label)))
            self.moved = heapq.nlargest(MOVED_KEPT, [*self.moved, latest], key=lambda moved: moved[0])
        return verdict

    def groups(self) -> list[tuple[Any, Tally]]:
        """Each value of `group_by` with its tally: numbers in order, and then the rest as they came."""
        groups = [(json.loads(key), tally) for key, tally in self._groups.items()]
        return sorted(groups, key=lambda group: group[0] if isinstance(group[0], int | float) else math.inf)

    def means_of(self, tally: Tally) -> dict[str, Mean]:
        """Without those that would cover only a part of the records, and so mislead."""
        withheld = self._withheld | ({"answer_accuracy", "answer_accuracy_per_byte"} if self.counts_from_one else set())
        return {name: mean for name, mean in tally.means.items() if mean.weight and name not in withheld}

    def figures(self) -> Record:
        """In plain JSON values. A mean that is infinite is None."""
        figures = self._figures(self)
        if self.moved:
            figures["moved_most"] = [{"place": place, "mean_kl": kl} for kl, place in self.moved]
        if self.answer:
            figures["answers_count_from_one"] = self.counts_from_one
        if self.group_by:
            figures["group_by"] = self.group_by
            figures["groups"] = [{"value": value} | self._figures(tally) for value, tally in self.groups()]
            figures["other_groups"] = self._figures(self.others) if self.others.records else None
        return dict(json.loads(strict_json(figures)))

    def _figures(self, tally: Tally) -> Record:
        counts = {"records": tally.records, "completions": tally.completions, "tokens": tally.tokens}
        flags = dict(tally.flags)
        means = {
            name: {"value": mean.value, "standard_error": mean.standard_error, "records": mean.records}
            for name, mean in self.means_of(tally).items()
        }
        return counts | {name: flags.pop(name) for name in ALWAYS_COUNTED} | {"flags": flags} | means


def _group_key(value: Any) -> str:
    """The value as JSON. A long one is cut, and kept apart from others by its digest."""
    key = strict_json(value)
    if len(key) <= MAX_NAME:
        return key
    digest = hashlib.sha256(key.encode(errors="backslashreplace")).hexdigest()
    return strict_json(f"{(value if isinstance(value, str) else key)[: MAX_NAME - 20]}…{digest[:12]}")
