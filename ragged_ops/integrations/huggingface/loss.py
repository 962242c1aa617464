"""One line for a training script: the model's own loss, with no logits."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ragged_ops import functional as F
from ragged_ops.integrations.huggingface.fused import FusedHead
from ragged_ops.models.deferred import Deferred, recipe_of
from ragged_ops.models.output_layer import CROSS_ENTROPY, HeadError, OutputLayer
from ragged_ops.models.patch import by_name
from ragged_ops.models.profile import config_of, profile_of
from ragged_ops.models.sharding import transformer_in
from ragged_ops.modules.logprob import LOSS_MIB

WHOLE_LOGITS = (
    "this training call has no labels, so fuse_loss saves nothing and the model builds all its logits. Trainer "
    "withholds the labels if label_smoothing_factor or compute_loss_func is set. Use fuse_loss(model, "
    "label_smoothing=...) in place of the first, and fuse_head(model, loss_fn=...) in place of the second."
)


def fuse_loss(
    model: nn.Module, *, label_smoothing: float = 0.0, memory_mib: float = LOSS_MIB, backend: str = "auto"
) -> FusedHead:
    """In training mode, make `model(ids, labels=labels)` return the same outputs, with logits made only if read.

    `model` is a Transformers causal LM, or a wrapper of one, such as peft's. Calls in evaluation mode or without labels
    build logits as before. The keywords are those of `functional.linear_cross_entropy`.
    """
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"label_smoothing must lie in [0, 1]; got {label_smoothing}")
    options: dict[str, Any] = {"label_smoothing": label_smoothing, "memory_mib": memory_mib}
    options |= {} if backend == "auto" else {"backend": backend}
    inner = causal_lm_in(model)
    return FusedHead(inner, inner.get_output_embeddings(), partial(_forward, options))


def causal_lm_in(model: nn.Module) -> Any:
    inner = transformer_in(model)
    if inner is None or inner.get_output_embeddings() is None:
        raise HeadError(f"this needs a Transformers model with a language-model head, not {type(model).__name__}")
    if inner.config.is_encoder_decoder:
        raise HeadError(f"this needs a causal LM, and {type(inner).__name__} is an encoder-decoder model")
    return inner


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _forward(options: dict[str, Any], model: Any, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    from ragged_ops.models.packing.flattened import separate_samples

    (args, kwargs), smooths = by_name(forward, args, kwargs), options["label_smoothing"]
    if kwargs.get("fused_lm_head"):  # TRL's trainers fuse the head themselves
        if smooths:
            raise HeadError("TRL's trainers compute their own loss, which fuse_loss's label_smoothing cannot reach")
        return forward(*args, **kwargs)
    if kwargs.get("labels") is None:
        outputs = forward(*args, **kwargs)
        logits = getattr(outputs, "logits", None)
        if model.training and isinstance(logits, Tensor) and logits.requires_grad and logits.numel():
            profile_of(model).say(WHOLE_LOGITS)
        return outputs
    separate_samples(model, kwargs, kwargs.get("ignore_index", -100))
    losses: list[Tensor] = []
    cross_entropy = partial(_cross_entropy, config_of(model).settings("logprob") | options, losses)
    layer = OutputLayer(model.get_output_embeddings(), profile_of(model).say)
    with layer.deferring(cross_entropy, defers=model.training):
        outputs = forward(*args, **kwargs)
    if smooths and not losses:
        raise HeadError("this model's loss does not call F.cross_entropy, so label_smoothing cannot reach it")
    return outputs


def _cross_entropy(options: Any, losses: list[Tensor], logits: Tensor, targets: Tensor, **own: Any) -> Tensor:
    """PyTorch's, with our smoothing, and fused if the logits are deferred and each row has one unweighted label."""
    own["label_smoothing"] = options["label_smoothing"] or own["label_smoothing"]
    is_plain = all(own.get(name) is None for name in ("weight", "size_average", "reduce"))
    can_fuse = isinstance(logits, Deferred) and is_plain and logits.ndim == 2 and logits.shape[:1] == targets.shape
    if can_fuse and (recipe := recipe_of(logits)).weight is not None:
        options = options | {name: own[name] for name in ("reduction", "ignore_index", "label_smoothing")}
        loss = F.linear_cross_entropy(targets=targets.to(recipe.hidden.device), **recipe.operands, **options)
        losses.append(loss.to(logits.device))
    else:
        losses.append(CROSS_ENTROPY(logits, targets, **own))
    return losses[-1]
