"""The ops over the vocabulary, for rows whose targets are already aligned."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import as_integers
from ragged_ops.configs.base import OpConfig
from ragged_ops.configs.head import EntropyConfig, KLConfig, LogProbConfig, UnembedConfig
from ragged_ops.functional._cache import cached_module
from ragged_ops.modules.arguments import Mask, RowLayout, SupportArgument, Temperature
from ragged_ops.vocab.parallel import VocabShard
from ragged_ops.vocab.scores import TokenScores

_SHARED = ("temperature", "logit_scale", "softcap", "logits_dtype", "mask", "shard", "backend", "batch_invariant")
OPTIONS: dict[type[OpConfig], tuple[str, ...]] = {
    LogProbConfig: (*_SHARED, "support", "outputs", "top_k", "score_ids", "ignore_index"),
    EntropyConfig: (*_SHARED, "support"),
    KLConfig: (*_SHARED, "support", "temperature_q", "logit_scale_q", "softcap_q"),
    UnembedConfig: (*_SHARED, "norm", "eps", "gamma", "beta", "gather"),
}


def check_options(config_class: type[OpConfig], options: dict[str, Any]) -> None:
    """Refuse a keyword that this op's functions do not take."""
    for name in options:
        if name not in OPTIONS[config_class]:
            raise ValueError(f"unknown option {name!r}; valid options: {', '.join(sorted(OPTIONS[config_class]))}")


def _module(
    config_class: type[OpConfig],
    x: Tensor,
    weight: Tensor | None,
    shard: VocabShard | None,
    options: dict[str, Any],
    others: tuple[Tensor | None, ...],
    **fields: Any,
) -> Any:
    """The module for these tensors. The caller's `options` and our own `fields` go into its config."""
    check_options(config_class, options)
    tensors = [tensor for tensor in (x, weight, *others) if tensor is not None]
    for tensor in tensors:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"logits, hidden states and weights must be floating-point tensors, not {found}")
    if weight is not None and weight.ndim != 2:
        raise ValueError(f"weight must be [vocab, model_dim], not {list(weight.shape)}")
    fields["vocab_size"] = x.shape[-1] if weight is None else weight.shape[0]
    if isinstance(shard, VocabShard):
        fields["vocab_size"] = shard.vocab_size
    fields["model_dim"] = None if weight is None else weight.shape[1]
    fields["dtype"] = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else x.dtype
    return cached_module(config_class, shard, device=x.device.type, **fields, **options)


def _scores(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    targets: Tensor,
    *,
    outputs: Sequence[str] = (),
    temperature: Temperature = 1.0,
    mask: Mask | None = None,
    score_ids: Tensor | None = None,
    support: SupportArgument | None = None,
    shard: VocabShard | None = None,
    **options: Any,
) -> TokenScores:
    layout = RowLayout.every_row("logits" if weight is None else "hidden", x)
    targets = as_integers("targets", targets, layout.device)
    if targets.shape != layout.shape:
        raise ValueError(f"targets must have shape {list(layout.shape)}, one for each row, not {list(targets.shape)}")
    options["outputs"] = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    module = _module(LogProbConfig, x, weight, shard, options, (bias,))
    weights = (weight, bias, None, None)
    scores: TokenScores = module._score(layout, x, targets.flatten(), weights, temperature, mask, score_ids, support)
    return scores


def logprobs(logits: Tensor, targets: Tensor, **options: Any) -> TokenScores:
    """The log-prob of `[...]` targets under `[..., vocab]` logits.

    Options: `outputs`, `temperature`, `logit_scale`, `softcap`, `ignore_index`, `logits_dtype`, `top_k`, `score_ids`,
    `mask`, `support`, `shard`, `backend` and `batch_invariant`.
    """
    return _scores(logits, None, None, targets, **options)


def linear_logprobs(
    hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None = None, **options: Any
) -> TokenScores:
    """`logprobs` of `hidden @ weight.T + bias`, whose logits never exist whole."""
    return _scores(hidden, weight, bias, targets, **options)


def _entropy(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    *,
    temperature: Temperature = 1.0,
    mask: Mask | None = None,
    support: SupportArgument | None = None,
    shard: VocabShard | None = None,
    **options: Any,
) -> Tensor:
    layout = RowLayout.every_row("logits" if weight is None else "hidden", x)
    module = _module(EntropyConfig, x, weight, shard, options, (bias,))
    entropies: Tensor = module._entropy(layout, x, (weight, bias, None, None), temperature, mask, support)
    return entropies


def entropy(logits: Tensor, **options: Any) -> Tensor:
    """The entropy of each row of `[..., vocab]` logits. It takes the options of `logprobs` that need no target."""
    return _entropy(logits, None, None, **options)


def linear_entropy(hidden: Tensor, weight: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    """`entropy` of `hidden @ weight.T + bias`, whose logits never exist whole."""
    return _entropy(hidden, weight, bias, **options)


def _kl(
    p: tuple[Tensor, Tensor | None, Tensor | None],
    q: tuple[Tensor, Tensor | None, Tensor | None],
    *,
    temperature: Temperature = 1.0,
    temperature_q: Temperature | None = None,
    mask: Mask | None = None,
    support: SupportArgument | None = None,
    shard: VocabShard | None = None,
    **options: Any,
) -> Tensor:
    layout = RowLayout.every_row("p", p[0])
    width_q = q[1].shape[-1] if isinstance(q[1], Tensor) else None
    module = _module(KLConfig, p[0], p[1], shard, options, (p[2], *q), model_dim_q=width_q)
    sides = [(x, (weight, bias, None, None)) for x, weight, bias in (p, q)]
    divergences: Tensor = module._divergence(layout, *sides, temperature, temperature_q, mask, support)
    return divergences


def kl(logits_p: Tensor, logits_q: Tensor, **options: Any) -> Tensor:
    """KL(p || q) of each row of two `[..., vocab]` logits.

    The options of `entropy` apply to both sides; `temperature_q`, `logit_scale_q` and `softcap_q` give q its own.
    """
    return _kl((logits_p, None, None), (logits_q, None, None), **options)


def linear_kl(
    hidden_p: Tensor,
    weight_p: Tensor,
    hidden_q: Tensor,
    weight_q: Tensor,
    *,
    bias_p: Tensor | None = None,
    bias_q: Tensor | None = None,
    **options: Any,
) -> Tensor:
    """`kl` between two heads, each of its own width. Neither side's logits ever exist whole."""
    return _kl((hidden_p, weight_p, bias_p), (hidden_q, weight_q, bias_q), **options)


def unembed(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    temperature: Temperature = 1.0,
    mask: Mask | None = None,
    shard: VocabShard | None = None,
    gather: bool = False,
    **options: Any,
) -> Tensor:
    """`[..., vocab]` logits of `[..., model_dim]` hidden states.

    Further options: `norm`, `eps`, `logit_scale`, `softcap`, `logits_dtype`, `backend` and `batch_invariant`.
    """
    layout = RowLayout.every_row("hidden", hidden)
    module = _module(UnembedConfig, hidden, weight, shard, options, (bias, gamma, beta))
    return layout.unflatten(module._unembed(layout, hidden, (weight, bias, gamma, beta), temperature, mask, gather))
