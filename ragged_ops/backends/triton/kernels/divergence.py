"""The state of KL, and its gradient. The formulas are those of `vocab/divergence.py`."""

import triton
import triton.language as tl
from torch import Tensor

from ragged_ops.backends.triton.kernels.launch import kernel, launch, plan_for
from ragged_ops.backends.triton.kernels.logits import (
    block_rows,
    describe,
    locate,
    matrix,
    read,
    sharpness_of,
    store_gradient,
)
from ragged_ops.backends.triton.kernels.numerics import IMPOSSIBLE, centre, exp, row_sum
from ragged_ops.backends.triton.kernels.splits import merge, put, recentre, rounds, take
from ragged_ops.vocab.divergence import Divergence
from ragged_ops.vocab.logits import Logits, Rows

MAX_P, SUM_P, MAX_Q, SUM_Q, CROSS, ESCAPED, COLUMNS = map(tl.constexpr, range(7))


@triton.jit
def _terms(p, q, rows, y_p, y_q, max_p, max_q):
    """e_p, e_q, and d_p - d_q where it counts."""
    centred_p, centred_q = centre(y_p, max_p, sharpness_of(p, rows)), centre(y_q, max_q, sharpness_of(q, rows))
    exps_p = exp(centred_p)
    return exps_p, exp(centred_q), tl.where((exps_p == 0) | (y_q == IMPOSSIBLE), 0.0, centred_p - centred_q)


@kernel
def divergence_fold(block, count, p, q, parts, splits):
    rows, real, split, columns = locate(block, count, p.width)
    y_p, y_q = read(block, p, rows, columns), read(block, q, rows, columns)
    escaped = (y_q == IMPOSSIBLE) & (y_p != IMPOSSIBLE)
    put(parts, splits, rows, real, split, ESCAPED, tl.sum(escaped.to(tl.int32), 1))
    max_p, max_q = tl.max(y_p, 1), tl.max(y_q, 1)
    put(parts, splits, rows, real, split, MAX_P, max_p)
    put(parts, splits, rows, real, split, MAX_Q, max_q)
    exps_p, exps_q, gap = _terms(p, q, rows, y_p, y_q, max_p, max_q)
    one_layout: tl.constexpr = p.one_layout and q.one_layout
    put(parts, splits, rows, real, split, SUM_P, row_sum(exps_p, one_layout))
    put(parts, splits, rows, real, split, SUM_Q, row_sum(exps_q, one_layout))
    put(parts, splits, rows, real, split, CROSS, row_sum(exps_p * gap, one_layout))


@triton.jit
def _recentre(block, side, state, parts, splits, rows, slot):
    maxima = take(block, parts, splits, rows, slot, IMPOSSIBLE)
    return recentre(maxima, tl.load(state + slot).to(tl.float32), sharpness_of(side, rows))


@triton.jit
def _moved_cross(cross, sum_p, shift_p, shift_q):
    decay = exp(shift_p)
    return tl.where(decay == 0, 0.0, decay * (cross + (shift_p - shift_q) * sum_p))  # what vanishes may have overflowed


@kernel
def divergence_merge(block, count, p, q, parts, splits, data):
    rows, real = block_rows(block, count, tl.program_id(0))
    state = data + rows * COLUMNS
    max_p, shifts_p, shift_p = _recentre(block, p, state, parts, splits, rows, MAX_P)
    max_q, shifts_q, shift_q = _recentre(block, q, state, parts, splits, rows, MAX_Q)
    sums_p = take(block, parts, splits, rows, SUM_P)
    moved = _moved_cross(tl.load(state + CROSS), tl.load(state + SUM_P), shift_p, shift_q)
    crosses = _moved_cross(take(block, parts, splits, rows, CROSS), sums_p, shifts_p, shifts_q)
    tl.store(state + CROSS, moved + tl.sum(crosses.to(tl.float64), 1), real)
    merge(state + SUM_P, real, exp(shift_p), exp(shifts_p) * sums_p)
    merge(state + SUM_Q, real, exp(shift_q), exp(shifts_q) * take(block, parts, splits, rows, SUM_Q))
    merge(state + ESCAPED, real, 1.0, take(block, parts, splits, rows, ESCAPED))
    tl.store(state + MAX_P, max_p, real)
    tl.store(state + MAX_Q, max_q, real)


def fold(state: Divergence, *logits: Logits) -> None:
    plan = plan_for(logits)
    for part, _, (p, q), parts, merging in rounds(state, logits, plan):
        count, _, splits = parts.shape
        launch(divergence_fold, plan, parts.device, count, p.width, p, q, parts, splits)
        launch(divergence_merge, merging, parts.device, count, splits, p, q, parts, splits, part.data)


@kernel
def divergence_gradient(block, count, p, q, data, upstream, out_p, out_q):
    rows, real, _, columns = locate(block, count, p.width)
    y_p, y_q = read(block, p, rows, columns), read(block, q, rows, columns)
    data += rows * COLUMNS
    upstream += rows * COLUMNS
    max_p, max_q = tl.load(data + MAX_P).to(tl.float32), tl.load(data + MAX_Q).to(tl.float32)
    exps_p, exps_q, gap = _terms(p, q, rows, y_p, y_q, max_p, max_q)
    of_cross = tl.load(upstream + CROSS).to(tl.float32)[:, None]
    if out_p.table is not None:
        constant = (tl.load(upstream + SUM_P) + tl.load(upstream + CROSS)).to(tl.float32)[:, None]
        grad = exps_p * (constant + of_cross * gap)
        store_gradient(p, out_p, rows, real, columns, y_p, grad * sharpness_of(p, rows))
    if out_q.table is not None:
        grad = exps_q * tl.load(upstream + SUM_Q).to(tl.float32)[:, None] - of_cross * exps_p
        store_gradient(q, out_q, rows, real, columns, y_q, grad * sharpness_of(q, rows))


def gradient(state: Divergence, upstream: Tensor, p: Logits, q: Logits, *outs: Rows | None) -> None:
    arguments = (describe(p), describe(q), state.data, upstream.contiguous(), *map(matrix, outs))
    launch(divergence_gradient, plan_for([p, q]), upstream.device, len(upstream), p.width, *arguments)
