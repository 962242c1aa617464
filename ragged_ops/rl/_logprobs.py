"""The log-probs of padded `[batch, seq, vocab]` logits, and estimators of KL(policy || reference) from log-probs."""

from collections.abc import Callable
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from ragged_ops import functional as F
from ragged_ops.checks import as_integers
from ragged_ops.vocab.logits import state_dtype
from ragged_ops.vocab.results import TokenScores

Kind = Literal[
    "kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3",
    "kl+", "k1+", "abs+", "mse+", "k2+", "low_var_kl+", "k3+",
    "full",
]  # fmt: skip
MAX_GAP, MAX_PENALTY = 20, 10


def _low_variance(log_ratio: Tensor) -> Tensor:
    gap = -log_ratio.clamp(-MAX_GAP, MAX_GAP)
    return (gap.expm1() - gap).clamp(0, MAX_PENALTY)


def _with_k2_gradient(values: Tensor, log_ratio: Tensor) -> Tensor:
    # An infinite ratio would make inf - inf of the value. It gets no gradient, as under k3's clamp.
    finite = log_ratio.masked_fill(log_ratio.isinf(), 0)
    return values.detach() + finite.detach() * (finite - finite.detach())


_ESTIMATORS: dict[str, Callable[[Tensor], Tensor]] = {
    **dict.fromkeys(("kl", "k1"), lambda log_ratio: log_ratio),
    "abs": torch.abs,
    **dict.fromkeys(("mse", "k2"), lambda log_ratio: log_ratio.square() / 2),
    **dict.fromkeys(("low_var_kl", "k3"), _low_variance),
}


def kl_penalty(logprobs: Tensor, ref_logprobs: Tensor, kind: Kind = "low_var_kl") -> Tensor:
    """Each token's penalty, in float32 or wider. With r = `logprobs - ref_logprobs`:

    `kl` or `k1` is r, `abs` is |r|, `mse` or `k2` is r^2 / 2, and `low_var_kl` or `k3` is e^-r + r - 1, with r clamped
    to +-20 and the result to 10. A final `+`, as in `k3+`, keeps the value and gives it k2's gradient, whose mean is
    the KL's own. `full` takes `[..., vocab]` logits or log-probs, and gives each row's exact KL.
    """
    if kind not in get_args(Kind):
        raise ValueError(f"kind must be one of {', '.join(get_args(Kind)[:-1])} or full; got {kind!r}")
    if not (isinstance(logprobs, Tensor) and isinstance(ref_logprobs, Tensor)):
        raise TypeError("logprobs and ref_logprobs must be tensors: from TokenScores, pass its `logprobs`")
    if not (logprobs.is_floating_point() and ref_logprobs.is_floating_point()):
        raise ValueError(f"log-probs must be floating-point, not {logprobs.dtype} and {ref_logprobs.dtype}")
    if logprobs.shape != ref_logprobs.shape:
        raise ValueError(f"logprobs has shape {list(logprobs.shape)}, but ref_logprobs {list(ref_logprobs.shape)}")
    if kind == "full":
        return F.kl(logprobs, ref_logprobs)
    wide = state_dtype(logprobs.device)  # k3 and its gradient are small differences of nearly equal numbers
    log_ratio = logprobs.to(wide) - ref_logprobs.to(wide)
    penalty = _ESTIMATORS[kind.removesuffix("+")](log_ratio)
    if kind.endswith("+"):
        penalty = _with_k2_gradient(penalty, log_ratio)
    return penalty.to(torch.promote_types(torch.promote_types(logprobs.dtype, ref_logprobs.dtype), torch.float32))


def sequence_logprobs(
    logits: Tensor,
    labels: Tensor,
    reduction: Literal["sum", "mean"] = "sum",
    *,
    ignore_index: int = -100,
    **options: Any,
) -> Tensor:
    """Each sequence's sum or mean log-prob, over the labels after its first that are not `ignore_index`.

    `options` are those of `functional.logprobs` that shape the distribution, such as `temperature`.
    """
    if reduction not in ("sum", "mean"):
        raise ValueError(f"reduction must be 'sum' or 'mean'; got {reduction!r}")
    scores = _next_token_scores(logits, labels, 1, ignore_index, options)
    return scores.sum() if reduction == "sum" else scores.mean()


def response_logprobs(
    logits: Tensor, labels: Tensor, context_length: int, *, ignore_index: int = -100, **options: Any
) -> Tensor:
    """The log-probs of `labels[..., context_length:]`, and 0 where they are `ignore_index`."""
    if not isinstance(context_length, int) or isinstance(context_length, bool):
        raise TypeError("context_length must be one int: where prompts differ, set their labels to ignore_index")
    if logits.ndim > 1 and not 1 <= context_length <= logits.shape[-2]:
        raise ValueError(f"context_length must lie in [1, {logits.shape[-2]}]; got {context_length}")
    scores = _next_token_scores(logits, labels, context_length, ignore_index, options)
    return scores.logprobs[..., context_length - 1 : -1]


def _next_token_scores(
    logits: Tensor, labels: Tensor, start: int, ignore_index: int, options: dict[str, Any]
) -> TokenScores:
    """Each row's score of the label after it, for the labels from column `start` on."""
    labels = as_integers("labels", labels, logits.device)
    if logits.ndim < 2 or labels.shape != logits.shape[:-1]:
        raise ValueError(
            "expected [batch, seq, vocab] logits and unshifted [batch, seq] labels, "
            f"not {list(logits.shape)} and {list(labels.shape)}"
        )
    if extras := sorted(options.keys() & {"outputs", "top_logprobs", "score_ids"}):
        raise ValueError(f"only log-probs are returned: for {extras[0]}, call functional.logprobs")
    # The labels move, not the logits: a slice of those would cost a second gradient of their size.
    targets = torch.full_like(labels, ignore_index)
    targets[..., start - 1 : -1] = labels[..., start:]
    return F.logprobs(logits, targets, ignore_index=ignore_index, **options)
