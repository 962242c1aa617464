"""The fused log-prob op behind TRL's trainers."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
import trl
from torch import Tensor
from trl.trainer import utils

from ragged_ops import functional as F
from ragged_ops.configs import LogProbConfig
from ragged_ops.integrations._autocast import as_matmul_input
from ragged_ops.integrations._patches import Installation
from ragged_ops.registry import explain

__all__ = ["install"]

_OUTPUTS = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_sq_probs",
    "mean_logits": "mean_logit",
    "is_top1": "argmax",
}
"""Our output for each of TRL's, in the order in which it returns them."""


def install(backend: str = "auto") -> Installation:
    """Compute the log-probs of every TRL trainer with our op, until `undo()` or the end of a `with` block.

    Raises RuntimeError, and changes nothing, if this TRL's function is called differently or gives other results.
    """
    explain(LogProbConfig(vocab_size=1, backend=backend))  # refuses an unknown name
    ours, seam = _LogProbFunction(backend), vars(utils)
    if fault := _difference_from(ours):
        raise RuntimeError(f"cannot run behind trl {trl.__version__}: {fault}. This was tested with trl 1.20.")
    drops_masked_rows = seam["_use_triton"]  # its only use there. On a CPU, TRL would score prompts and padding too.
    return Installation(
        seam, _ChunkedLogProbFunction=ours, _use_triton=lambda device: device.type == "cpu" or drops_masked_rows(device)
    )


class _LogProbFunction:
    """Stands in for TRL's `ChunkedLogProbFunction`."""

    def __init__(self, backend: str) -> None:
        self.backend = backend

    def apply(
        self,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        temperature: float,
        chunk_size: int,
        final_logit_softcapping: float | None = None,
        logit_scale: float = 1.0,
        outputs: Sequence[str] = tuple(_OUTPUTS),
        support_ids: Tensor | None = None,
        score_ids: Tensor | None = None,
    ) -> tuple[Tensor | None, ...]:
        if unknown := sorted(set(outputs) - {"log_probs", *_OUTPUTS}):
            raise ValueError(f"trl {trl.__version__} asks for outputs that ragged_ops does not know: {unknown}")
        # ZeRO-3 empties the parameters when this call ends. Views keep their gathered values until backward.
        weight, bias = weight.view_as(weight), None if bias is None else bias.view_as(bias)
        arguments = (as_matmul_input(hidden), as_matmul_input(weight), targets, bias)
        head: dict[str, Any] = {
            "temperature": temperature,
            "softcap": final_logit_softcapping,
            "logit_scale": logit_scale,
            "backend": self.backend,
        }
        extras = tuple(ours for theirs, ours in _OUTPUTS.items() if theirs in outputs)
        if support_ids is None:
            sampled = whole = F.linear_logprobs(*arguments, outputs=extras, score_ids=score_ids, **head)
        else:  # only TRL's log-probs follow the support
            sampled = F.linear_logprobs(*arguments, support=_support(support_ids, targets), score_ids=score_ids, **head)
            whole = F.linear_logprobs(*arguments, outputs=extras, **head) if extras else sampled
        metrics = (None if each is None else each.detach() for each in (whole.log_sum_sq_probs, whole.mean_logit))
        is_top1 = None if whole.argmax is None else whole.argmax == targets
        return sampled.logprobs, whole.entropy, *metrics, is_top1, sampled.score_logprobs


def _support(padded_ids: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """TRL's rows are padded with -1, may repeat an id, and always count the target as a member."""
    ids = torch.cat([padded_ids, targets[:, None]], dim=1).sort().values
    kept = (ids >= 0) & (ids.diff(prepend=torch.full_like(ids[:, :1], -1)) != 0)
    return ids[kept], torch.nn.functional.pad(kept.sum(1).cumsum(0), (1, 0))


def _difference_from(ours: _LogProbFunction) -> str | None:
    """How this version of TRL differs from what `ours` stands in for, if it does."""
    theirs: Any = getattr(utils, "_ChunkedLogProbFunction", None)
    if isinstance(theirs, _LogProbFunction):
        return None  # an earlier installation checked it
    caller = inspect.getsource(utils.add_fused_lm_head) if hasattr(utils, "add_fused_lm_head") else ""
    if theirs is None or "_ChunkedLogProbFunction.apply(" not in caller:
        return "its trainers do not call trl.trainer.utils._ChunkedLogProbFunction"
    if "compact = _use_triton(" not in caller or inspect.getsource(utils).count("_use_triton(") != 1:
        return "it chooses the rows to score in another way"
    _, *parameters = inspect.signature(theirs.forward).parameters
    if parameters != list(inspect.signature(ours.apply).parameters):
        return f"its log-prob function takes ({', '.join(parameters)})"

    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        values = torch.arange(40, dtype=torch.float32).sin()
        head = (values[:8].view(2, 4), values[8:32].view(6, 4), values[32:38], torch.tensor([2, 5]), 0.7, 4, 3.0, 1.5)
        score_ids = torch.tensor([[1, -1], [5, 0]])
        for support_ids in (None, torch.tensor([[2, 1, -1], [0, 5, 3]])):
            arguments = (*head, tuple(_OUTPUTS), support_ids, score_ids)
            found = _LogProbFunction("torch").apply(*arguments)
            try:
                torch.testing.assert_close(theirs.apply(*arguments), found, atol=1e-4, rtol=0)
            except AssertionError as error:
                return f"its log-prob function gives other results ({' '.join(str(error).split())})"
    return None
