"""Rotary. A program reads its token's angles once, and turns every head of q and of k by them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ragged_ops.backends.triton.kernels.launch import kernel, launch, streaming_plan
from ragged_ops.backends.triton.kernels.logits import block_rows
from ragged_ops.backends.triton.kernels.numerics import narrow

PAIRS_AT_ONCE = 2048


class Heads(NamedTuple):
    """One tensor and its result."""

    source: Any
    source_strides: Any
    out: Any
    out_strides: Any
    number: Any
    together: Any


class Head(NamedTuple):
    pairs: Any
    interleaved: Any
    end: Any
    """The values from `2 * pairs` up to here are copied."""


@triton.jit
def _turn(block, head, x, tokens, real, first, cos, sin):
    """`[tokens, heads, pairs]` at a time: the pairs from `first` on, which `cos` and `sin` are for."""
    dtype: tl.constexpr = x.out.dtype.element_ty
    lanes = tl.arange(0, block.columns)[None, None, :]
    for start in range(0, x.number, x.together):
        heads = start + tl.arange(0, x.together).to(tl.int64)[None, :, None]
        present = real & (heads < x.number)
        source = x.source + tokens * x.source_strides[0] + heads * x.source_strides[1]
        out = x.out + tokens * x.out_strides[0] + heads * x.out_strides[1]
        if head.interleaved:  # whole runs are moved, and the pairs parted in registers
            places = 2 * first + tl.arange(0, 2 * block.columns)[None, None, :]
            inside = present & (places < 2 * head.pairs)
            run = tl.load(source + places, inside).to(tl.float32)
            a, b = tl.split(tl.reshape(run, (block.rows, x.together, block.columns, 2)))
            run = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), run.shape)
            tl.store(out + places, narrow(run, dtype), inside)
        else:
            places = first + lanes
            inside = present & (places < head.pairs)
            a = tl.load(source + places, inside).to(tl.float32)
            b = tl.load(source + head.pairs + places, inside).to(tl.float32)
            tl.store(out + places, narrow(a * cos - b * sin, dtype), inside)
            tl.store(out + head.pairs + places, narrow(b * cos + a * sin, dtype), inside)
        if head.end > 2 * head.pairs and first == 0:
            for rest in range(2 * head.pairs, head.end, block.columns):
                kept = present & (rest + lanes < head.end)
                tl.store(out + rest + lanes, tl.load(source + rest + lanes, kept), kept)


@kernel
def rotary(block, count, head, q, k, cos_table, sin_table, sign):
    tokens, real = block_rows(block, count, tl.program_id(0))
    tokens, real = tokens[:, None, None], real[:, None, None]
    for first in range(0, head.pairs, block.columns):
        pairs = first + tl.arange(0, block.columns)[None, None, :]
        cos = tl.load(cos_table + tokens * head.pairs + pairs, pairs < head.pairs)
        sin = tl.load(sin_table + tokens * head.pairs + pairs, pairs < head.pairs) * sign
        _turn(block, head, q, tokens, real, first, cos, sin)
        if k is not None:
            _turn(block, head, k, tokens, real, first, cos, sin)


def rotate(
    tensors: list[Tensor], outs: list[Tensor], cos: Tensor, sin: Tensor, interleaved: bool, inverse: bool
) -> None:
    """`outs` may be `tensors` itself."""
    tokens, pairs = cos.shape
    plan = streaming_plan(pairs, 256)._replace(warps=4)
    head = Head(*map(tl.constexpr, (pairs, interleaved, 0 if outs is tensors else tensors[0].shape[2])))
    operands: list[Heads | None] = [None, None]
    for place, (x, out) in enumerate(zip(tensors, outs, strict=True)):
        together = min(triton.next_power_of_2(max(x.shape[1], 1)), PAIRS_AT_ONCE // plan.columns)
        operands[place] = Heads(x, x.stride()[:2], out, out.stride()[:2], *map(tl.constexpr, (x.shape[1], together)))
    launch(rotary, plan, cos.device, tokens, 1, head, *operands, cos, sin, -1.0 if inverse else 1.0)
