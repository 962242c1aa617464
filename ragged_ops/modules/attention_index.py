"""Attention over an index of keys in PyTorch, a block of queries at a time, and the autograd around a kernel for it."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ragged_ops.checks import is_transformed
from ragged_ops.key_index import KeyIndex
from ragged_ops.modules.recompute import gradients

QUERY_BLOCK = 256


def in_pytorch(module: Any, index: KeyIndex, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None) -> Tensor:
    """Backward runs each block again, so only one block's scores exist at a time."""
    blocks = list(index.blocks(QUERY_BLOCK)) or [(slice(0, 0), slice(0, 0))]
    recomputes = len(q) > QUERY_BLOCK and torch.is_grad_enabled() and not is_transformed()
    parts = []
    for (queries, keys), own in zip(blocks, q.split([each.stop - each.start for each, _ in blocks]), strict=True):
        run = partial(_block, module, module.dropout, index, queries, keys)
        parts.append(checkpoint(run, own, k, v, sinks, use_reentrant=False) if recomputes else run(own, k, v, sinks))
    return torch.cat(parts)


def _block(module: Any, dropout: float, index: KeyIndex, queries: slice, keys: slice, *inputs: Any) -> Tensor:
    q, k, v, sinks = inputs
    wide, cap = torch.promote_types(q.dtype, torch.float32), module.config.softcap
    k, v = (each[index.rows_at(keys)].to(wide) for each in (k, v))
    scores = torch.einsum("qhgd,khd->hgqk", q.to(wide).unflatten(1, (k.shape[1], -1)), k) * module.scale
    scores = cap * (scores / cap).tanh() if cap else scores
    places = torch.arange(keys.start, keys.stop, device=q.device)
    unseen = (places < index.first[queries, None]) | (places >= index.end[queries, None])
    # A sink is one more key, whose value is 0. The least float stands for none, and takes a query that sees no key.
    sink = scores.new_tensor(torch.finfo(wide).min) if sinks is None else sinks.to(wide).view(*scores.shape[:2], 1, 1)
    scores = torch.cat([scores.masked_fill(unseen, -torch.inf), sink.expand(*scores.shape[:3], 1)], -1)
    weights = torch.nn.functional.dropout(scores.softmax(-1)[..., :-1], dropout)
    return torch.einsum("hgqk,khd->qhgd", weights, v).flatten(1, 2).to(q.dtype)


class WithKernel(torch.autograd.Function):
    """Takes q, k, v and any sinks."""

    @staticmethod
    def forward(ctx: Any, module: Any, index: KeyIndex, *inputs: Tensor) -> Tensor:
        ctx.module, ctx.index = module, index
        out, logsumexp = module.kernel(index, *inputs)
        ctx.save_for_backward(out, logsumexp, *inputs)
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        out, logsumexp, *inputs = ctx.saved_tensors
        if logsumexp is None or torch.is_grad_enabled() or is_transformed():
            return None, None, *gradients(partial(in_pytorch, ctx.module, ctx.index), inputs, upstream)
        grads = ctx.module.kernel_gradients(ctx.index, upstream.resolve_neg(), out, logsumexp, *inputs[:3])
        for sinks in inputs[3:]:
            shares = (sinks.float() - logsumexp).exp().nan_to_num(0)
            grads.append(-(shares * (upstream.float() * out).sum(-1)).sum(0).to(sinks.dtype))
        return None, None, *grads
