"""The ops over the vocabulary, for rows whose targets are already aligned."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from ragged_ops.configs.head import EntropyConfig, HeadConfig, LogProbConfig, SampleConfig, UnembedConfig
from ragged_ops.functional._cache import cached_module
from ragged_ops.functional._options import (
    OPTIONS,
    EntropyOptions,
    LogProbOptions,
    SampleOptions,
    UnembedOptions,
    check_options,
)
from ragged_ops.modules.head import Lora
from ragged_ops.plan import planned
from ragged_ops.vocab.results import Samples, TokenScores
from ragged_ops.vocab.shard import VocabShard

LOGITS: Any = object()
"""In place of a weight: the input is logits. None there is a mistake, which must not pass for this."""


def module_for(
    config_class: type[HeadConfig], x: Tensor, weight: Tensor, options: Mapping[str, Any], *others: Any, **fields: Any
) -> tuple[Any, dict[str, Any]]:
    """The module for these tensors, and those of the options that go into its call instead of its config."""
    every_option, call_options = OPTIONS[config_class]
    check_options(every_option, options)
    tensors = [x, *(each for each in (weight, *others) if each is not None and each is not LOGITS)]
    for tensor in [*tensors, weight] if weight is None else tensors:
        if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
            found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
            raise ValueError(f"logits, hidden states and weights must be floating-point tensors, not {found}")
    if not x.ndim:
        raise ValueError("logits and hidden states must have at least one dimension")
    if weight is not LOGITS and weight.ndim != 2:
        raise ValueError(f"weight must be [vocab, model_dim], not {list(weight.shape)}")
    fields["vocab_size"], fields["model_dim"] = (x.shape[-1], None) if weight is LOGITS else weight.shape
    fields["dtype"] = torch.float64 if any(tensor.dtype == torch.float64 for tensor in tensors) else x.dtype
    call: dict[str, Any] = {}
    for name, value in options.items():
        (call if name in call_options.__annotations__ else fields)[name] = value
    if isinstance(shard := fields.pop("shard", None), VocabShard):
        fields["vocab_size"] = shard.vocab_size
    if isinstance(outputs := fields.get("outputs"), Iterable):
        fields["outputs"] = (outputs,) if isinstance(outputs, str) else tuple(outputs)
    return cached_module(config_class, shard, device=x.device, **fields), call


@planned
def logprobs(logits: Tensor, targets: Tensor, **options: Unpack[LogProbOptions]) -> TokenScores:
    """The log-prob of `[...]` targets under `[..., vocab]` logits."""
    module, call = module_for(LogProbConfig, logits, LOGITS, options)
    scores: TokenScores = module.aligned(logits, targets, **call)
    return scores


@planned
def linear_logprobs(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    bias: Tensor | None = None,
    *,
    lora: Lora | None = None,
    **options: Unpack[LogProbOptions],
) -> TokenScores:
    """`logprobs` of `hidden @ weight.T + bias`, whose logits never exist whole."""
    module, call = module_for(LogProbConfig, hidden, weight, options, bias)
    scores: TokenScores = module.aligned(hidden, targets, weight, bias, lora=lora, **call)
    return scores


@planned
def entropy(logits: Tensor, **options: Unpack[EntropyOptions]) -> Tensor:
    """The entropy of each row of `[..., vocab]` logits."""
    module, call = module_for(EntropyConfig, logits, LOGITS, options)
    entropies: Tensor = module.forward(logits, None, **call)
    return entropies


@planned
def linear_entropy(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora: Lora | None = None,
    **options: Unpack[EntropyOptions],
) -> Tensor:
    """`entropy` of `hidden @ weight.T + bias`, whose logits never exist whole."""
    module, call = module_for(EntropyConfig, hidden, weight, options, bias)
    entropies: Tensor = module.forward(hidden, None, weight, bias, lora=lora, **call)
    return entropies


@planned
def sample(logits: Tensor, **options: Unpack[SampleOptions]) -> Samples:
    """Draw one token from each row of `[..., vocab]` logits."""
    module, call = module_for(SampleConfig, logits, LOGITS, options)
    samples: Samples = module.forward(logits, None, **call)
    return samples


@planned
def linear_sample(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lora: Lora | None = None,
    **options: Unpack[SampleOptions],
) -> Samples:
    """`sample` from `hidden @ weight.T + bias`, holding the logits of only a few rows at a time."""
    module, call = module_for(SampleConfig, hidden, weight, options, bias)
    samples: Samples = module.forward(hidden, None, weight, bias, lora=lora, **call)
    return samples


@planned
def unembed(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    gamma: Tensor | None = None,
    beta: Tensor | None = None,
    lora: Lora | None = None,
    **options: Unpack[UnembedOptions],
) -> Tensor:
    """`[..., vocab]` logits of `[..., model_dim]` hidden states."""
    if "eps" in options and not options.get("norm"):
        raise ValueError("eps was given, but no norm")
    module, call = module_for(UnembedConfig, hidden, weight, options, bias, gamma, beta)
    logits: Tensor = module.forward(hidden, weight, None, bias, gamma, beta, lora=lora, **call)
    return logits
