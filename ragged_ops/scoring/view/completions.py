"""Scored records -> completions to draw, and what a token's colour may stand for."""

import heapq
import math
import re
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from reprlib import repr as brief
from typing import Any

from pydantic import BaseModel, ValidationError, model_validator

from ragged_ops.errors import describe_problem
from ragged_ops.scoring.records import Entry, Record, scores_of
from ragged_ops.scoring.totals import MAX_FLAGS, Totals
from ragged_ops.scoring.verdicts import VERDICTS, Verdict, labels_of
from ragged_ops.scoring.view.figures import perplexity, shown

MAX_LABELS = 6
MAX_TEXT = 2000
"""The characters that are drawn of one error, context or token."""


@dataclass(frozen=True)
class Measure:
    """Its steps are in nats, and are fixed so that two files can be compared by eye."""

    title: str
    colours: tuple[str, ...]
    """Backgrounds, each light enough for black text."""
    edges: tuple[float, ...] = (0.5, 1, 2, 3, 5, 8)
    """Between the colours."""
    bins: tuple[float, ...] = tuple(step / 2 for step in range(25))
    """Where each bar of a histogram starts. The last takes all that is larger."""
    sign: int = 1

    def level(self, size: float) -> int:
        return bisect_right(self.edges, size)

    def bin(self, size: float) -> int:
        return max(bisect_right(self.bins, size) - 1, 0)

    def spell(self, size: float) -> str:
        return f"{self.sign * size or 0:g}"


_KL_EDGES = (0.01, 0.03, 0.1, 0.3, 1, 3)
_KL_BINS = (*(low + (high - low) * step / 4 for low, high in pairwise((0, *_KL_EDGES)) for step in range(4)), 3)
MEASURES = {
    "logprob": Measure(
        "log-prob", ("#f4f1ec", "#fdeec0", "#fcd98a", "#fbb763", "#f78f55", "#ef6a5a", "#de5277"), sign=-1
    ),
    "entropy": Measure("entropy", ("#eef1f4", "#dcf0e4", "#b9e4d6", "#8fd3d4", "#6fbbdd", "#709fe3", "#8d86dd")),
    "kl": Measure(
        "KL", ("#f3f1f4", "#efe2f5", "#e4c9ef", "#dbabe6", "#d98bd6", "#dd6cb8", "#e25590"), _KL_EDGES, _KL_BINS
    ),
}


class _Context(BaseModel):
    index: int
    text: Any


class _Scores(BaseModel):
    """What is drawn of a record's `scores`. Strict JSON writes a log-prob of -inf as null."""

    token_ids: list[int]
    token_logprobs: list[float | None]
    token_entropies: list[float]
    token_reference_logprobs: list[float | None] | None = None
    token_kl: list[float | None] | None = None
    num_bytes: int | None = None
    token_texts: list[Any] | None = None
    contexts: list[_Context] | None = None

    @model_validator(mode="after")
    def _one_of_each_for_each_token(self) -> "_Scores":
        columns = [self.token_ids, self.token_texts or self.token_ids, *self.columns.values()]
        if len(set(map(len, columns))) > 1:
            raise ValueError("its lists differ in length")
        if any(value is not None and not value < 1 for value in self.token_logprobs):
            raise ValueError("token_logprobs holds a value that is no log-prob")
        return self

    @cached_property
    def columns(self) -> dict[str, list[float]]:
        """By the name of their measure, or "reference"."""
        given: dict[str, list[Any]] = {"logprob": self.token_logprobs, "entropy": self.token_entropies}
        if self.token_kl is not None:
            given |= {"kl": self.token_kl, "reference": self.token_reference_logprobs or []}
        infinity = {"kl": math.inf}
        return {name: [infinity.get(name, -math.inf) if x is None else x for x in each] for name, each in given.items()}

    @property
    def checked(self) -> Record:
        """What `Totals` reads, from the values that are drawn."""
        logprob, reference = (sum(self.columns.get(name, ())) for name in ("logprob", "reference"))
        lists = {"token_entropies": self.token_entropies, "token_kl": self.token_kl, "num_bytes": self.num_bytes}
        return lists | {"logprob": logprob, "reference_logprob": reference, "num_tokens": len(self.token_ids)}


@dataclass(frozen=True)
class Piece:
    """A token, or those that share a character. Their values add up."""

    context: str
    """The unscored text before it, if it begins a turn."""
    text: str
    ids: list[int]
    values: dict[str, float]

    def level(self, by: str) -> int:
        return MEASURES[by].level(MEASURES[by].sign * self.values.get(by, 0))


