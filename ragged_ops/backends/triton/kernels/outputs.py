"""Log-prob and entropy when no gradient is wanted: a fold, a merge, and a kernel that checks the call and reads out.

Autograd needs `Scores.read`, whose every step is a launch. This takes the same steps in float64, for the same bits.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ragged_ops.backends.triton.kernels.dots import pick
from ragged_ops.backends.triton.kernels.launch import checking_kernel, launch, streaming_plan
from ragged_ops.backends.triton.kernels.logits import block_rows, starts, vector
from ragged_ops.backends.triton.kernels.numerics import IMPOSSIBLE
from ragged_ops.backends.triton.kernels.scores import describe_query, fold
from ragged_ops.vocab.logits import Logits
from ragged_ops.vocab.reductions import scores
from ragged_ops.vocab.reductions.scores import Scores


class Outputs(NamedTuple):
    """The fields of `TokenScores`. What is None is compiled away."""

    logprobs: Any = None
    entropy: Any = None
    logsumexp: Any = None
    argmax: Any = None
    rank: Any = None
    mean_logit: Any = None
    log_sum_sq_probs: Any = None
    top_ids: Any = None
    top_logprobs: Any = None
    score_logprobs: Any = None


@triton.jit
def _write(out, places, inside, live, values, neutral=0):
    tl.store(out + places, tl.where(live, values, neutral).to(out.dtype.element_ty), inside)


def exact_sharpness(logits: Logits) -> float:
    """For a float64 argument, to be given to `wide_sharpness`."""
    return logits.pending_scale if isinstance(logits.temperature, Tensor) else logits.pending_scale / logits.temperature


@triton.jit
def wide_sharpness(sharpness, temperature, rows):
    if temperature.table is not None:
        divisor = tl.load(starts(temperature, rows))
        tl.device_assert((divisor > 0) & (divisor < -IMPOSSIBLE), "temperature must be positive and finite")
        return 1 / divisor * sharpness  # as PyTorch divides a number by a tensor
    else:
        return tl.full(rows.shape, sharpness, tl.float64)


@checking_kernel
def scores_read(block, count, query, out, vocab_size, ignore_index, sharpness: tl.float64, temperature):
    rows, real = block_rows(block, count, tl.program_id(0))
    rows, real, lanes = rows[:, None], real[:, None], tl.arange(0, block.columns)[None, :]
    state, live = query.data + rows * query.stride, real
    sharpness = wide_sharpness(sharpness, temperature, rows)
    if query.ids.table is not None:
        target = tl.load(starts(query.ids, rows))
        live &= target != ignore_index
        valid = (target >= 0) & (target < vocab_size)
        tl.device_assert(valid | ~live, "targets must lie in [0, vocab_size) or equal ignore_index")

    maximum, total = tl.load(state + scores.MAX), tl.load(state + scores.SUM)
    log_total = tl.log(total)
    defined = tl.abs(log_total) < -IMPOSSIBLE
    if out.logprobs is not None:
        _write(out.logprobs, rows, real, live, (tl.load(state + scores.PICKED) - maximum) * sharpness - log_total)
    if out.entropy is not None:
        _write(out.entropy, rows, real, live, log_total - tl.load(state + scores.CENTRED) / total)
    if out.logsumexp is not None:
        _write(out.logsumexp, rows, real, live, tl.where(defined, maximum * sharpness + log_total, float("nan")))
    if out.mean_logit is not None:
        mean = tl.load(state + scores.TOTAL) / tl.load(state + scores.COUNT) * sharpness
        _write(out.mean_logit, rows, real, live, tl.where(defined, mean, float("nan")))
    if out.log_sum_sq_probs is not None:
        _write(out.log_sum_sq_probs, rows, real, live, tl.log(tl.load(state + scores.SQUARES)) - 2 * log_total)
    if out.rank is not None:
        _write(out.rank, rows, real, live & defined, tl.load(state + scores.GREATER) + 1)
    if out.score_logprobs is not None:
        for done in range(1, query.picks, block.columns):
            place = done + lanes
            inside = real & (place < query.picks)
            ids = tl.load(starts(query.ids, rows) + place * query.ids.column_stride, inside & live, -1)
            tl.device_assert((ids >= -1) & (ids < vocab_size), "score_ids must lie in [0, vocab_size) or be -1")
            values = (tl.load(state + scores.PICKED + place, inside) - maximum) * sharpness - log_total
            _write(out.score_logprobs, rows * (query.picks - 1) + place - 1, inside, ids != -1, values)

    best = state + scores.PICKED + query.picks
    if out.argmax is not None:
        _write(out.argmax, rows, real, live & defined, tl.load(best + query.top_k), -1)
    if out.top_ids is not None:
        for done in range(0, query.top_k, block.columns):
            place = done + lanes
            inside, places = real & (place < query.top_k), rows * query.top_k + place
            values = (tl.load(best + place, inside) - maximum) * sharpness - log_total
            _write(out.top_logprobs, places, inside, live, values)
            _write(out.top_ids, places, inside, live & defined, tl.load(best + query.top_k + place, inside), -1)


def compute(reduction: Scores, logits: Logits) -> dict[str, Tensor]:
    """What `Scores.read` would give after a pass over these logits."""
    count, device, width = logits.x.count, logits.x.table.device, scores.PICKED + reduction.picks + 2 * reduction.top_k
    state = reduction.with_data(torch.empty(count, width, dtype=torch.float64, device=device))
    if state.ids is not None:
        logits = replace(logits, live=(targets := state.ids.select(1, 0)))
        if "rank" in state.outputs:
            state.pivot = state.data.new_empty(count)
            pick(replace(logits, live=None), targets, state.pivot)
    fold(state, logits, empty=True, ignored=state.ignore_index)

    outputs = state.empty_results(logits)
    results = (describe_query(state, state.ids, 0), Outputs(**outputs))
    options = (logits.width, state.ignore_index, exact_sharpness(logits), vector(logits.temperature))
    launch(scores_read, streaming_plan(32, 32), device, count, 1, *results, *options)
    return outputs
