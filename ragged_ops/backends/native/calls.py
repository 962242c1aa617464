"""Whole calls of log-prob and the sampler: one kernel checks the values, folds each row and reads it out.

A kernel that finds a bad value gives up. The ordinary steps then run, and say what was wrong.
"""

from torch import Tensor

from ragged_ops.backends.native import arguments
from ragged_ops.backends.native.library import launch
from ragged_ops.vocab.logits import Logits
from ragged_ops.vocab.reductions import sample, scores


def score(reduction: scores.Scores, logits: Logits) -> dict[str, Tensor] | None:
    results = reduction.empty_results(logits)
    outputs = [reduction.ignore_index, *map(results.get, scores.OUTPUTS)]
    return results if launch("scores_call", arguments.query(reduction), arguments.tile(logits), outputs) else None


def draw(reduction: sample.Sample, logits: Logits) -> dict[str, Tensor] | None:
    results = reduction.empty_results(logits)
    if reduction.score_ids is not None:  # the kernel of the report would find a bad one too late
        reduction.live_rows(logits.width, may_wait=True)
    state = reduction.with_data(reduction.data)
    state.finds_floor = True
    if not launch("sample_call", arguments.draw(state), arguments.tile(logits), [*map(results.get, sample.OUTPUTS)]):
        return None
    return reduction.with_scores(results, logits, score)
