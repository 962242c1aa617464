"""Our log-probs and divergences in place of TRL's, which are private and so are checked before any is changed."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from trl.trainer import distillation_trainer, utils

from ragged_ops import functional as F
from ragged_ops.configs.file import OpsConfig, as_config
from ragged_ops.configs.head import Output
from ragged_ops.integrations._hosts import TRL, source
from ragged_ops.models.output_layer import as_matmul_input
from ragged_ops.models.patch import Change, original
from ragged_ops.models.recipe import Recipe

_OUTPUTS: dict[str, Output] = {
    "entropy": "entropy",
    "log_sum_sq_probs": "log_sum_sq_probs",
    "mean_logits": "mean_logit",
    "is_top1": "argmax",
}
"""Our output for each of TRL's, in the order in which it returns them."""


def logprob_change(ops: OpsConfig) -> Change:
    with torch.device("cpu"):
        values = torch.arange(43, dtype=torch.float32).sin()
        head = (values[:8].view(2, 4), values[8:36].view(7, 4), values[36:43], torch.tensor([2, 5]), 0.7, 4, 3.0, 1.5)
        cases = [
            (*head, tuple(_OUTPUTS), support_ids, torch.tensor([[1, -1], [5, 0]]), vocab_size)
            for support_ids, vocab_size in ((None, 6), (torch.tensor([[2, 1, -1], [0, 5, 3]]), None))
        ]
    return _change(ops, "log-prob function", _logprobs, utils, "_ChunkedLogProbFunction", "add_fused_lm_head", cases)


def divergence_change(ops: OpsConfig) -> Change:
    values = torch.arange(70, dtype=torch.float32, device="cpu").sin()
    student = (values[:8].view(2, 4), values[8:32].view(6, 4), values[32:38])
    teacher = (values[38:44].view(2, 3), values[44:62].view(6, 3), values[62:68])
    cases = [
        (*student, *teacher, beta, 0.7, 1.5, 3.0, 0.5, None, vocab_size)
        for beta, vocab_size in ((0.0, None), (0.3, 5), (1.0, None))
    ]
    name, caller = "ChunkedDivergenceFunction", "_chunked_divergence_loss"
    return _change(ops, "divergence", _divergence, distillation_trainer, name, caller, cases)


def _change(
    ops: OpsConfig, what: str, ours: Callable[..., Any], module: ModuleType, name: str, caller: str, cases: list[Any]
) -> Change:
    """`ours` in place of the autograd function `name`, which the module's function `caller` must apply."""
    theirs, use_triton = (original(vars(module), each) for each in (name, "_use_triton"))
    code = source(getattr(module, caller, None))
    if theirs is None or f"{name}.apply(" not in code:
        TRL.refuse(f"its trainers do not call {module.__name__}.{name}")
    if "compact = _use_triton(" not in code or source(module).count("_use_triton(") != 1:
        TRL.refuse(f"it chooses the rows for its {what} in another way")
    for arguments in cases:
        _require_same(what, theirs, partial(ours, as_config(None, "torch")), *arguments)  # it runs on any machine

    def drops_masked_rows(device: torch.device) -> bool:
        """TRL does so only where it has Triton. On a CPU it would score prompts and padding too."""
        return device.type == "cpu" or bool(use_triton(device))

    return vars(module), {name: SimpleNamespace(apply=partial(ours, ops)), "_use_triton": drops_masked_rows}


def _require_same(what: str, theirs: Any, ours: Callable[..., Any], *arguments: Any) -> None:
    """TRL's autograd function must take our parameters, and give our results for these arguments."""
    parameters = [name for name in inspect.signature(theirs.forward).parameters if name != "ctx"]
    known = list(inspect.signature(ours).parameters)
    if parameters not in (known, known[: known.index("vocab_size")]):  # trl 1.20 ends before it
        TRL.refuse(f"its {what} takes ({', '.join(parameters)})")
    arguments = arguments[: len(parameters)]
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        expected, found = theirs.apply(*arguments), ours(*arguments)
    try:
        torch.testing.assert_close(expected, found, atol=1e-4, rtol=0)
    except AssertionError as error:
        TRL.refuse(f"its {what} gives other results ({' '.join(str(error).split())})")


def _logprobs(
    ops: OpsConfig,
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
    vocab_size: int | None = None,
) -> tuple[Tensor | None, ...]:
    if unknown := sorted(set(outputs) - {"log_probs", *_OUTPUTS}):
        TRL.refuse(f"it asks for outputs that ragged_ops does not know: {unknown}")
    weight = _unpadded(weight, vocab_size)
    bias = None if bias is None else _unpadded(bias, vocab_size)
    arguments = (as_matmul_input(hidden), as_matmul_input(weight), targets, bias)
    head: dict[str, Any] = {
        "temperature": temperature,
        "softcap": final_logit_softcapping,
        "logit_scale": logit_scale,
        **ops.settings("logprob"),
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


def _divergence(
    ops: OpsConfig,
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float = 1.0,
    student_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_final_logit_softcapping: float | None = None,
    vocab_size: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Each row's divergence, with a gradient to the student alone, and the student's entropy, with none."""
    student = _head(student_hidden, student_weight, student_bias, vocab_size)
    student = replace(student, logit_scale=student_logit_scale, softcap=student_final_logit_softcapping)
    teacher = _head(teacher_hidden, teacher_weight, teacher_bias, vocab_size)
    teacher = replace(teacher, logit_scale=teacher_logit_scale, softcap=teacher_final_logit_softcapping)
    teacher = teacher.rows(Tensor.detach).columns(Tensor.detach)
    options: dict[str, Any] = {"temperature": temperature}
    with torch.no_grad():
        entropy = F.linear_entropy(**student.operands, **options, **ops.settings("entropy"))

    p, q = (student, teacher) if beta == 1 else (teacher, student)  # TRL means the two KLs by 0 and 1
    options |= {"bias_p": p.bias, "logit_scale": p.logit_scale, "softcap": p.softcap}
    options |= {"bias_q": q.bias, "logit_scale_q": q.logit_scale, "softcap_q": q.softcap}
    options |= ops.settings("kl" if beta in (0, 1) else "jsd")
    heads: tuple[Any, Any, Any, Any] = (p.hidden, p.weight, q.hidden, q.weight)
    return F.linear_kl(*heads, **options) if beta in (0, 1) else F.linear_jsd(*heads, beta, **options), entropy


def _head(hidden: Tensor, weight: Tensor, bias: Tensor | None, vocab_size: int | None) -> Recipe:
    """One model's, gathered, without padding and in the dtype that its matmul would have."""
    with utils.maybe_gather_lm_head_ctx(weight, bias):  # type: ignore[arg-type]
        weight, bias = _unpadded(weight, vocab_size), None if bias is None else _unpadded(bias, vocab_size)
    return Recipe(as_matmul_input(hidden), as_matmul_input(weight), bias)


def _unpadded(parameter: Tensor, vocab_size: int | None) -> Tensor:
    """A head's weight or bias without its padding.

    Always a view: ZeRO-3 empties the parameter when TRL's call ends, and a view keeps the values until backward.
    """
    # A slice of every row would still copy the gradient.
    return parameter.view_as(parameter) if vocab_size in (None, len(parameter)) else parameter[:vocab_size]
