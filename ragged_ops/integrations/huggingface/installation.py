"""One call that gives a Transformers model our ops, as a config selects them."""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import nn
from transformers import GenerationMixin

from ragged_ops.configs.base import UNSTATED
from ragged_ops.configs.file import AnyConfig, as_config
from ragged_ops.integrations.huggingface.batching import batching_changes
from ragged_ops.integrations.huggingface.generation import generate, why_unserved
from ragged_ops.integrations.huggingface.loss import causal_lm_in, fuse_loss
from ragged_ops.models.backbone.installation import install_in_backbone
from ragged_ops.models.patch import Installation, by_name
from ragged_ops.models.profile import CONFIG, profile_of
from ragged_ops.registry import check_selection

OPS = ("sample", "logprob")
"""Those that every installation uses."""
OUR_KEYWORDS = {"seed", "outputs", "backend"}


def install(model: nn.Module, config: AnyConfig = None, *, batch_invariant: bool | None = None) -> Installation:
    """Give a causal LM our sampler in `generate` and continuous batching, and our fused loss.

    `config` is a path, a dict or an `OpsConfig`, and `batch_invariant` overrides its field of that name. `token_scores`
    follows the config too. With `batch_invariant`, a token's log-prob has the same bits in all of these. The change
    lasts until `undo()`, or until the end of a `with` block.
    """
    inner, ops = causal_lm_in(model), as_config(config, batch_invariant=batch_invariant)
    facts = {"dtype": inner.dtype, "device": inner.device, "model_dim": UNSTATED}  # any width names the fused form
    check_selection(ops, [*OPS, *ops.in_the_backbone()], profile_of(inner).say, **facts)
    installation = Installation().including(fuse_loss(inner))
    installation.including(install_in_backbone(inner, ops, profile_of(inner)))
    changes: dict[str, Any] = {CONFIG: ops}
    if isinstance(inner, GenerationMixin):
        changes["generate"] = update_wrapper(partial(_generate, inner, inner.generate), inner.generate)
        changes |= batching_changes(inner)
    return installation.including(Installation((inner, changes)))


def _generate(model: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = by_name(own, args, kwargs)
    if kwargs.get("custom_generate") is not None or kwargs.get("cache_implementation") == "paged":
        return own(*args, **kwargs)
    others = {name: value for name, value in kwargs.items() if name != "generation_config"}
    config = model._prepare_generation_config(kwargs.get("generation_config"), **others)[0]
    if (reason := why_unserved(model, config, kwargs.get("assistant_model"))) and not OUR_KEYWORDS & kwargs.keys():
        profile_of(model).say(f"{reason}, so Transformers' own loop runs.")
        return own(*args, **kwargs)
    return own(*args, **kwargs | {"custom_generate": generate})
