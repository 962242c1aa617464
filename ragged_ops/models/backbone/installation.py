"""Runs a Transformers model with our ops in its layers, and checks that at first use."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import nn

from ragged_ops.configs import OpsConfig
from ragged_ops.models.backbone.functions import Catching, Replacements
from ragged_ops.models.backbone.invariance import first_difference
from ragged_ops.models.backbone.rotary import rotary_changes
from ragged_ops.models.packing.attention import is_packing, our_attention
from ragged_ops.models.packing.check import gap_between, random_ids
from ragged_ops.models.packing.lengths import steady_length
from ragged_ops.models.packing.passes import CACHES
from ragged_ops.models.patch import Installation, by_name
from ragged_ops.models.profile import Profile, checking
from ragged_ops.registry import SelectionError

MARK, CHECKPOINT = "_ragged_ops_backbone", "_gradient_checkpointing_func"

_INSIDE: ContextVar[object] = ContextVar("inside", default=None)
"""The installation whose model is running, so that its layers do not put the ops in again."""


def install_in_backbone(model: Any, ops: OpsConfig, profile: Profile, checks_now: bool = False) -> Installation:
    """Changes nothing if the config puts no op there, or if the model has ours already."""
    if not ops.in_the_backbone() or MARK in vars(model):
        return Installation()
    with ExitStack() as on_failure:
        backbone = on_failure.enter_context(_Backbone(model, ops, profile))
        if checks_now:  # otherwise at the first pass, which must not be a pack
            backbone.check(model.base_model)
        on_failure.pop_all()
    return backbone


class _Backbone(Installation):
    def __init__(self, model: Any, ops: OpsConfig, profile: Profile) -> None:
        self._model, self._ops, self._profile = model, ops, profile
        decoder, used, self._config = model.base_model, ops.in_the_backbone(), model.config.get_text_config()
        self._replacements, self._steady_length = Replacements(ops), steady_length(self._config)
        self._attends = "attention" in used and model.is_backend_compatible()
        self._rotary = rotary_changes(model, ops, profile.say) if "rotary" in used else []
        self._is_stock = False
        takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters
        takes_positions &= not hasattr(decoder, "get_rope_index")  # which counts them itself, around images
        decode = partial(self._decode, decoder.forward) if ops.batch_invariant and takes_positions else decoder.forward
        layers = (layer for each in model.modules() if isinstance(each, nn.ModuleList) for layer in each)
        forwards = {layer: partial(self._run_layer, layer, layer.forward) for layer in layers}
        forwards[model] = partial(self._enter, decoder, model.forward)
        forwards[decoder] = partial(self._enter, decode, decode)
        changes = ((each, {"forward": update_wrapper(ours, each.forward)}) for each, ours in forwards.items())
        super().__init__(*changes, (model, {MARK: True}))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _enter(self, decoder: Callable[..., Any], own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """`decoder` runs the decoder from here. Called again from inside its own hooks, FSDP would lose its weights."""
        if _INSIDE.get() is not self and self._entries and not is_packing() and _starts_sequences(kwargs):
            self.check(decoder)
        return self._run(own, *args, **kwargs)

    def _run_layer(self, layer: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Checkpointing runs a layer again in backward: by its forward, or from a function inside that."""
        if not (layer.training and (checkpoint := vars(layer).get(CHECKPOINT))):
            return self._run(own, *args, **kwargs)
        ours = lambda function, *inputs, **options: checkpoint(partial(self._run, function), *inputs, **options)  # noqa: E731
        with Installation((layer, {CHECKPOINT: ours})):
            return self._run(own, *args, **kwargs)

    def _run(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if _INSIDE.get() is self or not self._entries:
            return own(*args, **kwargs)
        return self._outermost(not self._is_stock, own, *args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _outermost(self, with_ops: bool, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as stack:
            stack.callback(_INSIDE.reset, _INSIDE.set(self))
            if with_ops:
                stack.enter_context(Installation(*self._rotary))
                if self._attends:
                    stack.enter_context(our_attention(self._config, self._ops.settings("attention")))
                stack.enter_context(Catching(self._replacements))
            return own(*args, **kwargs)

    def _decode(self, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Count positions from each sequence's first token, as `generate` does. A plain forward counts the padding."""
        args, kwargs = by_name(own, args, kwargs)
        tokens: Any = kwargs.get("inputs_embeds") if kwargs.get("input_ids") is None else kwargs["input_ids"]
        mask: Any = kwargs.get("attention_mask")
        positions = kwargs.get("position_ids")
        if positions is None and tokens is not None and getattr(mask, "ndim", 0) == 2:
            kwargs["position_ids"] = positions = (mask.long().cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        may_change = self._steady_length < torch.inf and tokens is not None
        if may_change and (tokens.shape[1] if positions is None else positions.max() + 1) > self._steady_length:
            cause = f"past {self._steady_length} tokens its rotary depends on the longest sequence of the batch"
            raise ValueError(f"this model cannot be batch-invariant: {cause}")
        return own(*args, **kwargs)

    def check(self, decoder: Callable[..., Any]) -> None:
        faults, key = self._profile.findings(self._model).backbone_faults, self._ops.model_dump_json()
        if key not in faults:
            keeps_caches = ((each, {"gradient_checkpointing": False}) for each in self._model.modules())
            with checking(self._model, reshards=False), Installation(*keeps_caches):
                faults[key] = self._fault(decoder)
        self._is_stock = faults[key] is not None
        if self._is_stock and self._ops.batch_invariant:
            raise ValueError(f"this model cannot be batch-invariant: {faults[key]}")
        if self._is_stock:
            self._profile.say(f"this model's layers run as they are: {faults[key]}.")

    def _fault(self, decoder: Callable[..., Any]) -> str | None:
        ours, stock = (partial(self._outermost, with_ops, decoder) for with_ops in (True, False))
        ids = torch.tensor(random_ids(self._model, 3, most=21), device=self._model.device)
        own = str(self._config._attn_implementation).removeprefix("paged|")  # which would take no causal mask
        try:
            with Installation((vars(self._config), {"_attn_implementation_internal": own})):
                expected = stock(input_ids=ids[:1], use_cache=False)[0][0]
            if gap := gap_between(self._model, ours(input_ids=ids[:1], use_cache=False)[0][0], expected):
                return f"with our ops its hidden states differ by {gap:.2%} from its own"
            return first_difference(self._model, ours, ids) if self._ops.batch_invariant else None
        except (SelectionError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"its decoder fails in our check ({error!r})"


def _starts_sequences(inputs: dict[str, Any]) -> bool:
    """Whether this is no decode step. Looking for changes to a model takes too long to do at each."""
    if "max_length_q" in inputs:
        return bool(inputs["max_length_q"] > 1)
    ids, caches = inputs.get("input_ids"), [inputs[name] for name in CACHES[:2] if inputs.get(name) is not None]
    return ids is None or ids.shape[-1] > 1 or not any(cache.get_seq_length() for cache in caches)
