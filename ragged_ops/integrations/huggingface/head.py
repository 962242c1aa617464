"""A model's head as operands, for a caller who runs the ops directly."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ragged_ops.configs import LogProbConfig
from ragged_ops.models.deferred import recipe_of
from ragged_ops.models.output_layer import HeadError as HeadError
from ragged_ops.models.output_layer import OutputLayer, logits_in
from ragged_ops.models.profile import checking, in_evaluation
from ragged_ops.models.profile import is_checking as is_checking  # the package's stub can name only its own modules
from ragged_ops.models.recipe import Recipe


@dataclass(frozen=True)
class Head:
    """What turns the input of a model's output layer into its logits. Each member calls that layer as it is now."""

    model: nn.Module
    layer: nn.Module
    config: LogProbConfig
    _first: tuple[float, float | None]
    """The scale and the softcap that the layer alone had when `config` was recorded."""

    @property
    def weight(self) -> Tensor:
        """The layer's weight, without rows that only pad the vocabulary."""
        return self._of_unit_rows(0).operands["weight"]  # type: ignore[no-any-return]

    @property
    def bias(self) -> Tensor | None:
        return self._of_unit_rows(0).bias

    @property
    def lora(self) -> tuple[Tensor, Tensor, float] | None:
        """The ops' `lora=` for the adapters that are on, without their dropout."""
        adapter = self._of_unit_rows(self.config.model_dim or 0).lora
        return adapter and (adapter.low.T, adapter.b, 1.0)

    def operands(self, hidden: Tensor) -> dict[str, Any]:
        """Keywords with which a `linear_` function makes the model's logits of `hidden`, autocast and dropout too."""
        return self._recipe(hidden).operands

    def hidden_states(self, **inputs: Any) -> Tensor:
        """Run the model, and return its output layer's input. In some families that is not `last_hidden_state`."""
        return _run(self.model, self.layer, inputs)[0]

    def _recipe(self, hidden: Tensor) -> Recipe:
        now, config, first = _layer_alone(self.layer, hidden, self.config.vocab_size), self.config, self._first
        softcap = config.softcap and config.softcap * (now.softcap or 1) / (first[1] or 1)
        return replace(now, logit_scale=config.logit_scale * (now.logit_scale / first[0]), softcap=softcap)

    def _of_unit_rows(self, count: int) -> Recipe:
        like = next(self.layer.parameters())
        with in_evaluation(self.layer), torch.autocast(like.device.type, enabled=False):
            return self._recipe(torch.eye(count, self.config.model_dim or 0, dtype=like.dtype, device=like.device))


def verified_head(model: Any, layer: nn.Module | None = None, *, lora: bool = False) -> Head:
    """Record what a causal LM does to its logits now: its bias, scale, softcap and vocabulary.

    `layer` is the output layer, by default `model.get_output_embeddings()`. Costs one forward pass of a few tokens.
    Raises `HeadError` if the fused ops would not give what the model gives. A layer with LoRA is refused unless `lora`
    is set, by a caller that passes `Head.lora` or `Head.operands` on to the ops.
    """
    if (layer := model.get_output_embeddings() if layer is None else layer) is None:
        raise HeadError("cannot fuse this model's head: it names no output layer")
    inputs = {"input_ids": torch.ones(1, 2, dtype=torch.int64, device=model.device), "use_cache": False}
    with in_evaluation(model), checking(model), torch.enable_grad():
        hidden, logits = _run(model, layer, inputs)
        recipe = recipe_of(logits)
        if recipe.lora and not lora:
            _refuse("it has a LoRA adapter that `weight` leaves out. Pass lora=True, and lora=head.lora to the op")
        alone = _layer_alone(layer, hidden, recipe.vocab_size)
        head = Head(model, layer, recipe.config, (alone.logit_scale, alone.softcap))
        own = head._recipe(hidden)
        if not (own.shares_head_with(recipe) and torch.equal(hidden.to(recipe.hidden), recipe.hidden)):
            _refuse("it does more to its logits than project, scale and softcap them")
    return head


def _layer_alone(layer: nn.Module, hidden: Tensor, vocab_size: int) -> Recipe:
    with OutputLayer(layer, _refuse).deferring():
        return recipe_of(layer(hidden)[..., :vocab_size])  # type: ignore[no-any-return]


def _run(model: nn.Module, layer: nn.Module, inputs: dict[str, Any]) -> tuple[Tensor, Tensor]:
    """The layer's input, and the model's logits."""
    seen: list[Tensor] = []
    with layer.register_forward_pre_hook(lambda _, args: seen.append(args[0])), OutputLayer(layer, _refuse).deferring():
        logits = logits_in(model(**inputs))
    return seen[-1], logits


def _refuse(cause: str) -> None:
    raise HeadError(f"cannot fuse this model's head: {cause}")
