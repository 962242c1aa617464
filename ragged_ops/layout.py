"""Reads and checks what describes a ragged batch, on the host or, in a traced graph, each time the graph runs."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from ragged_ops.checks import as_integers
from ragged_ops.tracing import is_symbolic, is_traced, untraced

Integers = Tensor | Sequence[int]
FIELDS = 4
"""A layout is `[FIELDS, sequences]`: lengths, prompt lengths, offsets, and first columns in a padded tensor."""


def is_in_graph(*arguments: object) -> bool:
    return torch.compiler.is_dynamo_compiling() or any(is_symbolic(each) for each in arguments)


def reading(*arguments: object) -> AbstractContextManager[None]:
    """Values that are known are read with no tracer listening."""
    return untraced() if is_traced() and not is_in_graph(*arguments) else nullcontext()


def _host_list(name: str, values: Integers) -> list[int]:
    tensor = as_integers(name, values)
    if tensor.ndim != 1:
        raise ValueError(f"{name} must have one dimension, not shape {list(tensor.shape)}")
    return tensor.tolist()


def _counts(name: str, values: Integers | None, sequences: int) -> list[int]:
    counts = [0] * sequences if values is None else _host_list(name, values)
    if len(counts) != sequences:
        raise ValueError(f"{name} has {len(counts)} values for {sequences} sequences")
    if min(counts, default=0) < 0:
        raise ValueError(f"{name} must not be negative; got {min(counts)}")
    return counts


def read_layout(
    sizes: Integers, prompt_lens: Integers | None, offsets: Integers | None, columns: Integers | None, cumulative: bool
) -> list[list[int]]:
    """The layout of sequences whose `sizes` are their lengths or, if `cumulative`, their `cu_seqlens`."""
    bounds = _host_list("cu_seqlens" if cumulative else "lengths", sizes)
    bounds = bounds if cumulative else [0, *accumulate(_counts("lengths", bounds, len(bounds)))]
    if not bounds or bounds[0] != 0:
        raise ValueError(f"cu_seqlens must start at 0; got {bounds[0] if bounds else 'no values'}")
    lengths = [end - start for start, end in pairwise(bounds)]
    prompts, firsts = _counts("prompt_lens", prompt_lens, len(lengths)), _counts("offsets", offsets, len(lengths))
    for index, (length, prompt) in enumerate(zip(lengths, prompts, strict=True)):
        if length < 0:
            raise ValueError(f"cu_seqlens must not decrease; got {bounds[index]}, then {bounds[index + 1]}")
        if prompt > length:
            raise ValueError(f"prompt_lens[{index}] is {prompt}, but that sequence has {length} tokens")
    if bounds[-1] + max(firsts, default=0) >= 2**63:
        raise ValueError("the batch's rows and positions must fit in int64")
    return [lengths, prompts, firsts, _counts("columns", columns, len(lengths))]


def trace_layout(
    sizes: Integers, prompt_lens: Integers | None, offsets: Integers | None, columns: Integers | None, cumulative: bool
) -> Tensor:
    """`read_layout` as one step of a graph, with the same errors."""
    tensors = [None if each is None else torch.as_tensor(each) for each in (sizes, prompt_lens, offsets, columns)]
    layout: Tensor = torch.ops.ragged_ops.read_layout(*tensors, cumulative)
    return layout


_NAME = "ragged_ops::read_layout"
torch.library.define(
    _NAME,
    "(Tensor sizes, Tensor? prompt_lens, Tensor? offsets, Tensor? columns, bool cumulative) -> Tensor",
    tags=(torch.Tag.cudagraph_unsafe,),
)
torch.library.impl(_NAME, "default", lambda *call: torch.tensor(read_layout(*call), dtype=torch.int64, device="cpu"))


@torch.library.register_fake(_NAME)  # type: ignore[untyped-decorator]
def _traced(*call: object) -> Tensor:
    # An unknown size, on which nothing can specialise: an exported program then also takes a single sequence.
    return torch.empty(FIELDS, torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64, device="cpu")
