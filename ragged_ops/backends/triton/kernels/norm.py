"""Gather and norm. A row of any width is walked in blocks; after the first walk it is in cache."""

import triton.language as tl
from torch import Tensor

from ragged_ops.backends.triton.kernels.launch import kernel, launch, streaming_plan
from ragged_ops.backends.triton.kernels.logits import block_rows, dense, matrix, read_rows, store
from ragged_ops.backends.triton.kernels.numerics import ordered_sum
from ragged_ops.vocab.logits import Rows


@kernel
def normalize(block, count, hidden, gamma, beta, out, dim, eps, centre: tl.constexpr):
    rows, real = block_rows(block, count, tl.program_id(0))
    lanes = tl.arange(0, block.columns)
    sums = tl.zeros((block.rows, block.columns), tl.float32)
    squares, mean = sums, 0.0
    if centre:
        for start in range(0, dim, block.columns):
            sums += read_rows(hidden, rows, start + lanes, dim)
        mean = ordered_sum(sums)[:, None] / dim
    for start in range(0, dim, block.columns):
        x = tl.where((start + lanes < dim)[None, :], read_rows(hidden, rows, start + lanes, dim) - mean, 0.0)
        squares += x * x
    scale = tl.rsqrt(ordered_sum(squares)[:, None] / dim + eps)
    for start in range(0, dim, block.columns):
        columns = start + lanes
        x = (read_rows(hidden, rows, columns, dim) - mean) * scale
        if gamma is not None:
            x *= tl.load(gamma + columns, columns < dim).to(tl.float32)[None, :]
        if beta is not None:
            x += tl.load(beta + columns, columns < dim).to(tl.float32)[None, :]
        store(out, rows, real, columns, dim, x)


def gather_norm(hidden: Rows, gamma: Tensor | None, beta: Tensor | None, out: Tensor, centre: bool, eps: float) -> None:
    count, dim = out.shape
    arguments = (matrix(hidden), dense(gamma), dense(beta), matrix(Rows(out)), dim, float(eps), centre)
    launch(normalize, streaming_plan(dim, 2048), out.device, count, 1, *arguments)
