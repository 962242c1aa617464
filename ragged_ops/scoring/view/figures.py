"""Totals in words, the same in a terminal and on a page."""

import math

from ragged_ops.scoring.encoding.texts import printable
from ragged_ops.scoring.totals import MAX_GROUPS, MAX_NAME, Tally, Totals

MEANS = {
    "mean_logprob": ("mean log-prob", ".3f"),
    "mean_entropy": ("mean entropy", ".3f"),
    "bits_per_byte": ("bits per byte", ".3f"),
    "mean_kl": ("mean KL", ".3g"),
    "accuracy": ("accuracy", ".1%"),
    "mean_margin": ("mean margin", ".3f"),
    "mean_log_ratio_margin": ("mean margin of log-ratios", ".3f"),
    "answer_accuracy": ("answer accuracy", ".1%"),
    "answer_accuracy_per_byte": ("answer accuracy per byte", ".1%"),
}
"""The title and the format of each."""
NOTES = {
    "retokenized": "encoded from text, so the tokens may not be those that were sampled",
    "tied": "the right completion scores the same as another, which does not count as a win",
    "answer_missing": "left out of the accuracy, since nothing is at the answer's path",
    "answer_unmatched": "left out of the accuracy, since the answer is no choice's text, letter or index from 0",
    "answer_ambiguous": "left out of the accuracy, since the answer could mean more than one choice",
}


def shown(text: object, width: int = MAX_NAME) -> str:
    """Safe to print, and of a bounded size."""
    whole = str(text)
    return printable(whole[:width]) + "…" * (len(whole) > width)


def perplexity(mean_logprob: float) -> str:
    return f"{math.exp(-mean_logprob):,.2f}" if mean_logprob > -20 else f"e^{-mean_logprob:.1f}"


def counts(tally: Tally) -> dict[str, str]:
    sizes = {"records": tally.records, "completions": tally.completions, "tokens": tally.tokens}
    flags = {shown(name): count for name, count in tally.flags.items() if count and name not in sizes}
    return {name: f"{count:,}" for name, count in (sizes | flags).items()}


def means(totals: Totals, tally: Tally) -> dict[str, str]:
    figures, known = {}, totals.means_of(tally)
    for name, (title, form) in MEANS.items():
        if mean := known.get(name):
            if name.endswith("accuracy"):
                figures["pairs" if name == "accuracy" else "answers"] = f"{mean.records:,}"
            error = mean.standard_error
            figures[title] = f"{mean.value:{form}}" + ("" if error is None else f" ± {error:{form}}")
            if name == "mean_logprob":
                figures["perplexity"] = perplexity(mean.value)
    return figures


def groups(totals: Totals) -> list[tuple[str, dict[str, str]]]:
    named = [(f"{totals.group_by} {'(none)' if value is None else value}", each) for value, each in totals.groups()]
    named += [(f"values after the first {MAX_GROUPS:,}", totals.others)] * bool(totals.others.records)
    return [(shown(name, 2 * MAX_NAME).replace("\n", "↵"), counts(each) | means(totals, each)) for name, each in named]


def notes(totals: Totals) -> list[str]:
    lines = [f"{flag}: {note}" for flag, note in NOTES.items() if totals.flags[flag]]
    if totals.counts_from_one:
        lines.append("no answer accuracy: the answers seem to count from 1. Give letters, texts or indices from 0")
    if totals.moved:
        places = "; ".join(f"{shown(place)} ({kl:.3g})" for kl, place in totals.moved)
        lines.append(f"moved most, by mean KL: {places}")
    return lines
