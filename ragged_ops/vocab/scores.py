"""What log-prob returns, and how it is read from a finished state."""

from dataclasses import dataclass
from math import inf, nan

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.stats import CENTRED, COUNT, GREATER, MAX, PICKED, SQUARES, SUM, TOTAL

__all__ = ["TokenScores"]


@dataclass
class TokenScores:
    """One value for each scored token. What was not asked for is None. An ignored token has 0, and -1 for ids."""

    logprobs: Tensor
    entropy: Tensor | None = None
    logsumexp: Tensor | None = None
    argmax: Tensor | None = None
    rank: Tensor | None = None
    """1 + the number of strictly likelier tokens."""
    mean_logit: Tensor | None = None
    """Over the tokens that are not banned."""
    log_sum_sq_probs: Tensor | None = None
    top_ids: Tensor | None = None
    """`[..., top_k]`, likeliest first, and -1 where fewer tokens are possible."""
    top_logprobs: Tensor | None = None
    score_logprobs: Tensor | None = None
    """`[..., k]` log-probs of `score_ids`, and 0 at their padding."""
    targets: Tensor | None = None
    """The tokens that were scored."""
    ignore_index: int = -100
    batch: RaggedBatch | None = None
    """The scored tokens as a ragged batch, if they came from one."""

    def sum(self) -> Tensor:
        """The log-prob of each sequence: of the batch, or else along the last dimension."""
        return self._sum(self.logprobs)

    def mean(self) -> Tensor:
        """Each sequence's mean log-prob over the tokens that are not ignored, and 0 if there are none."""
        counted = torch.ones_like(self.logprobs) if self.targets is None else self.targets != self.ignore_index
        return self.sum() / self._sum(counted).clamp(min=1)

    def _sum(self, values: Tensor) -> Tensor:
        return values.sum(-1) if self.batch is None else self.batch.sum(values)


def read_scores(data: Tensor, job: Job) -> dict[str, Tensor]:
    """The fields of `TokenScores` that the job asks for."""
    side, outputs = job.sides[0], job.outputs
    sharpness, dtype = side.sharpness, side.dtype
    maximum, total = data.select(1, MAX), data.select(1, SUM)
    log_total = total.log()

    def logprobs_of(y: Tensor) -> Tensor:  # y is [rows] or [k, rows]
        centred = y - maximum
        return (centred if isinstance(sharpness, float) and sharpness == 1 else centred * sharpness) - log_total

    scores = {}
    if job.targets is not None:
        scores["logprobs"] = logprobs_of(data.select(1, PICKED)).to(dtype)
    if "entropy" in outputs:
        scores["entropy"] = (log_total - data.select(1, CENTRED) / total).to(dtype)
    if len(outputs) == ("entropy" in outputs) and not job.top_k and job.score_ids is None:
        return scores

    undefined = ~log_total.isfinite()
    if "logsumexp" in outputs:
        scores["logsumexp"] = (maximum * sharpness + log_total).masked_fill(undefined, nan).to(dtype)
    if "mean_logit" in outputs:
        scores["mean_logit"] = (data[:, TOTAL] / data[:, COUNT] * sharpness).masked_fill(undefined, nan).to(dtype)
    if "log_sum_sq_probs" in outputs:
        scores["log_sum_sq_probs"] = (data[:, SQUARES].log() - 2 * log_total).to(dtype)
    if "rank" in outputs:
        scores["rank"] = (data[:, GREATER] + 1).masked_fill(undefined, 0).long()
    best = PICKED + job.picks
    if job.score_ids is not None:
        values = logprobs_of(data[:, best - job.score_ids.shape[1] : best].T).T
        scores["score_logprobs"] = values.masked_fill(job.score_ids == -1, 0).to(dtype).contiguous()
    ids = data[:, best + job.best :].masked_fill(undefined[:, None], -1).long()
    if "argmax" in outputs:
        scores["argmax"] = ids[:, 0]
    if job.top_k:
        values = logprobs_of(data[:, best : best + job.best].T).T
        scores["top_ids"] = ids
        scores["top_logprobs"] = values.masked_fill(values == -inf, -inf).to(dtype).contiguous()  # cuts their gradient
    return scores
