"""A fused head for any model: given labels, its output layer scores them and makes no logits."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from ragged_ops import functional as F
from ragged_ops.configs import LogProbConfig
from ragged_ops.functional._head import OPTIONS, check_options
from ragged_ops.integrations._autocast import as_matmul_input
from ragged_ops.integrations.huggingface._output_layer import find_output_layer, logits_in, measured_config
from ragged_ops.integrations.huggingface.head import HeadError
from ragged_ops.vocab.scores import TokenScores

LossFunction = Callable[..., Any]


def fuse_head(
    model: nn.Module,
    name: str | None = None,
    *,
    loss_fn: LossFunction | None = None,
    probe: Callable[[], Any] | None = None,
    keep_outputs: bool = False,
    **options: Any,
) -> "FusedHead":
    """Make `model(..., labels=labels)` return `TokenScores`, or `loss_fn(hidden, weight, bias, labels)`.

    `name` is a glob pattern for the output layer, by default `model.get_output_embeddings()`. The layer is checked by
    `verified_head`, on a few token ids or by `probe()`, a short forward pass. `options` are those of
    `functional.linear_logprobs`, or keywords for `loss_fn`. Raises `HeadError` if the results could be wrong.

    With `keep_outputs` the call returns a pair: that result, and the model's own outputs, whose logits have no rows.
    A model that returns a loss of its own, such as a router's, needs it.
    """
    name = find_output_layer(model, name)
    layer = model.get_submodule(name)
    if FusedHead.MARK in vars(layer):
        raise HeadError("this model's head is already fused: undo that first")
    config = measured_config(model, layer, probe)
    measured = config.model_dump(include={"logit_scale", "softcap"}, exclude_defaults=True)
    if loss_fn is None:
        check_options(LogProbConfig, options)
    else:
        try:
            inspect.signature(loss_fn).bind("hidden", "weight", "bias", "labels", **measured | options)
        except TypeError as error:
            keywords = "".join(f", {key}={value!r}" for key, value in (measured | options).items())
            raise HeadError(f"this head needs loss_fn(hidden, weight, bias, labels{keywords}): {error}") from None
    return FusedHead(model, name, config.vocab_size, loss_fn, measured | options, keep_outputs)


@dataclass
class _Call:
    """One forward pass with labels."""

    labels: Tensor
    aligned: bool
    options: dict[str, Any]
    results: list[Any]


class FusedHead:
    """The forwards that `fuse_head` put in place, until `undo()` or the end of a `with` block.

    FSDP2 and ZeRO-3 gather a weight around its layer's forward, and again when backward reaches that layer's output.
    So the work is done in that forward, and the layer returns logits with no rows, which pass through the rest of the
    model and its hooks. Autograd is made to visit them on its way from the results back to the weight.
    """

    MARK = "_ragged_ops_fused"

    def __init__(
        self,
        model: nn.Module,
        name: str,
        vocab_size: int,
        loss_fn: LossFunction | None,
        options: dict[str, Any],
        keep_outputs: bool,
    ) -> None:
        self._model, self._name, self._layer = model, name, model.get_submodule(name)
        self._vocab_size, self._loss_fn, self._options = vocab_size, loss_fn, options
        self._keep_outputs, self._verified_shapes = keep_outputs, self._shapes()
        self._call: _Call | None = None
        self._replaced: list[tuple[nn.Module, Any, Any]] = []
        for module, forward in ((model, self._model_forward), (self._layer, self._layer_forward)):
            # A deep copy of the model rebinds a partial to the copy, which it would not do for a closure.
            ours = update_wrapper(partial(forward, module.forward), module.forward)
            self._replaced.append((module, vars(module).get("forward"), ours))
            vars(module)["forward"] = ours
        vars(self._layer)[self.MARK] = True

    def undo(self) -> None:
        for module, earlier, ours in self._replaced:
            vars(module).pop(self.MARK, None)
            if vars(module).get("forward") is ours:  # otherwise another wrapper holds ours, which now only passes on
                del module.forward
                vars(module).update({"forward": earlier} if earlier else {})
        self._replaced = []

    def __enter__(self) -> "FusedHead":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        parameters = self._model.get_submodule(self._name).named_parameters()
        return {name: tuple(getattr(each, "ds_shape", each.shape)) for name, each in parameters}  # ZeRO-3's are empty

    def _model_forward(self, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if not self._replaced or (kwargs.get("labels") is None and kwargs.get("shift_labels") is None):
            if "head_options" in kwargs:
                raise HeadError("head_options apply only to a fused head, in a call with labels")
            return forward(*args, **kwargs)
        # Transformers' models swallow any keyword.
        if strays := sorted(kwargs.keys() & set(OPTIONS[LogProbConfig]) - inspect.signature(forward).parameters.keys()):
            raise HeadError(f"{strays[0]} is an option of the head: pass head_options={{{strays[0]!r}: ...}}")
        if self._model.get_submodule(self._name) is not self._layer or self._shapes() != self._verified_shapes:
            raise HeadError(f"{self._name} was resized, replaced or given an adapter after it was fused")
        labels, shifted = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        options = self._options | kwargs.pop("head_options", {})
        if self._loss_fn and shifted is not None:
            options["shifted"] = True
        if self._loss_fn and kwargs.get("num_items_in_batch") is not None:
            options["num_items_in_batch"] = kwargs["num_items_in_batch"]
        call = self._call = _Call(labels if shifted is None else shifted, shifted is not None, options, [])
        try:
            outputs = forward(*args, **kwargs)
        finally:
            self._call = None
        if len(call.results) != 1:
            raise HeadError(f"the model's forward called its output layer {len(call.results)} times")
        if not self._keep_outputs and _holds_a_loss(outputs):
            raise HeadError(
                "the model also returns a loss, such as a mixture of experts' aux_loss, that would be dropped: "
                "pass keep_outputs=True to fuse_head, and add it to your own"
            )
        if (no_logits := logits_in(outputs)).numel():
            raise HeadError("the model did not return what its output layer made as its logits")
        zero = no_logits.sum()
        result = tree_map_only(Tensor, lambda x: x + zero.to(x) if x.requires_grad else x, _opened(call.results[0]))
        result = _Scores(result) if isinstance(call.results[0], TokenScores) else result
        return (result, outputs) if self._keep_outputs else result

    def _layer_forward(self, forward: Callable[..., Any], hidden: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        call = self._call
        if call is None:
            return forward(hidden, *args, **kwargs)
        result = self._compute(call, hidden)
        call.results.append(result)
        shape = (*hidden.shape[:-2], 0, self._verified_shapes["weight"][0])
        leaves = tree_leaves(_opened(result))
        if hiding := [x for x in leaves if not isinstance(x, Tensor | str | int | float | None)]:
            raise TypeError(f"loss_fn must return tensors, in tuples, lists or dicts, not {type(hiding[0]).__name__}")
        differentiable = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
        no_logits = _Dependent.apply(shape, hidden.dtype, hidden.device, *differentiable)  # type: ignore[no-untyped-call]
        if mesh := getattr(hidden, "device_mesh", None):  # tensor parallelism's hook expects a DTensor back
            return type(hidden).from_local(no_logits, mesh)  # type: ignore[attr-defined]
        return no_logits

    def _compute(self, call: _Call, hidden: Tensor) -> Any:
        labels = call.labels.to(hidden.device)
        weight, bias = (self._unpadded(getattr(self._layer, name, None)) for name in ("weight", "bias"))
        if self._loss_fn:
            return self._loss_fn(*map(_whole, (hidden, weight, bias)), labels, **call.options)
        if labels.shape != hidden.shape[:-1]:
            rows = list(hidden.shape[:-1])
            raise ValueError(f"labels must have shape {rows}, as the output layer's rows do, not {list(labels.shape)}")
        if not call.aligned:
            hidden, labels = hidden[..., :-1, :], labels[..., 1:]
        return F.linear_logprobs(as_matmul_input(hidden), as_matmul_input(weight), labels, bias, **call.options)

    def _unpadded(self, parameter: Any) -> Any:
        return parameter if parameter is None or len(parameter) == self._vocab_size else parameter[: self._vocab_size]


def _opened(result: Any) -> Any:
    return vars(result) if isinstance(result, TokenScores) else result


def _holds_a_loss(output: Any) -> bool:
    """Whether a model's outputs include a single number that could be trained on."""
    parts = dict(output) if isinstance(output, Mapping) else getattr(output, "__dict__", output)
    return any(isinstance(x, Tensor) and x.requires_grad and x.numel() == 1 for x in tree_leaves(parts))


def _whole(tensor: Any) -> Any:
    return tensor.full_tensor() if hasattr(tensor, "device_mesh") else tensor


class _Dependent(torch.autograd.Function):
    """An empty tensor that backward must pass before it reaches `sources`, and that adds nothing to their gradients."""

    @staticmethod
    def forward(ctx: Any, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device, *sources: Tensor) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Scores(dict[str, Any], TokenScores):
    """Also a dict of its fields: DeepSpeed and Accelerate look for a model's tensors only in built-in containers."""

    __setattr__ = dict.__setitem__

    def __getattribute__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)
