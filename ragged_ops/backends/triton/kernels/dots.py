"""Single logits, for a support: the dot products of pairs of rows."""

import triton.language as tl
from torch import Tensor

from ragged_ops.backends.triton.kernels.launch import kernel, launch, streaming_plan
from ragged_ops.backends.triton.kernels.logits import block_rows, matrix, read_rows
from ragged_ops.backends.triton.kernels.numerics import ordered_sum
from ragged_ops.vocab.logits import Rows


@kernel
def paired_dots(block, count, hidden, weight, out, dim):
    rows, real = block_rows(block, count, tl.program_id(0))
    products = tl.zeros((block.rows, block.columns), tl.float32)
    for start in range(0, dim, block.columns):
        columns = start + tl.arange(0, block.columns)
        products += read_rows(hidden, rows, columns, dim) * read_rows(weight, rows, columns, dim)
    tl.store(out + rows, ordered_sum(products), real)


def dots(hidden: Rows, weight: Rows, out: Tensor) -> None:
    dim = hidden.table.shape[1]
    launch(paired_dots, streaming_plan(dim, 2048), out.device, len(out), 1, matrix(hidden), matrix(weight), out, dim)
