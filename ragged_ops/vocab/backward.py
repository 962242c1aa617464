"""A job's backward: room for the gradients, the pass that fills them, and their sum over the ranks."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ragged_ops.vocab.kernels import differentiate_by_tiles, kernels_for
from ragged_ops.vocab.logits import ALL, Gradients, Logits, Rows, count_rows
from ragged_ops.vocab.projection import add_gradients_at
from ragged_ops.vocab.schedules import Driver
from ragged_ops.vocab.shard import all_reduce


def backward(driver: Driver, data: Tensor, upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor]:
    """The gradients of those of the job's `inputs` that are `wanted`, given the finished state and its gradient."""
    job, kernels = driver.job, driver.kernels
    crowded = job.support is not None and job.support.is_crowded(driver.backend, job.sides[0], job.vocab_size)
    driver.check(with_support=not crowded)
    state, rows = job.reduction.with_data(data), None
    sides: Sequence[Logits] = driver.sides
    if driver.keys is None:
        state, sides, rows = driver.without_ignored(state, sides)
        upstream = upstream if rows is None else upstream[rows]
    if crowded:
        sides = driver.masked(torch.arange(job.rows, device=job.device) if rows is None else rows, sides)
        kernels = kernels_for(driver.backend, state, sides)

    buffers = GradientBuffers(driver, wanted, rows)
    if driver.keys is None and all(side.adapter is None for side in sides):
        kernels.differentiate(state, upstream, sides, buffers.grads)
    elif driver.keys is None:
        differentiate_by_tiles(kernels, state, upstream, sides, buffers.grads)
    elif kept := driver.kept():
        for each, grad, out in zip(kept, state.gradient(upstream, kept), buffers.grads, strict=True):
            add_gradients_at(kernels.matmuls, each.logits, each.rows, each.columns, each.ours, each.chain(grad), out)
    return buffers.finish()


class GradientBuffers:
    """The gradients of a job's `wanted` inputs, if the kernels work on these `rows`. `dtype` replaces their own."""

    def __init__(
        self, driver: Driver, wanted: Sequence[bool], rows: Tensor | None, dtype: torch.dtype | None = None
    ) -> None:
        self._job, self._rows = driver.job, rows
        self._results = [
            driver.backend.empty(each.shape, dtype or each.dtype, each.device) if needed and each is not None else None
            for each, needed in zip(driver.job.inputs, wanted, strict=True)
        ]
        self._terms = [term for side in driver.job.sides for term in side.terms]
        self._views = [
            _views(driver, term, self._results[3 * i : 3 * i + 3], rows) for i, term in enumerate(self._terms)
        ]
        views = iter(self._views)
        self.grads = [replace(next(views), adapter=next(views) if side.adapter else None) for side in driver.job.sides]
        """For each side, where the kernels write."""

    def finish(self) -> list[Tensor]:
        """The wanted gradients, once the kernels are done."""
        hidden = [
            (Rows(x.view(-1, x.shape[-1]), term.x.index), view.x.table)
            for term, x, view in zip(self._terms, self._results[::3], self._views, strict=True)
            if term.weight is not None and x is not None and view.x is not None
        ]
        if self._job.shard and self._job.shard.reduce_hidden_grad and hidden:
            all_reduce(self._job.shard, [total for _, total in hidden])
        for destination, total in hidden:
            (destination if self._rows is None else destination.select(self._rows)).write(total)
        return [grad for grad in self._results if grad is not None]


def _views(driver: Driver, term: Logits, results: Sequence[Tensor | None], rows: Tensor | None) -> Gradients:
    """The parts of a term's three gradients that the kernels write. The rest of them is zeroed."""
    tokens, sparse = driver.sides[0].width, driver.keys is not None
    x, weight, bias = results
    for grad in (weight, bias):
        if grad is not None:
            grad[0 if sparse else tokens :].zero_()
    views = Gradients(None, None if weight is None else weight[:tokens], None if bias is None else bias[:tokens])
    if x is not None and term.weight is not None:
        x.zero_()
        views.x = Rows(x.new_zeros(term.x.count if rows is None else len(rows), x.shape[-1], dtype=term.dtype))
    elif x is not None:
        table = x.view(count_rows(x.shape[:-1]), x.shape[-1])
        views.x = Rows(table, term.x.index).select(ALL if rows is None else rows, slice(tokens))
        table[:, 0 if sparse or views.x.index is not None else tokens :].zero_()
    return views
