"""One scored record -> what it adds to the totals: its sums, its flags, and which completion won."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ragged_ops.scoring.layouts.datasets import pair_keys
from ragged_ops.scoring.layouts.paths import child, find, roots, spelled
from ragged_ops.scoring.records import Cell, Entry, Record, RecordError, scores_of

PAIR = ["chosen", "rejected"]
VERDICTS = ("wrong", "tied", "answer_missing", "answer_unmatched", "answer_ambiguous")
"""The flags that a record gets here, besides "failed" and those in its scores."""


@dataclass
class Verdict:
    completions: int
    tokens: int
    flags: list[str]
    sums: dict[str, tuple[float, float]] = field(default_factory=dict)
    """For each mean, the record's total and its weight."""
    lacks: set[str] = field(default_factory=set)
    """The means for which it has tokens, but no values."""
    margin: float | None = None
    """By how much the right completion leads the best other."""
    moved: list[tuple[float, str]] = field(default_factory=list)
    """Each completion's mean KL and label."""
    index_bases: set[int] = field(default_factory=set)
    """0 or 1, if its answer is an index only when counted from there."""


def labels_of(record: Mapping[str, Any]) -> list[str]:
    """What to call each completion of a scored record. One that is alone needs no name."""
    scores = scores_of(record)
    given = [each.get("label") if isinstance(each, Mapping) else None for each in scores]
    if any(given):
        return [str(label or f"completion {number}") for number, label in enumerate(given, 1)]
    if len(scores) == 2 and pair_keys(record):
        return list(PAIR)
    return [f"completion {number}" for number in range(1, len(scores) + 1)] if len(scores) != 1 else [""]


def value_at(record: Mapping[str, Any], path: str) -> Any:
    """In Python's own types. A whole number is an integer, as it was before a table made it a float."""
    try:
        if (value := find(record, path)) is None:
            value = spelled(find({name: _opened(child(record, name)) for name in roots(path)}, path))
    except RecordError:  # two fields could be meant
        return None
    value = Entry("", {path: value}).values[path]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _opened(value: Any) -> Any:
    """So that a path can go on inside it: a scored record has a table's JSON as text, and its maps as pairs."""
    if isinstance(value, Mapping):
        return {name: _opened(item) for name, item in value.items()}
    if not isinstance(value, list):
        return Cell(value) if isinstance(value, str) else value
    if all(isinstance(each, list | tuple) and len(each) == 2 and isinstance(each[0], str | int) for each in value):
        return {str(name): _opened(item) for name, item in value}
    return list(map(_opened, value))


def judge(record: Mapping[str, Any], answer: str | None) -> Verdict:
    scores, labels = scores_of(record), labels_of(record)
    scored = [each for each in scores if each is not None]
    flags = dict.fromkeys(name for each in scored for name, value in each.items() if value is True)
    verdict = Verdict(len(scored), sum(each["num_tokens"] for each in scored), list(flags))
    if verdict.tokens:
        _add_sums(verdict, [(label, each) for label, each in zip(labels, scores, strict=True) if each])
    if None in scores:
        verdict.flags.append("failed")
    elif answer:
        _judge_choices(verdict, scores, value_at(record, answer), value_at(record, "choices.label") or labels)
    elif sorted(labels) == PAIR:
        has_reference = all(each.get("token_kl") is not None for each in scores)
        values = [_logprob(each) - (_logprob(each, "reference_logprob") if has_reference else 0) for each in scores]
        margin = _decide(verdict, "accuracy", scores, values, labels.index("chosen"))
        if all(each["num_tokens"] for each in scores):
            verdict.sums["mean_log_ratio_margin" if has_reference else "mean_margin"] = margin, 1
    return verdict


def _logprob(scores: Record, name: str = "logprob") -> float:
    """Strict JSON writes an infinity as null."""
    return -math.inf if scores[name] is None else float(scores[name])


