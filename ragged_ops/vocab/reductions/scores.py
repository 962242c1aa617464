"""Log-prob, entropy and all that shares their pass.

With d = z - max z and e = exp(d), over the tokens seen so far:

    MAX       max y            SUM    s = sum e         CENTRED  u = sum e d      SQUARES  sum e^2
    TOTAL     sum of finite y  COUNT  how many finite   GREATER  how many y exceed the pivot

then the y of the ids asked for, the k best y, and their ids. Every output is a formula of these and is unchanged by the
choice of MAX, so autograd differentiates the read-out, and a kernel sees only the gradient g of each column:

    dy = sharpness e (g_SUM + g_CENTRED (1 + d) + 2 g_SQUARES e) + g_TOTAL + the g of each column that holds this y
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from math import inf, nan

import torch
from torch import Tensor

from ragged_ops.checks import require
from ragged_ops.vocab.logits import Logits, state_dtype
from ragged_ops.vocab.reduction import UNDERFLOW, Job, Reduction, recentre
from ragged_ops.vocab.schedules import Driver
from ragged_ops.vocab.tiles import Entries

MAX, SUM, CENTRED, SQUARES, TOTAL, COUNT, GREATER, PICKED = range(8)

REAL_OUTPUTS = ("logprobs", "entropy", "logsumexp", "mean_logit", "log_sum_sq_probs", "score_logprobs", "top_logprobs")
OUTPUTS = (*REAL_OUTPUTS, "argmax", "rank", "top_ids")


@dataclass
class Scores(Reduction):
    """Gives the fields of `TokenScores` that `outputs` names. A column that none of them needs may hold anything."""

    outputs: tuple[str, ...]
    ids: Tensor | None = None
    """`[rows, picks]` tokens whose y is wanted: the target, then any `score_ids`. A negative id is no token."""
    ignore_index: int = -100
    top_k: int = 0
    """How many of the likeliest tokens a row are tracked."""
    pivot: Tensor | None = None
    """`[rows]` values of y, if GREATER is wanted."""
    ties: bool = False
    """Whether GREATER also counts the other tokens that equal the pivot."""

    @property
    def picks(self) -> int:
        return 0 if self.ids is None else self.ids.shape[1]

    @property
    def centred(self) -> bool:
        """Whether CENTRED is wanted."""
        return "entropy" in self.outputs

    @property
    def moments(self) -> bool:
        """Whether SQUARES, TOTAL and COUNT are wanted."""
        return "mean_logit" in self.outputs or "log_sum_sq_probs" in self.outputs

    def definition(self, *logits: Tensor) -> dict[str, Tensor]:
        (z,) = logits
        logprobs = z.log_softmax(-1)
        entropy = -(logprobs.exp() * logprobs.masked_fill(logprobs == -inf, 0)).sum(-1)
        if self.ids is None:
            return {"entropy": entropy}
        live = self.ids[:, :1] != self.ignore_index
        targets, others = self.ids[:, :1].where(live, 0), self.ids[:, 1:].where(live, -1)
        undefined = logprobs.isnan().any(-1)
        order = z.argsort(dim=-1, descending=True, stable=True)[:, : self.top_k or 1]
        best = logprobs.gather(1, order)

        def outranking() -> Tensor:
            return self._outranks(z, z.gather(1, targets)).scatter(1, targets, False)

        formulas = {
            "logprobs": lambda: logprobs.gather(1, targets)[:, 0],
            "entropy": lambda: entropy,
            "logsumexp": lambda: z.logsumexp(-1).masked_fill(undefined, nan),
            "argmax": lambda: order.where(best > -inf, -1)[:, 0],
            "rank": lambda: (1 + outranking().sum(-1)).masked_fill(undefined, 0),
            "mean_logit": lambda: (z.where(z != -inf, 0).sum(-1) / (z != -inf).sum(-1)).masked_fill(undefined, nan),
            "log_sum_sq_probs": lambda: (2 * logprobs).logsumexp(-1),
            "top_ids": lambda: order.where(best > -inf, -1),
            "top_logprobs": lambda: best.masked_fill(best == -inf, -inf),
            "score_logprobs": lambda: logprobs.gather(1, others.clamp(min=0)).masked_fill(others == -1, 0),
        }
        scores = {name: formulas[name]() for name in self.outputs}
        return {
            name: values.where(live if values.ndim == 2 else live[:, 0], -1 if name in ("argmax", "top_ids") else 0)
            for name, values in scores.items()
        }

    def _outranks(self, y: Tensor, pivot: Tensor) -> Tensor:
        return (y >= pivot) & (y > -inf) if self.ties else y > pivot

    def live_rows(self, vocab_size: int, may_wait: bool) -> Tensor | None:
        if self.ids is None:
            return None
        targets, live = self.ids.select(1, 0), None
        if not (may_wait and self._all_tokens(targets, vocab_size)):
            live = targets != self.ignore_index
            valid = ~live | ((targets >= 0) & (targets < vocab_size))
            require(
                valid, f"targets must lie in [0, {vocab_size}) or equal ignore_index ({self.ignore_index})", targets
            )
        if self.picks > 1:
            others = self.ids[:, 1:]
            valid = (others >= -1) & (others < vocab_size)
            valid = valid if live is None else valid | ~live[:, None]
            require(valid, f"score_ids must lie in [0, {vocab_size}) or be -1", others)
        return live

    def _all_tokens(self, targets: Tensor, vocab_size: int) -> bool:
        low, high = map(int, targets.aminmax()) if len(targets) else (0, 0)
        return bool(low >= 0 and high < vocab_size and not low <= self.ignore_index <= high)

    def layout(self, job: Job) -> tuple[int, torch.dtype]:
        return PICKED + self.picks + 2 * self.top_k, state_dtype(job.device)

    def empty_results(self, logits: Logits) -> dict[str, Tensor]:
        """For a kernel that writes them itself."""
        lists = {"top_ids": [self.top_k], "top_logprobs": [self.top_k], "score_logprobs": [self.picks - 1]}
        empty = partial(torch.empty, logits.x.count, device=logits.x.table.device)
        return {
            name: empty(*lists.get(name, ()), dtype=logits.dtype if name in REAL_OUTPUTS else torch.int64)
            for name in self.outputs
        }

    def clear(self) -> None:
        self.data.select(1, MAX).fill_(-inf)
        if self.top_k:
            _, best, ids = self.lists(self.data)
            best.fill_(-inf)
            ids.fill_(-1)

    def run(self, driver: Driver) -> Tensor:
        state = driver.start(self)
        if "rank" in self.outputs:
            state.pivot = state._target_logits(driver)
        driver.reduce(state)
        if driver.live is not None:
            state._ignore(~driver.live)
        return state.data

    def _target_logits(self, driver: Driver) -> Tensor:
        """Each target's y, with the very bits that the pass will compare it with."""
        assert self.ids is not None
        # It asks all that the pass will, so that a backend answers both with the same kernel.
        probe = self.with_data(self.data.clone())
        probe.pivot = self.data.new_zeros(len(self.data))
        if found := driver.single_column(self.ids[:, 0]):
            column, column_ids = found
            probe.ids = self.ids - column_ids[:, None]
            driver.kernels.reduce(probe, [column])
            driver.exchange(probe)
        else:
            driver.reduce(probe)
        return probe.data[:, PICKED].clone()

    def lists(self, data: Tensor) -> tuple[Tensor, ...]:
        """Views of the picked values, the best values and the best ids, in `data` or in its gradient."""
        best, ids = data.shape[1] - 2 * self.top_k, data.shape[1] - self.top_k
        return data[:, PICKED:best], data[:, best:ids], data[:, ids:]

    def _ignore(self, rows: Tensor) -> None:
        """Give these rows the state from which every output reads as 0, and every id as -1."""
        neutral = self.data.new_zeros(self.data.shape[1])
        for column, value in ((SUM, 1), (SQUARES, 1), (COUNT, 1), (GREATER, -1)):
            neutral[column].fill_(value)
        neutral[len(neutral) - self.top_k :].fill_(-1)
        self.data = torch.where(rows[:, None], neutral, self.data)

    def merge(self, other: Tensor, sharpness: Sequence[float | Tensor]) -> None:
        data = self.data
        maximum = torch.maximum(data[:, MAX], other[:, MAX])
        for part in (data, other):
            shift = recentre(part[:, MAX], maximum, sharpness[0])
            part[:, CENTRED] += shift * part[:, SUM]
            part[:, SUM : CENTRED + 1] *= shift.exp()[:, None]
            part[:, SQUARES] *= (2 * shift).exp()
        summed = slice(SUM, data.shape[1] - 2 * self.top_k)
        data[:, MAX] = maximum
        data[:, summed] += other[:, summed]
        if self.top_k:
            self.keep_best(*self.lists(other)[1:])

    def keep_best(self, values: Tensor, ids: Tensor) -> None:
        _, best, best_ids = self.lists(self.data)
        ids, by_id = torch.cat([best_ids, ids.to(best.dtype)], 1).sort()
        values, order = torch.cat([best, values.to(best.dtype)], 1).gather(1, by_id).sort(descending=True, stable=True)
        best.copy_(values[:, : self.top_k])
        best_ids.copy_(ids.gather(1, order[:, : self.top_k]).masked_fill(best == -inf, -1))

    def fold(self, sides: Sequence[Entries]) -> None:
        (entries,) = sides
        new = self.with_data(part := torch.zeros_like(self.data))
        new.clear()
        part[:, MAX] = maximum = entries.max()
        centred = entries.centred(maximum).clamp_(min=UNDERFLOW)
        exps = centred.exp()
        part[:, SUM] = entries.sum(exps)
        if self.centred:
            part[:, CENTRED] = entries.sum(centred.mul_(exps))
        if self.moments:
            allowed = entries.y != -inf
            part[:, SQUARES] = entries.sum(exps.square_())
            part[:, TOTAL] = entries.sum(entries.y.where(allowed, 0))
            part[:, COUNT] = entries.sum(allowed)
        if self.pivot is not None:
            part[:, GREATER] = entries.sum(self._outranks(entries.y, entries.spread(self.pivot)))
            if self.ties and self.ids is not None:  # the target has counted itself
                part[:, GREATER] -= (entries.find(self.ids[:, :1])[1][:, 0] & (self.pivot > -inf)).to(part.dtype)
        if self.ids is not None:
            self.lists(part)[0].copy_(entries.pick(self.ids))
        if self.top_k:
            new.keep_best(*entries.top(self.top_k))
        self.merge(part, [entries.row_sharpness])

    def gradient(self, upstream: Tensor, sides: Sequence[Entries]) -> list[Tensor]:
        (entries,) = sides
        of_sum, of_centred, of_squares = (upstream[:, c] * entries.row_sharpness for c in (SUM, CENTRED, SQUARES))
        centred = entries.centred(self.data[:, MAX]).clamp_(min=UNDERFLOW)
        exps = centred.exp()
        factor = entries.spread(of_sum + of_centred)
        if self.centred:
            factor = centred.mul_(entries.spread(of_centred)).add_(factor)
        if self.moments:
            factor = factor + exps * entries.spread(2 * of_squares)
        grad = exps.mul_(factor)
        if self.moments:
            grad += entries.spread(upstream[:, TOTAL])
        of_picked, of_best, _ = self.lists(upstream)
        for ids, weights in ((self.ids, of_picked), (self.lists(self.data)[2].long(), of_best)):
            if ids is not None and ids.numel():
                places, found = entries.find(ids)
                grad.view(-1).index_add_(0, places.flatten(), weights.where(found, 0).to(grad.dtype).flatten())
        return [grad]

    def read(self, data: Tensor, sides: Sequence[Logits]) -> dict[str, Tensor]:
        outputs, sharpness, dtype = self.outputs, sides[0].sharpness, sides[0].dtype
        maximum, total = data.select(1, MAX), data.select(1, SUM)
        log_total = total.log()

        def logprobs_of(y: Tensor) -> Tensor:  # y is [rows] or [k, rows]
            centred = y - maximum
            return (centred if isinstance(sharpness, float) and sharpness == 1 else centred * sharpness) - log_total

        scores = {}
        if "logprobs" in outputs:
            scores["logprobs"] = logprobs_of(data.select(1, PICKED)).to(dtype)
        if "entropy" in outputs:
            scores["entropy"] = (log_total - data.select(1, CENTRED) / total).to(dtype)
        if len(scores) == len(outputs):
            return scores

        undefined = ~log_total.isfinite()
        picked, best, best_ids = self.lists(data)
        best_ids = best_ids.masked_fill(undefined[:, None], -1).long()
        if "logsumexp" in outputs:
            scores["logsumexp"] = (maximum * sharpness + log_total).masked_fill(undefined, nan).to(dtype)
        if "mean_logit" in outputs:
            scores["mean_logit"] = (data[:, TOTAL] / data[:, COUNT] * sharpness).masked_fill(undefined, nan).to(dtype)
        if "log_sum_sq_probs" in outputs:
            scores["log_sum_sq_probs"] = (data[:, SQUARES].log() - 2 * log_total).to(dtype)
        if "rank" in outputs:
            scores["rank"] = (data[:, GREATER] + 1).masked_fill(undefined, 0).long()
        if "score_logprobs" in outputs and self.ids is not None:
            values = logprobs_of(picked[:, 1:].T).T
            scores["score_logprobs"] = values.masked_fill(self.ids[:, 1:] == -1, 0).to(dtype).contiguous()
        if "argmax" in outputs:
            scores["argmax"] = best_ids[:, 0]
        if "top_ids" in outputs:
            values = logprobs_of(best.T).T
            scores["top_ids"] = best_ids
            scores["top_logprobs"] = values.masked_fill(values == -inf, -inf).to(dtype).contiguous()  # no gradient
        return scores
