"""Training losses over a fused head."""

from math import inf
from typing import Any, Literal

import torch
from torch import Tensor
from typing_extensions import Unpack

from ragged_ops.checks import as_integers
from ragged_ops.configs.head import LogProbConfig
from ragged_ops.functional._head import linear_logprobs, module_for
from ragged_ops.functional._options import EntropyOptions, LogProbOptions, check_options
from ragged_ops.modules.head import Lora
from ragged_ops.modules.logprob import LOSS_MIB, KnownSum, LossFunction
from ragged_ops.tracing import is_compiling
from ragged_ops.vocab.results import TokenScores


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    loss_fn: LossFunction,
    bias: Tensor | None = None,
    *,
    lora: Lora | None = None,
    by_blocks: bool = False,
    memory_mib: float = LOSS_MIB,
    **options: Unpack[LogProbOptions],
) -> tuple[Tensor, TokenScores]:
    """A loss of your own. Returns it, and every token's scores, detached.

    `loss_fn(scores, rows)` gets the flat scores of all rows, and their indices. With `by_blocks` it is first tried on
    blocks of rows whose logits take `memory_mib`, which saves one matmul of four if it is a sum over rows. It must then
    change nothing outside itself, and make no collective call.
    """
    module, call = module_for(LogProbConfig, hidden, weight, options, bias)
    result: tuple[Tensor, TokenScores] = module.loss(
        hidden, targets, loss_fn, weight, bias, lora=lora, by_blocks=by_blocks, memory_mib=memory_mib, **call
    )
    return result


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float | None = 0.0,
    z_loss: float | None = 0.0,
    ignore_index: int = -100,
    lora: Lora | None = None,
    memory_mib: float = LOSS_MIB,
    **options: Unpack[EntropyOptions],
) -> Tensor:
    """The cross-entropy of `[...]` targets under `hidden @ weight.T + bias`. Nothing is shifted.

    `label_smoothing` spreads that share of each target over the tokens that are not banned. `z_loss` adds that multiple
    of each row's squared logsumexp. "mean" divides by the targets that are not ignored, and is 0 if there are none.
    """
    check_options(EntropyOptions, options)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}")
    label_smoothing, z_loss = (0.0 if each is None else each for each in (label_smoothing, z_loss))
    if not (isinstance(label_smoothing, int | float) and 0 <= label_smoothing <= 1):
        raise ValueError(f"label_smoothing must lie in [0, 1]; got {label_smoothing!r}")
    if not (isinstance(z_loss, int | float) and 0 <= z_loss < inf):
        raise ValueError(f"z_loss must be finite and not negative; got {z_loss!r}")
    outputs = ("logsumexp", "mean_logit") if label_smoothing else ("logsumexp",) if z_loss else ()
    call: dict[str, Any] = {**options, "outputs": outputs, "ignore_index": ignore_index, "lora": lora}

    def losses(scores: Any) -> Tensor:
        values: Tensor = (label_smoothing - 1) * scores.logprobs
        if label_smoothing:
            values = values + label_smoothing * (scores.logsumexp - scores.mean_logit)
        return values + z_loss * scores.logsumexp.square() if z_loss else values

    if reduction == "none":  # each token's upstream gradient is unknown until backward, which so projects again
        return losses(linear_logprobs(hidden, weight, targets, bias, **call))
    counted = torch.count_nonzero(as_integers("targets", targets) != as_integers("ignore_index", ignore_index))
    divisor = counted.clamp(min=1) if reduction == "mean" else 1

    def total(scores: TokenScores, rows: Tensor) -> Tensor:
        return losses(scores).sum() / divisor

    # The marker only matters where the gradient is taken in forward, and Dynamo cannot make one.
    loss_fn = total if is_compiling() else KnownSum(total)
    return linear_loss(hidden, weight, targets, loss_fn, bias, by_blocks=True, memory_mib=memory_mib, **call)[0]
