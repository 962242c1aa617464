"""TRL shuffles completions over the micro-batches of a step, and only those in one micro-batch share their prompt."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from trl.trainer import grpo_trainer, rloo_trainer

from ragged_ops.integrations._hosts import TRL, source
from ragged_ops.models.patch import Change, Installation, around, original

SEAM = "split_tensor_dict"
"""What cuts a shuffled generation into micro-batches."""
TRAINERS: dict[type, Any] = {grpo_trainer.GRPOTrainer: grpo_trainer, rloo_trainer.RLOOTrainer: rloo_trainer}
SUMS = ("grpo", "sapo", "dr_grpo", "cispo", "dapo", "vespo", "luspo")
"""GRPO's losses in which a sequence's weight does not depend on the others of its micro-batch."""


def regrouping_changes(is_shared: Callable[[], bool]) -> list[Change]:
    def prepare(kind: type, own: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        free, seam = _free_batches(trainer, kind) if is_shared() else 1, vars(TRAINERS[kind])
        with Installation((seam, {SEAM: partial(_split, seam[SEAM], free)} if free > 1 else {})):
            return own(trainer, *args, **kwargs)

    methods = {kind: original(kind, "_prepare_inputs") for kind in TRAINERS}
    for kind, own in methods.items():
        if f"{SEAM}(generation_batch" not in source(own):
            TRL.refuse(f"{kind.__name__} makes its micro-batches in another way")
    return [(kind, {"_prepare_inputs": around(own, partial(prepare, kind))}) for kind, own in methods.items()]


def _free_batches(trainer: Any, kind: type) -> int:
    """How many micro-batches in a row can exchange their sequences, with no change to any step's gradient."""
    is_stock = all(getattr(type(trainer), name) is getattr(kind, name) for name in ("compute_loss", "_compute_loss"))
    couples = (
        getattr(trainer, "loss_type", "grpo") not in SUMS
        or getattr(trainer, "top_entropy_quantile", 1) < 1
        or any(getattr(trainer, name, False) for name in ("aux_loss_enabled", "_entropy_bonus_enabled"))
    )
    fewer, more = sorted((trainer.args.gradient_accumulation_steps, trainer.args.steps_per_generation))
    return 1 if couples or not is_stock or more % fewer else int(fewer)


def _split(theirs: Callable[..., Any], free: int, batch: dict[str, Any], count: int) -> Any:
    if any(batch.get(name) is not None for name in ("images", "pixel_values")):
        return theirs(batch, count)
    _, prompts = batch["prompt_ids"].cpu().unique(dim=0, return_inverse=True)
    steps = torch.arange(len(prompts)) // (len(prompts) // count * free)
    order = (steps * len(prompts) + prompts).argsort(stable=True).tolist()

    def in_order(values: Any) -> Any:
        if isinstance(values, Tensor):
            return values[order] if values.ndim else values
        return values and [values[index] for index in order]

    return theirs({name: in_order(values) for name, values in batch.items()}, count)
