"""The forward that verl's engine calls: the model's own, with its logits deferred and then scored."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn
from verl.models.transformers import dense_common, monkey_patch

from ragged_ops import functional as F
from ragged_ops.integrations._hosts import VERL
from ragged_ops.models.deferred import recipe_of
from ragged_ops.models.output_layer import OutputLayer, logits_in
from ragged_ops.models.patch import Installation, original
from ragged_ops.models.profile import profile_of

IGNORED = -100
PASSED_ON = ("cache", "past_key_values", "hidden_states", "attentions")
SEAM = "patch_forward_with_backends"
THEIR_FORWARDS = ("forward_with_torch_backend", "forward_with_triton_backend")
KEYWORDS = {
    "input_ids", "attention_mask", "position_ids", "past_key_values", "inputs_embeds", "labels", "use_cache",
    "output_attentions", "output_hidden_states", "return_dict", "cache_position", "logits_to_keep",
    "temperature", "shift_labels", "self", "loss_kwargs",
}  # fmt: skip
"""Those of verl's fused forward. One more would be an instruction that ours ignores."""


def check_seam() -> None:
    """What we replace is internal to verl, so it is checked before it is changed."""
    patch = original(vars(monkey_patch), SEAM)
    if patch is None or f"{SEAM}(model" not in inspect.getsource(monkey_patch.apply_monkey_patch):
        VERL.refuse(f"apply_monkey_patch does not call {SEAM}")
    if (names := list(inspect.signature(patch).parameters)) != ["model", "use_fused_kernels", "fused_kernels_backend"]:
        VERL.refuse(f"{SEAM} takes ({', '.join(names)})")
    forward = getattr(dense_common, THEIR_FORWARDS[0], lambda: None)
    if differing := KEYWORDS ^ inspect.signature(forward).parameters.keys():
        VERL.refuse(f"its fused forward differs in the arguments {', '.join(sorted(differing))}")
    output = getattr(dense_common, "CausalLMOutputForPPO", None)
    if output is None or [field.name for field in fields(output)][-2:] != ["log_probs", "entropy"]:
        VERL.refuse("its fused forward returns other results than log_probs and entropy")


def is_fused_by_verl(model: Any) -> bool:
    return type(model).forward.__name__ in THEIR_FORWARDS


def fuse_forward(model: nn.Module, settings: dict[str, Any]) -> None:
    # verl reads the signature, to learn whether the model takes cu_seqlens.
    forward = update_wrapper(partial(_forward, model, model.forward, settings), model.forward)
    Installation((model, {"forward": forward}))


def _forward(
    model: Any,
    own: Callable[..., Any],
    settings: dict[str, Any],
    /,
    input_ids: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    shift_labels: Tensor | None = None,
    temperature: float = 1.0,
    **inputs: Any,
) -> Any:
    targets = _targets(input_ids if labels is None else labels, shift_labels, inputs.get("attention_mask"))
    inputs.pop("logits_to_keep", None)  # verl scores every row, whatever this says
    with OutputLayer(model.get_output_embeddings(), profile_of(model).say).deferring():
        outputs = own(input_ids=input_ids, **inputs | {"return_dict": True})
    recipe, options = recipe_of(logits_in(outputs)), {"temperature": temperature, **settings}
    targets = targets.to(recipe.hidden.device)
    scores = recipe.apply(F.linear_logprobs, F.logprobs, targets=targets, outputs=("entropy",), **options)
    passed_on = {name: value for name, value in outputs.items() if name in PASSED_ON}
    return dense_common.CausalLMOutputForPPO(log_probs=scores.logprobs, entropy=scores.entropy, **passed_on)


def _targets(tokens: Tensor | None, shifted: Tensor | None, mask: Any) -> Tensor:
    """Each row's next token, as verl rolls them. Rows of padding are ignored, so they cost nothing."""
    if shifted is None:
        if tokens is None:
            raise ValueError("verl's fused forward needs input_ids, labels or shift_labels")
        shifted = tokens.roll(-1, -1)
    is_padded = isinstance(mask, Tensor) and mask.shape == shifted.shape
    return shifted.masked_fill(mask == 0, IGNORED) if is_padded else shifted