@dataclass
class Completion:
    place: str
    labels: list[str]
    """The record's own numbers and ids, such as "reward 1"."""
    flags: list[str] = field(default_factory=list)
    scores: _Scores | None = None
    error: str = ""
    margin: float | None = None

    def figures(self) -> dict[str, str]:
        if not (self.scores and (tokens := len(self.scores.token_ids))):
            return {"tokens": "0"}
        means = {name: sum(column) / tokens for name, column in self.scores.columns.items()}
        return {
            "tokens": f"{tokens:,}",
            "log-prob": f"{sum(self.scores.columns['logprob']):,.2f}",
            "mean log-prob": f"{means['logprob']:.2f}",
            "perplexity": perplexity(means["logprob"]),
            "mean entropy": f"{means['entropy']:.2f}",
            **({"mean KL": f"{means['kl']:.3g}"} if "kl" in means else {}),
            **({} if self.margin is None else {"margin": f"{self.margin:+.2f}"}),
        }

    @property
    def pieces(self) -> Iterator[Piece]:
        if not (scores := self.scores):
            return
        texts = scores.token_texts or [f"⟨{token}⟩" for token in scores.token_ids]
        contexts = {each.index: each.text for each in scores.contexts or ()}
        start = 0
        for end, text in enumerate(texts, 1):
            if text or end == len(texts) or end in contexts:
                context = shown(contexts.get(start, ""), MAX_TEXT).replace("\n", "↵")
                own = shown(text, MAX_TEXT).replace("\n", "↵\n") or "∅"
                values = {name: sum(column[start:end]) for name, column in scores.columns.items()}
                yield Piece(context, own, scores.token_ids[start:end], values)
                start = end


Judged = tuple[Verdict, list[Completion]]
"""One record."""


class Reader:
    """Adds each record that it reads to the totals, and its tokens to a histogram for each measure."""

    def __init__(self, totals: Totals) -> None:
        self.totals = totals
        self.bins: defaultdict[str, Counter[int]] = defaultdict(Counter)
        self.listed = 0
        """The completions of the records that it has given out. Those that failed with one error are one."""

    def read(self, entries: Iterable[Entry], flags: Collection[str] = (), needs_kl: bool = False) -> Iterator[Judged]:
        """The records that have any of the flags, or with none given, all."""
        for entry in entries:
            if not (self.totals.records or entry.error or "scores" in entry.record):
                raise ValueError(f"{entry.place} has no scores: give the output of `ragged-ops score`")
            verdict, completions = self._judged(entry)
            if needs_kl and verdict.tokens and "kl" not in self.bins:
                raise ValueError(f"{entry.place} has no KL: score it with --reference")
            if not flags or set(flags) & set(verdict.flags):
                self.listed += len(completions)
                yield verdict, completions

    def _judged(self, entry: Entry) -> Judged:
        completions: list[Completion] = []
        labels, checked = _labels(entry.record), list[Record | None]()
        for name, given in zip(labels_of(entry.record), scores_of(entry.record), strict=True):
            completion = Completion(f"{entry.place}, {shown(name)}" if name else entry.place, labels)
            try:
                completion.scores = scores = _checked(entry, given)
            except ValueError as error:
                completion.error = shown(error, MAX_TEXT)
                checked.append(None)
            else:
                # Nearly every record of a file of texts is retokenized, so only the summary says so.
                flags = [shown(key) for key, value in given.items() if value is True and key != "retokenized"]
                completion.flags = flags[:MAX_FLAGS]
                checked.append(given | scores.checked)
                for by, measure in MEASURES.items():
                    if column := scores.columns.get(by):
                        self.bins[by].update(measure.bin(measure.sign * value) for value in column)
            if same := completion.error and [each for each in completions if each.error == completion.error]:
                same[0].place = entry.place
            else:
                completions.append(completion)
        verdict = self.totals.add({**entry.record, **(entry.decoded or {}), "scores": checked}, entry.place)
        for first in completions[:1]:
            first.margin = verdict.margin
            first.flags += [flag for flag in verdict.flags if flag in VERDICTS]
        return verdict, completions


def worst_first(records: Iterable[Judged], by: str, limit: int | None) -> list[Judged]:
    """The lowest log-prob or margin, or the highest entropy or KL. Only `limit` records are held."""

    def rank(record: Judged) -> tuple[bool, float]:
        if by == "margin":
            return record[0].margin is None, record[0].margin or 0
        total, weight = record[0].sums.get(f"mean_{by}", (0, 0))
        return not weight, weight and -MEASURES[by].sign * total / weight

    return sorted(records, key=rank) if limit is None else heapq.nsmallest(limit, records, key=rank)


def _checked(entry: Entry, scores: Any) -> _Scores:
    if entry.error or scores is None:
        raise ValueError(entry.error or entry.record.get("error") or "there are no scores")
    if not isinstance(scores, Mapping):
        raise ValueError(f"not scores that `ragged-ops score` wrote: {brief(scores)}")
    try:
        return _Scores.model_validate(scores)
    except ValidationError as error:
        raise ValueError(f"not scores that `ragged-ops score` wrote: {describe_problem(error.errors()[0])}") from None


def _labels(record: Mapping[str, Any]) -> list[str]:
    labels = (
        f"{name} {value:g}" if isinstance(value, float) else f"{name} {value}"
        for name, value in record.items()
        if isinstance(value, int | float) or (isinstance(value, str) and re.search("(^|_)u?id$", name))
    )
    return [shown(" ".join(label[:60].split())) for label in labels][:MAX_LABELS]
