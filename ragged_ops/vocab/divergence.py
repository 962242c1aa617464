"""The state of KL(p || q): each side's maximum and sum, as in `stats`, and

CROSS    sum e_p (d_p - d_q), over the tokens that q allows
ESCAPED  how many tokens p allows and q does not. Any makes the divergence infinite.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from ragged_ops.vocab.entries import Entries
from ragged_ops.vocab.stats import State, recentre, state_dtype

MAX_P, SUM_P, MAX_Q, SUM_Q, CROSS, ESCAPED, COLUMNS = range(7)


def _terms(data: Tensor, p: Entries, q: Entries) -> tuple[Tensor, Tensor, Tensor]:
    """e_p, e_q, and d_p - d_q where it counts."""
    centred_p, centred_q = p.centred(data[:, MAX_P]), q.centred(data[:, MAX_Q])
    gap, exps_p = centred_p - centred_q, centred_p.exp_()
    return exps_p, centred_q.exp_(), gap.masked_fill_((exps_p == 0) | (q.y == -inf), 0)


@dataclass(slots=True)
class Divergence(State):
    @staticmethod
    def empty(rows: int, device: torch.device) -> Tensor:
        data = torch.zeros(rows, COLUMNS, dtype=state_dtype(device), device=device)
        data[:, MAX_P] = data[:, MAX_Q] = -inf
        return data

    def merge(self, other: Tensor, sharpness: Sequence[float | Tensor]) -> None:
        """Take in the `data` of other columns of the same rows."""
        data = self.data
        max_p, max_q = (torch.maximum(data[:, column], other[:, column]) for column in (MAX_P, MAX_Q))
        for part in (data, other):
            shift_p = recentre(part[:, MAX_P], max_p, sharpness[0])
            shift_q = recentre(part[:, MAX_Q], max_q, sharpness[1])
            decay, cross = shift_p.exp(), part[:, CROSS] + (shift_p - shift_q) * part[:, SUM_P]
            part[:, CROSS] = decay * cross.where(decay > 0, 0)  # logits masked with -3e38 may have overflowed it
            part[:, SUM_P] *= decay
            part[:, SUM_Q] *= shift_q.exp()
        data += other
        data[:, MAX_P], data[:, MAX_Q] = max_p, max_q

    def fold(self, sides: Sequence[Entries]) -> None:
        p, q = sides
        part = torch.empty_like(self.data)
        # Centring on the running maxima keeps a tile of very unlikely tokens from adding and then cancelling huge gaps.
        part[:, MAX_P] = torch.maximum(self.data[:, MAX_P], p.max())
        part[:, MAX_Q] = torch.maximum(self.data[:, MAX_Q], q.max())
        exps_p, exps_q, gap = _terms(part, p, q)
        part[:, SUM_P], part[:, SUM_Q], part[:, CROSS] = p.sum(exps_p), q.sum(exps_q), p.sum(gap * exps_p)
        part[:, ESCAPED] = p.sum((q.y == -inf) & (p.y != -inf))
        self.merge(part, [p.row_sharpness, q.row_sharpness])

    def gradient(self, upstream: Tensor, sides: Sequence[Entries]) -> list[Tensor]:
        p, q = sides
        exps_p, exps_q, gap = _terms(self.data, p, q)
        of_cross = p.spread(upstream[:, CROSS])
        grad_p = exps_p * (p.spread(upstream[:, SUM_P] + upstream[:, CROSS]) + of_cross * gap)
        grad_q = exps_q * q.spread(upstream[:, SUM_Q]) - of_cross * exps_p
        return [grad_p.mul_(p.sharpness), grad_q.to(q.y.dtype).mul_(q.sharpness)]


def read_divergence(data: Tensor) -> Tensor:
    """KL(p || q) from a finished state. An infinite divergence has no gradient."""
    _, sum_p, _, sum_q, cross, escaped = data.unbind(1)
    divergence = cross / sum_p + (sum_q / sum_p).log()
    # Rounding can take a divergence near 0 below it. Only the value is lifted: its gradient is still right.
    divergence = divergence - divergence.detach().clamp(max=0)
    return divergence.masked_fill((escaped > 0) & ~divergence.isnan(), inf)
