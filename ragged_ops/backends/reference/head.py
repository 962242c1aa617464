"""The ops over the vocabulary, on whole logits. It reads a job's fields and calls none of the tuned backends' code."""

from math import inf, nan
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ragged_ops.backends.reference.backend import ReferenceBackend
from ragged_ops.checks import require
from ragged_ops.configs.head import HeadConfig
from ragged_ops.modules.entropy import EntropyBase, EntropyRegistry
from ragged_ops.modules.kl import KLBase, KLRegistry
from ragged_ops.modules.logprob import LogProbBase, LogProbRegistry
from ragged_ops.modules.unembed import UnembedBase, UnembedRegistry

if TYPE_CHECKING:
    from ragged_ops.vocab.job import Job
    from ragged_ops.vocab.logits import Logits, Rows


def _rows(rows: "Rows") -> Tensor:
    table = rows.table.reshape(-1, rows.table.shape[-1])
    return table if rows.index is None else table[rows.index]


def _outside_support(job: "Job", live: Tensor) -> Tensor:
    assert job.support is not None
    ids, offsets, index = job.support.ids, job.support.offsets.tolist(), job.support.index
    if offsets != sorted(offsets) or offsets[0] != 0 or offsets[-1] != len(ids):
        raise ValueError("support offsets must rise from 0 to the number of ids")
    outside = torch.zeros(len(live), job.vocab_size, dtype=torch.bool, device=live.device)
    for row in live.nonzero().flatten().tolist():
        source = row if index is None else int(index[row])
        kept = ids[offsets[source] : offsets[source + 1]]
        if not len(kept):
            raise ValueError(f"a row's support must not be empty; row {row}'s is")
        require((kept >= 0) & (kept < job.vocab_size), f"support ids must lie in [0, {job.vocab_size})", kept)
        require(kept.unique(return_counts=True)[1] == 1, "a row's support must not repeat an id")
        outside[row] = True
        outside[row, kept] = False
    return outside


def _logits(job: "Job", side: "Logits", live: Tensor | None = None) -> Tensor:
    """The contract's steps in order, in float64: PyTorch's float32 softmax alone can miss the contract's 1e-5."""
    z = _rows(side.x).double()
    live = torch.ones(len(z), dtype=torch.bool, device=z.device) if live is None else live
    z = z.where(live[:, None], 0)
    if side.weight is not None:
        z = z @ side.weight.double().T
    if side.bias is not None:
        z = z + side.bias.double()
    if side.rounding is not None:
        rounded = z.detach().to(side.rounding).double()
        z = torch.where(rounded.isfinite(), z + (rounded - z.detach()), rounded)
    banned = z == -inf
    z = z.masked_fill(banned, 0) * side.scale
    if side.softcap is not None:
        z = side.softcap * torch.tanh(z / side.softcap)
    temperature = torch.as_tensor(side.temperature, dtype=z.dtype, device=z.device)
    require((temperature > 0) & (temperature < inf), "temperature must be positive and finite", temperature)
    z = z / temperature.reshape(-1, 1)
    if side.mask is not None:
        banned = banned | _rows(side.mask)
    if job.support is not None:
        banned = banned | _outside_support(job, live)
    return z.masked_fill(banned & live[:, None], -inf)


def _result_dtype(job: "Job") -> torch.dtype:
    inputs = [tensor for side in job.sides for tensor in (side.x.table, side.weight) if tensor is not None]
    return torch.float64 if any(tensor.dtype == torch.float64 for tensor in inputs) else torch.float32


def _finite(logprobs: Tensor) -> Tensor:
    """With 0 for -inf, so that a product with its probability is 0."""
    return logprobs.masked_fill(logprobs == -inf, 0)


class ReferenceHead(ReferenceBackend):
    def normalize(self, hidden: "Rows", head: HeadConfig, gamma: Tensor | None, beta: Tensor | None) -> Tensor:
        x = _rows(hidden).to(torch.promote_types(hidden.table.dtype, torch.float32))
        if head.norm == "layer":
            x = x - x.mean(-1, keepdim=True)
        x = x / (x.square().mean(-1, keepdim=True) + head.eps).sqrt()
        return x * (1 if gamma is None else gamma.to(x.dtype)) + (0 if beta is None else beta.to(x.dtype))

    def compute_logits(self, job: "Job") -> Tensor:
        return _logits(job, job.sides[0]).to(_result_dtype(job))

    def compute_kl(self, job: "Job") -> Tensor:
        log_p, log_q = (_logits(job, side).log_softmax(-1) for side in job.sides)
        divergence = (log_p.exp() * (_finite(log_p) - _finite(log_q))).sum(-1)
        return divergence.masked_fill(((log_q == -inf) & (log_p > -inf)).any(-1), inf).to(_result_dtype(job))

    def compute_scores(self, job: "Job") -> dict[str, Tensor]:
        vocab_size, targets = job.vocab_size, job.targets
        live = None if targets is None else targets != job.ignore_index
        z = _logits(job, job.sides[0], live)
        logprobs = z.log_softmax(-1)
        entropy = -(logprobs.exp() * _finite(logprobs)).sum(-1)
        if targets is None or live is None:
            return {"entropy": entropy.to(_result_dtype(job))}

        targets = targets.where(live, 0)[:, None]
        message = f"targets must lie in [0, {vocab_size}) or equal ignore_index ({job.ignore_index})"
        require((targets >= 0) & (targets < vocab_size), message, targets)
        undefined = logprobs.isnan().any(-1)
        order = z.argsort(dim=-1, descending=True, stable=True)[:, : job.top_k or 1]
        top_logprobs = logprobs.gather(1, order)
        top_ids = order.where(top_logprobs > -inf, -1)
        formulas = {
            "entropy": lambda: entropy,
            "logsumexp": lambda: z.logsumexp(-1).masked_fill(undefined, nan),
            "argmax": lambda: top_ids[:, 0],
            "rank": lambda: (1 + (z > z.gather(1, targets)).sum(-1)).masked_fill(undefined, 0),
            "mean_logit": lambda: (_finite(z).sum(-1) / (z != -inf).sum(-1)).masked_fill(undefined, nan),
            "log_sum_sq_probs": lambda: (2 * logprobs).logsumexp(-1),
        }
        scores = {"logprobs": logprobs.gather(1, targets)[:, 0]} | {name: formulas[name]() for name in job.outputs}
        if job.top_k:
            scores |= {"top_ids": top_ids, "top_logprobs": top_logprobs.masked_fill(top_logprobs == -inf, -inf)}
        if job.score_ids is not None:
            ids = job.score_ids.where(live[:, None], -1)
            require((ids >= -1) & (ids < vocab_size), f"score_ids must lie in [0, {vocab_size}) or be -1", ids)
            scores["score_logprobs"] = logprobs.gather(1, ids.clamp(min=0)).masked_fill(ids == -1, 0)
        for name, values in scores.items():
            kept = values.where(live if values.ndim == 1 else live[:, None], -1 if name in ("argmax", "top_ids") else 0)
            scores[name] = kept.to(_result_dtype(job)) if kept.is_floating_point() else kept
        return scores


@UnembedRegistry.register
class ReferenceUnembed(ReferenceHead, UnembedBase):
    """Logits by the textbook."""


@LogProbRegistry.register
class ReferenceLogProb(ReferenceHead, LogProbBase):
    """Log-probabilities by the textbook."""


@EntropyRegistry.register
class ReferenceEntropy(ReferenceHead, EntropyBase):
    """Entropies by the textbook."""


@KLRegistry.register
class ReferenceKL(ReferenceHead, KLBase):
    """Divergences by the textbook."""