def _add_sums(verdict: Verdict, labelled: Sequence[tuple[str, Record]]) -> None:
    scored = {label: each for label, each in labelled if each["num_tokens"]}
    logprob = sum(map(_logprob, scored.values()))
    verdict.sums["mean_logprob"] = logprob, verdict.tokens
    for name, key in {"mean_entropy": "token_entropies", "mean_kl": "token_kl"}.items():
        if not all(each.get(key) for each in scored.values()):
            verdict.lacks.add(name)
            continue
        sums = {label: math.inf if None in each[key] else sum(each[key]) for label, each in scored.items()}
        verdict.sums[name] = sum(sums.values()), verdict.tokens
        if name == "mean_kl":
            verdict.moved = [(kl / scored[label]["num_tokens"], label) for label, kl in sums.items()]
    if any(each.get("num_bytes") is None for each in scored.values()):
        verdict.lacks |= {"bits_per_byte", "answer_accuracy_per_byte"}
    else:
        verdict.sums["bits_per_byte"] = -logprob / math.log(2), sum(each["num_bytes"] for each in scored.values())


def _lead(scores: Sequence[Record], values: Sequence[float], right: int) -> float:
    """Two runs of the same tokens may differ by rounding, which must not decide between them."""

    # A side with no tokens has a log-prob of 0, and must not win by that.
    values = [value if each["num_tokens"] else -math.inf for value, each in zip(values, scores, strict=True)]

    def over(other: int) -> float:
        is_same = all(scores[right].get(key) == scores[other].get(key) for key in ("token_ids", "contexts"))
        is_same = is_same and math.isclose(_logprob(scores[right]), _logprob(scores[other]), rel_tol=0.01)
        return 0.0 if is_same or math.isnan(lead := values[right] - values[other]) else lead

    return min(over(other) for other in range(len(scores)) if other != right)


def _decide(verdict: Verdict, name: str, scores: Sequence[Record], values: Sequence[float], right: int) -> float:
    verdict.margin = margin = _lead(scores, values, right)
    verdict.sums[name] = margin > 0, 1
    verdict.flags += [] if margin > 0 else ["wrong" if margin else "tied"]
    return margin


def _judge_choices(verdict: Verdict, scores: Sequence[Record], answer: Any, labels: Any) -> None:
    """The answer may be a choice's text, or its label, letter or index. All of these that fit must agree."""
    given = "" if answer is None else str(answer).strip()
    texts = list(map(_text, scores))
    if given.startswith('"') and given not in texts:  # as a column of JSON holds a text
        given = str(spelled(Cell(given))).strip()
    named = {index for index, text in enumerate(texts) if text == given}
    named = named or {index for index, text in enumerate(texts) if text.casefold() == given.casefold()}
    if isinstance(labels, list) and given in (labels := list(map(str, labels))):
        named |= {labels.index(given)}
    elif letter := re.fullmatch(r"\(?([A-Za-z])[.)]?", given):
        named |= {ord(letter[1].upper()) - ord("A")}
    elif re.fullmatch(r"[0-9]{1,9}", given):
        verdict.index_bases = set() if named else {base for base in (0, 1) if int(given) == base * len(scores)}
        named |= {int(given)}
    named = {index for index in named if index < len(scores) > 1}
    if not given or len(named) != 1:
        verdict.flags.append("answer_missing" if not given else "answer_ambiguous" if named else "answer_unmatched")
        return
    right, values = named.pop(), list(map(_logprob, scores))
    _decide(verdict, "answer_accuracy", scores, values, right)
    sizes = [each.get("num_bytes") for each in scores]
    per_byte = [value / size if size else -math.inf for value, size in zip(values, sizes, strict=True)]
    verdict.sums["answer_accuracy_per_byte"] = _lead(scores, per_byte, right) > 0, 1


def _text(scores: Record) -> str:
    """Without the token that ends a turn, whose bytes are those that `num_bytes` leaves out."""
    texts = [str(text) for text in scores.get("token_texts") or ()]
    sizes = [len(text.encode(errors="replace")) for text in texts]
    left_out = 0 if scores.get("num_bytes") is None else sum(sizes) - scores["num_bytes"]
    end = max((index for index, size in enumerate(sizes) if size == left_out > 0), default=len(texts))
    return "".join(texts[:end] + texts[end + 1 :]).strip()
