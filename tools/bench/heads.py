"""Inputs and peers that the workloads over the vocabulary share."""

from collections.abc import Callable

import torch
from torch import Tensor

from ragged_ops import functional as F
from tools.bench.workload import Setting

ROWS, MODEL_DIM, VOCAB = 512, 896, 151_936
DTYPES = {"float32": torch.float32, "bf16": torch.bfloat16}
TOLERANCES = {"float32": 1e-4, "bf16": 5e-2}
"""In bf16 the peers round their logits, and some their results, to 8 bits."""
TRL_CHUNK = 32_768
"""The tile of the vocabulary that TRL's trainers use."""

Scores = dict[str, Tensor]


def head(setting: Setting, rows: int = ROWS, dtype: torch.dtype = torch.float32) -> tuple[Tensor, Tensor, Tensor]:
    """Hidden states, a weight that gives logits with a deviation of 2, and targets."""
    rows, width, vocab = setting.size(rows, min(rows, 8)), setting.size(MODEL_DIM, 32), setting.size(VOCAB, 1000)
    weight = setting.randn(vocab, width, std=2 / width**0.5, dtype=dtype)
    return setting.randn(rows, width, dtype=dtype), weight, torch.randint(vocab, [rows], device=setting.device)


def yardstick(call: Callable[..., object], *inputs: object) -> Callable[[], None]:
    """A contender that does other work, so that its result is not compared."""

    def run() -> None:
        call(*inputs)

    return run


def forward(score: Callable[..., Scores], *inputs: Tensor) -> Callable[[], Scores]:
    return lambda: score(*inputs)


def forward_backward(score: Callable[..., Scores], *inputs: Tensor) -> Callable[[], Scores]:
    """The scores, and the gradients of their sum for every floating-point input."""
    leaves = [each.requires_grad_() for each in inputs if each.is_floating_point()]

    def run() -> Scores:
        scores = score(*inputs)
        gradients = torch.autograd.grad(sum(each.sum() for each in scores.values()), leaves)
        # Named by the loss, since a peer without entropy has another gradient.
        return scores | {f"gradient {index} of {' + '.join(scores)}": each for index, each in enumerate(gradients)}

    return run


def ours_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
    scores = F.linear_logprobs(hidden, weight, targets, outputs=("entropy",))
    return {"logprobs": scores.logprobs, "entropy": scores.entropy}


def eager(logits: Tensor, targets: Tensor) -> Scores:
    logprobs = logits.log_softmax(-1, dtype=torch.float32)
    return {"logprobs": logprobs.gather(-1, targets[:, None])[:, 0], "entropy": -(logprobs.exp() * logprobs).sum(-1)}


def one_exp(logits: Tensor, targets: Tensor) -> Scores:
    """The plain formula that compiles best: two passes over the logits, and one exponential."""
    peak = logits.detach().amax(-1).float()
    shifted = logits - peak[:, None]
    weights = shifted.exp()
    total = weights.sum(-1)
    return {
        "logprobs": logits.gather(-1, targets[:, None])[:, 0] - peak - total.log(),
        "entropy": total.log() - (weights * shifted).sum(-1) / total,
    }


def eager_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
    return eager(hidden @ weight.T, targets)


def one_exp_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
    return one_exp(hidden @ weight.T, targets)


def trl_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
    from trl.kernels import ChunkedLogProbFunction

    results = ChunkedLogProbFunction.apply(hidden, weight, None, targets, 1.0, TRL_CHUNK, None, 1.0, ("entropy",))
    return {"logprobs": results[0], "entropy": results[1]}


def liger_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
    from liger_kernel.ops import LigerFusedLinearScaledCrossEntropyFunction

    losses, entropy = LigerFusedLinearScaledCrossEntropyFunction.apply(hidden, weight, targets, return_entropy=True)
    return {"logprobs": -losses, "entropy": entropy}


def pytorch_fused(hidden: Tensor, weight: Tensor, targets: Tensor) -> Scores:
    # By default a chunk at this shape is a few rows, and each chunk reads the whole weight.
    options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=256, chunking_method=None)
    losses = torch.nn.functional.linear_cross_entropy(hidden, weight, targets, reduction="none", options=options)
    return {"logprobs": -losses}
