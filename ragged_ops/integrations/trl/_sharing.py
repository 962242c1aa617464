"""Shared prefixes in the passes of GRPO, RLOO and DPO. TRL's own head and losses then see the usual padded rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn
from trl.trainer import dpo_trainer, grpo_trainer, rloo_trainer, utils

from ragged_ops.integrations._hosts import TRL, source
from ragged_ops.integrations.trl._regrouping import regrouping_changes
from ragged_ops.models.packing.attention import Unpackable
from ragged_ops.models.packing.packs import Pack
from ragged_ops.models.padded import packed_decoder
from ragged_ops.models.patch import Change, around, original
from ragged_ops.models.profile import Profile
from ragged_ops.models.sharding import unwrapped

METHODS: dict[type, tuple[str, ...]] = {
    grpo_trainer.GRPOTrainer: ("_get_per_token_logps_and_entropies",),
    rloo_trainer.RLOOTrainer: ("_get_per_token_logps_and_entropies",),
    dpo_trainer.DPOTrainer: ("_compute_loss", "compute_ref_log_probs"),
}
"""Those that run the policy or the reference."""


def sharing_changes() -> list[Change]:
    if "backbone_outputs = getattr(self, backbone_attr)(" not in source(utils.add_fused_lm_head):
        TRL.refuse("its fused head runs the model in another way")
    for trainer, names in METHODS.items():
        for name in names:
            if "fused_lm_head=True" not in source(original(trainer, name)):
                TRL.refuse(f"{trainer.__name__}.{name} does not call its fused head")
    sharing = _Sharing()
    return regrouping_changes(lambda: not sharing.was_declined) + [
        (trainer, {name: around(original(trainer, name), sharing.within) for name in names})
        for trainer, names in METHODS.items()
    ]


def _claim_head(model: Any) -> None:
    """Have ZeRO-3 gather the head for the model's backward, since TRL reads its weight without calling it.

    ZeRO-3 learns that only from a read of a weight that is absent, and the checks teach it to fetch that weight early.
    """
    for parameter in model.get_output_embeddings().parameters():
        if hasattr(parameter, "ds_id"):
            from deepspeed.runtime.zero import register_external_parameter

            register_external_parameter(getattr(model, "get_base_model", lambda: model)(), parameter)


class _Sharing:
    def __init__(self) -> None:
        self.was_declined, self._reported, self._say = False, False, Profile().say

    def within(self, own: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            for model in {unwrapped(each) for each in (trainer.model, trainer.ref_model) if each is not None}:
                stack.enter_context(self._calls_of(model))
            return own(trainer, *args, **kwargs)

    @contextmanager
    def _calls_of(self, model: nn.Module) -> Iterator[None]:
        call = ExitStack()
        _claim_head(model)

        def enter(_: nn.Module, __: object, inputs: dict[str, Any]) -> None:
            try:
                if inputs.get("fused_lm_head") and (pack := call.enter_context(packed_decoder(model, inputs))):
                    self._report(pack)
            except Unpackable as obstacle:
                self.was_declined |= torch.is_grad_enabled()
                self._say(f"share_prefixes: {obstacle}. Running TRL's own padded batch.")

        entering = model.register_forward_pre_hook(torch.compiler.disable(enter), prepend=True, with_kwargs=True)
        with entering, model.register_forward_hook(lambda *_: call.close()), call:
            yield

    def _report(self, pack: Pack) -> None:
        self.was_declined &= not torch.is_grad_enabled()
        if self._reported or not torch.is_grad_enabled():
            return
        self._reported, tokens = True, sum(map(len, pack.paths))
        saved = 1 - len(pack.ids) / tokens
        advice = " Only completions in one micro-batch share their prompt: a larger one shares more."
        self._say(
            f"share_prefixes: the first training pass ran {len(pack.ids):,} of its {tokens:,} tokens, "
            f"and saved {saved:.0%}.{advice if saved < 0.25 else ''}"
        )
