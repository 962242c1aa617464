"""A whole call of the sampler, with none of the steps that `Sample.run` and `Sample.read` leave to PyTorch."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ragged_ops.backends.triton.kernels import outputs, sample, unembed
from ragged_ops.vocab.logits import Logits, Rows
from ragged_ops.vocab.reductions.sample import COLUMNS, Sample, model_alone
from ragged_ops.vocab.schedules import MIB, even_spans

MEMORY = 60 * MIB
"""For the logits of the rows that are cut together. Each such block reads the whole weight."""


def _held(logits: Logits) -> Logits:
    """The same logits, with their y in memory. Only the mask is left to apply, as the model alone has none."""
    y = logits.x.table.new_empty((logits.x.count, logits.width), dtype=torch.float32)
    unembed.write(replace(model_alone(logits), scale=logits.scale if logits.softcap else 1.0), y)
    return Logits(Rows(y), mask=logits.mask, temperature=logits.temperature, scale=logits.pending_scale)


def _draw(reduction: Sample, logits: Logits) -> dict[str, Tensor]:
    state = reduction.with_data(logits.x.table.new_empty((logits.x.count, COLUMNS), dtype=torch.float64))
    state.finds_floor = True
    result = state.empty_results(logits)
    sample.fold(state, logits, result)
    return state.with_scores(result, logits, outputs.compute)


def compute(reduction: Sample, logits: Logits) -> dict[str, Tensor]:
    """What `Sample.read` would give after `Sample.run` on these logits. It cannot give the support."""
    numbers: dict[str, Any] = {"seed": 0, "stream": 0, "position": 0}
    numbers |= {name: value for name, value in vars(reduction).items() if not isinstance(value, Tensor)}
    Sample(**numbers).live_rows(logits.width, may_wait=False)
    if logits.weight is None or all(cut is None for cut in reduction.cuts()):
        return _draw(reduction, logits)
    blocks = even_spans(logits.x.count, MEMORY // (4 * logits.width))
    if len(blocks) < 2:
        return _draw(reduction, _held(logits))
    results = [_draw(reduction.select(rows), _held(logits.select(rows))) for rows in blocks]
    return {name: torch.cat([result[name] for result in results]) for name in results[0]}
