"""Generation with Transformers in TRL's online trainers. That with vLLM is left as it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from functools import partial
from typing import Any

from torch import nn
from trl.trainer import distillation_trainer, grpo_trainer, rloo_trainer

from ragged_ops.configs import OpsConfig
from ragged_ops.integrations import huggingface
from ragged_ops.integrations._hosts import TRL, source
from ragged_ops.integrations.huggingface.loss import causal_lm_in
from ragged_ops.models.patch import Change, Installation, original
from ragged_ops.models.prefill import shared_prefill
from ragged_ops.models.profile import CONFIG
from ragged_ops.models.sharding import unwrapped

SEAM = "unwrap_model_for_generation"
"""The context in which each trainer calls `generate`."""
REPEAT_PROMPTS = {grpo_trainer: True, rloo_trainer: True, distillation_trainer: False}
"""The trainers that generate, and whether they draw several completions of a prompt."""
DRAWS: ContextVar[list[Any] | None] = ContextVar("draws", default=None)
"""Where our sampler leaves its log-probs, if they are wanted."""


def generation_changes(ops: OpsConfig, share_prefixes: bool, sampler: bool) -> list[Change]:
    changes: list[Change] = []
    for module, repeats in REPEAT_PROMPTS.items():
        if (share := share_prefixes and repeats) or sampler:
            theirs = original(vars(module), SEAM)
            if theirs is None or "unwrapped_model.generate(" not in source(module):
                TRL.refuse(f"{module.__name__} generates in another way")
            changes.append((vars(module), {SEAM: partial(_generating, theirs, share, ops if sampler else None)}))
    return changes


@contextmanager
def _generating(
    theirs: Callable[..., Any], share: bool, ops: OpsConfig | None, model: nn.Module, *args: Any, **kwargs: Any
) -> Iterator[Any]:
    # The checks come first: TRL's context takes ZeRO-3's hooks off the model.
    prefill = shared_prefill(unwrapped(model)) if share else nullcontext()
    selection = Installation((causal_lm_in(model), {CONFIG: ops})) if ops else nullcontext()
    with selection, prefill, theirs(model, *args, **kwargs) as generator:
        ours = {"generate": partial(_sample, generator.generate)} if ops else {}
        with Installation((generator, ours)):
            yield generator


def _sample(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if (draws := DRAWS.get()) is None:
        return own(*args, custom_generate=huggingface.generate, **kwargs)
    result = own(*args, custom_generate=huggingface.generate, outputs="logprobs", **kwargs)
    draws.append(result.logprobs)
    return result.sequences
