import json
import math
import statistics
import tracemalloc

import numpy as np
import pytest

from ragged_ops.scoring.totals import MAX_GROUPS, Totals
from ragged_ops.scoring.view.drawing import draw_totals


def scores(logprob, text="x", tokens=1, **more):
    lists = {"token_ids": [*text.encode()], "token_texts": [text], "token_entropies": [1.0] * tokens}
    return {"logprob": logprob, "num_tokens": tokens, "num_bytes": len(text.encode())} | lists | more


def pair(chosen, rejected):
    return {"chosen": "", "rejected": "", "scores": [chosen, rejected]}


def totals_of(records, **paths):
    totals = Totals(**paths)
    for record in records:
        totals.add(record)
    return totals


def figures_of(records, **paths):
    return json.loads(json.dumps(totals_of(records, **paths).figures(), allow_nan=False))


def test_the_standard_error_is_the_spread_of_a_bootstrap_over_records():
    random = np.random.default_rng(0)
    tokens = random.integers(1, 200, 500)
    logprobs = -tokens * random.uniform(0, 4, 500)  # a record's tokens are all alike, so they are not independent
    draws = random.integers(0, 500, (4000, 500))
    mean = figures_of({"scores": scores(float(a), tokens=int(b))} for a, b in zip(logprobs, tokens, strict=True))
    assert mean["mean_logprob"] == {
        "value": pytest.approx(logprobs.sum() / tokens.sum()),
        "standard_error": pytest.approx((logprobs[draws].sum(1) / tokens[draws].sum(1)).std(), rel=0.04),
        "records": 500,
    }


def test_a_small_spread_survives_a_large_mean():
    values = [-1e6 - step * 1e-4 for step in range(100)]
    error = figures_of({"scores": scores(value)} for value in values)["mean_logprob"]["standard_error"]
    assert error == pytest.approx(statistics.stdev(values) / 10)


def test_pairs_are_won_lost_or_tied():
    cut = [scores(logprob, "same", truncated=True) for logprob in (-50.0, -50.00001)]
    records = [pair(scores(-1, "a"), scores(-3, "b")), pair(scores(-4, "a"), scores(-3, "b")), pair(*cut)]
    figures = figures_of([*records, pair(scores(-1, retokenized=True), None) | {"error": "no"}])
    assert [figures[name] for name in ("records", "failed", "tied", "truncated", "retokenized")] == [4, 1, 1, 1, 1]
    assert figures["flags"] == {"wrong": 1}
    for name, values in {"accuracy": [1, 0, 0], "mean_margin": [2, -1, 0]}.items():
        expected = [statistics.mean(values), statistics.stdev(values) / math.sqrt(3), 3]
        assert list(figures[name].values()) == pytest.approx(expected)


def test_stored_scores_are_no_pair_for_keys_that_only_resemble_one():
    for keys in ({"chosen_index": 1, "rejected_index": 0}, {"chosen": None, "rejected": None}):
        assert "accuracy" not in figures_of([keys | {"scores": [scores(-1.0, "a"), scores(-2.0, "b")]}])


def test_the_same_text_after_different_prompts_is_no_tie():
    assert figures_of([pair(scores(-1.0), scores(-2.0))])["accuracy"]["value"] == 1


def test_bits_per_byte_cover_all_records_or_none():
    records = [{"scores": scores(-math.log(2) * bits, text)} for bits, text in [(3, "é"), (4, "abc"), (1, "")]]
    assert figures_of(records)["bits_per_byte"]["value"] == pytest.approx(8 / 5)
    assert "bits_per_byte" not in figures_of([{"scores": scores(-9.0, num_bytes=None)}, *records])


def test_infinities_and_empty_jobs_are_plain_json():
    records = [pair(scores(None, "a"), scores(None, "b")), {"scores": scores(-1.0)}]
    assert figures_of(records)["mean_logprob"] == {"value": None, "standard_error": None, "records": 2}
    assert "mean log-prob -inf" in draw_totals(totals_of(records)).plain
    assert figures_of([], answer="a", group_by="b")["groups"] == []


CITIES = [scores(-5, " Rome"), scores(-1, " Paris"), scores(-2, " Copenhagen, Denmark")]
DIGITS = [scores(-5, " 1"), scores(-1, " 2"), scores(-3, " 3")]
TURNS = [scores(value, f"{text}\n", token_texts=[text, "<e>", "\n"]) for value, text in [(-2, "Not"), (-1, "True")]]


