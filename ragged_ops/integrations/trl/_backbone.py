"""A config's ops in the layers of a trainer's models, and the metrics that show what fixed bits are for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from trl.trainer import base_trainer, dpo_trainer, grpo_trainer, kto_trainer

from ragged_ops.configs import OpsConfig
from ragged_ops.integrations.trl._generation import DRAWS
from ragged_ops.models.backbone.installation import install_in_backbone
from ragged_ops.models.patch import Change, Installation, around
from ragged_ops.models.profile import profile_of
from ragged_ops.models.sharding import transformer_in

FIRST_PASSES = {
    base_trainer._BaseTrainer: ("training_step", "evaluation_loop"),
    dpo_trainer.DPOTrainer: ("compute_ref_log_probs",),
    kto_trainer.KTOTrainer: ("compute_ref_log_probs",),
}
"""The methods in which a trainer may first run a model."""


def backbone_changes(ops: OpsConfig, models: Installation) -> list[Change]:
    """`models` comes to include the change to each model, which must last through backward."""
    with_layers, grpo = partial(_with_layers, ops, models), grpo_trainer.GRPOTrainer
    wrappers: list[Any] = [(kind, name, with_layers) for kind, names in FIRST_PASSES.items() for name in names]
    if ops.batch_invariant:
        wrappers += [(grpo, "_generate_single_turn", _with_logprobs), (grpo, "_compute_loss", _with_ratios)]
    return [(kind, {name: around(getattr(kind, name), ours)}) for kind, name, ours in wrappers]


def _with_layers(ops: OpsConfig, models: Installation, own: Any, trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    for model in (trainer.model, getattr(trainer, "ref_model", None)):
        inner = model and transformer_in(model)
        if inner and (installation := install_in_backbone(inner, ops, profile_of(inner))):
            models.including(installation)
    return own(trainer, *args, **kwargs)


def _with_logprobs(own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """TRL keeps a sampler's log-probs beside its completions if it is given them, as it is by vLLM."""
    draws: list[Any] = []
    token = DRAWS.set(draws)
    try:
        completions, logprobs, *rest = own(*args, **kwargs)
    finally:
        DRAWS.reset(token)
    if len(draws) == 1:
        logprobs = [row[: len(ids)] for row, ids in zip(draws[0].tolist(), completions, strict=True)]
    return completions, logprobs, *rest


def _with_ratios(own: Callable[..., Any], trainer: Any, model: Any, inputs: dict[str, Any]) -> Any:
    score, trained = trainer._get_per_token_logps_and_entropies, []

    def keep(*args: Any, **kwargs: Any) -> Any:
        scores = score(*args, **kwargs)
        trained.append(scores[0].detach())
        return scores

    with Installation((vars(trainer), {"_get_per_token_logps_and_entropies": keep})):
        result = own(trainer, model, inputs)
    if trained and "sampling_per_token_logps" in inputs and not trainer.use_vllm:
        drawn = inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0
        ratios = (trained[0].double() - inputs["sampling_per_token_logps"])[drawn].exp()
        extremes = trainer.accelerator.gather(torch.stack(ratios.aminmax()) if len(ratios) else ratios.new_ones(2))
        metrics = trainer._metrics["train" if trainer.model.training else "eval"]
        metrics["sampling/importance_sampling_ratio/min"].append(extremes.min().item())
        metrics["sampling/importance_sampling_ratio/max"].append(extremes.max().item())
    return result