@pytest.mark.parametrize(
    ("choices", "answer", "flags"),
    [
        *((CITIES, answer, []) for answer in (1, 1.0, np.int64(1), "1", "B", "(b)", "B.", "Paris", " paris")),
        *((CITIES, answer, ["wrong"]) for answer in (0, "C", "Rome")),
        *((CITIES, answer, ["answer_unmatched"]) for answer in (-1, 7, "D", "Oslo", True, [1], 1.5)),
        *((CITIES, answer, ["answer_missing"]) for answer in (None, " ", math.nan)),
        (DIGITS, 2, ["answer_ambiguous"]),
        (DIGITS, 3, ["wrong"]),
        (DIGITS, "B", []),
        (TURNS, True, []),
        (TURNS, "Not", ["wrong"]),
        ([scores(-1, "B"), scores(-2, "A")], "A", ["answer_ambiguous"]),
        ([scores(-1, "yes"), scores(-1, "no")], 0, ["tied"]),
        ([scores(0.0, "", tokens=0), scores(-1, "no")], 1, []),
        (scores(-1, "Paris"), "Paris", ["answer_unmatched"]),
    ],
)
def test_an_answer_is_an_index_a_letter_or_a_text_and_is_never_guessed(choices, answer, flags):
    totals = Totals(answer="key.right")
    assert totals.add({"key": {"right": answer}, "scores": choices}).flags == flags
    is_judged = not "".join(flags).startswith("answer")
    assert totals.figures().get("answer_accuracy", {}).get("value") == (int(not flags) if is_judged else None)


def test_the_accuracy_per_byte_does_not_favour_short_choices():
    figures = figures_of([{"answer": answer, "scores": CITIES} for answer in (0, 1, 2, 2, None)], answer="answer")
    assert (figures["answer_accuracy"]["value"], figures["answer_accuracy_per_byte"]["value"]) == (1 / 4, 2 / 4)
    assert figures["flags"] == {"wrong": 3, "answer_missing": 1}


def test_answers_that_count_from_one_give_no_accuracy():
    totals = totals_of([{"answer": answer, "scores": CITIES} for answer in (1, 2, 3)], answer="answer")
    assert "answer_accuracy" not in totals.figures()
    assert "seem to count from 1" in draw_totals(totals).plain


def test_a_group_has_the_figures_of_its_records_alone():
    steps = [10, 2, "x" * 200 + "a", None, 2.0, "x" * 200 + "b", 10, "2"]
    records = [{"run": {"step": step}, "scores": scores(-1.0 - index**2)} for index, step in enumerate(steps)]
    groups = figures_of(records, group_by="run.step")["groups"]
    assert [str(group.pop("value"))[:4] for group in groups] == ["2", "10", "xxxx", "None", "xxxx", "2"]
    members = [[1, 4], [0, 6], [2], [3], [5], [7]]
    assert groups == [figures_of(records[index] for index in each) for each in members]


def test_memory_is_flat_and_groups_past_the_limit_are_pooled():
    totals, sizes = Totals(group_by="id"), []
    tracemalloc.start()
    try:
        for number in range(4 * MAX_GROUPS):
            totals.add({"id": number, "scores": [scores(-1.0, token_kl=[0.1]), None], "error": "no"})
            if number in (2 * MAX_GROUPS, 4 * MAX_GROUPS - 1):
                sizes.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert sizes[1] - sizes[0] < 16_000  # a pointer for each record would take that
    figures = totals.figures()
    assert (len(figures["groups"]), figures["other_groups"]["records"]) == (MAX_GROUPS, 3 * MAX_GROUPS)


def test_a_records_text_cannot_command_the_terminal():
    totals = totals_of([{"scores": None, "error": "\x1b[2J", "source": "\x1b[2J"}], group_by="source")
    assert totals.errors == [r"\x1b[2J"]
    assert r"source \x1b[2J:  records 1" in draw_totals(totals).plain


def test_an_answer_is_first_a_label_of_the_record():
    by_column = {"gold": "B", "scores": [scores(-1.0, "Paris", label="B"), scores(-9.0, "Rome", label="A")]}
    listed = {"gold": "1", "choices": {"label": ["1", "2"]}, "scores": [scores(-1.0, "Paris"), scores(-9.0, "Rome")]}
    assert figures_of([by_column, listed], answer="gold")["answer_accuracy"]["value"] == 1


def test_an_empty_side_in_a_stored_pair_loses_and_has_no_margin():
    figures = figures_of([pair(scores(0.0, "", tokens=0), scores(-3.0))])
    assert (figures["accuracy"]["value"], "mean_margin" in figures) == (0, False)
