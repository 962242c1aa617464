"""A fused head for any model: given labels, it scores them from deferred logits."""

import inspect
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import partial, update_wrapper
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ragged_ops import functional as F
from ragged_ops.functional._options import LogProbOptions, check_options
from ragged_ops.models.deferred import recipe_of
from ragged_ops.models.output_layer import HeadError, OutputLayer, as_matmul_input, logits_in
from ragged_ops.models.patch import Installation, by_name
from ragged_ops.models.profile import profile_of
from ragged_ops.models.recipe import Recipe
from ragged_ops.models.sharding import whole
from ragged_ops.vocab.results import TokenScores

LossFunction = Callable[..., Any]
MARK = "_ragged_ops_fused"


class FusedHead(Installation):
    """The forward that `fuse_head` or `fuse_loss` put in place, until `undo()` or the end of a `with` block."""

    def __init__(self, model: Any, layer: nn.Module, ours: Callable[..., Any]) -> None:
        """Each call becomes `ours(model, forward, args, kwargs)`."""
        # The layer is marked too, since a model may be fused again through a wrapper, such as peft's.
        if MARK in vars(model) or MARK in vars(layer):
            raise HeadError("this model's head is already fused: undo that first")
        # A deep copy of the model rebinds a partial to the copy, which it would not do for a closure.
        forward = update_wrapper(partial(self._dispatch, partial(ours, model), model.forward), model.forward)
        super().__init__((model, {"forward": forward, MARK: True}), (layer, {MARK: True}))

    def _dispatch(self, ours: Callable[..., Any], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Once undone it only passes on, for a later wrapper that still holds it."""
        return ours(forward, args, kwargs) if self._entries else forward(*args, **kwargs)


def fuse_head(
    model: nn.Module,
    name: str | None = None,
    *,
    loss_fn: LossFunction | None = None,
    probe: Callable[[], Any] | None = None,
    keep_outputs: bool = False,
    **options: Any,
) -> FusedHead:
    """Make `model(..., labels=labels)` return `TokenScores`, or `loss_fn(hidden, weight, bias, labels)`.

    `name` is a glob pattern for the output layer, by default `model.get_output_embeddings()`. `options` are those of
    `functional.linear_logprobs`, or keywords for `loss_fn`. No forward pass is needed, so `probe` is never called.

    With `keep_outputs` the call returns a pair: that result, and the model's own outputs. A model whose loss has more
    terms than the cross-entropy, such as a router's, needs it.
    """
    if loss_fn is None:
        check_options(LogProbOptions, options)
    name = _find_output_layer(model, name)
    return FusedHead(model, model.get_submodule(name), partial(_forward, name, loss_fn, options, keep_outputs))


def _find_output_layer(model: nn.Module, pattern: str | None) -> str:
    """The name of the one module that `pattern` matches, whole or after a dot, or of `get_output_embeddings()`."""
    modules: dict[str, nn.Module] = dict(model.named_modules())
    if pattern is None:
        declared = getattr(model, "get_output_embeddings", lambda: None)()
        names = [name for name, module in modules.items() if module is declared]
    else:
        names = [name for name in modules if fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")]
    if not names:
        linear = [name for name, module in modules.items() if isinstance(module, nn.Linear)]
        fault = f"no module matches {pattern!r}" if pattern else "no output layer is declared: pass the layer's name"
        raise HeadError(f"{fault}; the last linear layers are {linear[-3:]}")
    if len(names) > 1:
        raise HeadError(f"{len(names)} modules match {pattern!r}, such as {names[:4]}: name only the output layer")
    return names[0]


@torch.compiler.disable(recursive=False)  # type: ignore[untyped-decorator]
def _forward(
    name: str,
    loss_fn: LossFunction | None,
    options: dict[str, Any],
    keep_outputs: bool,
    model: nn.Module,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    if kwargs.get("labels") is None and kwargs.get("shift_labels") is None:
        if "head_options" in kwargs:
            raise HeadError("head_options apply only to a fused head, in a call with labels")
        return forward(*args, **kwargs)
    _refuse_strays(forward, kwargs)
    options = options | kwargs.pop("head_options", {})
    shifted = kwargs.get("shift_labels")
    if hasattr(model, "prepare_inputs_for_generation"):
        from ragged_ops.models.packing.flattened import separate_samples

        # It keeps its labels and is told that their cross-entropy is 0, so its loss holds its other terms alone.
        args, kwargs = by_name(forward, args, kwargs | ({"labels": shifted} if shifted is not None else {}))
        separate_samples(model, kwargs, options.get("ignore_index", -100))
        labels = kwargs["labels"] if shifted is None else shifted
    else:
        labels, _ = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        labels = labels if shifted is None else shifted
    with OutputLayer(model.get_submodule(name), profile_of(model).say).deferring(_no_cross_entropy):
        outputs = forward(*args, **kwargs)
    if not keep_outputs and _holds_a_loss(outputs):
        raise HeadError(
            "the model also has a loss, such as a z-loss or a mixture of experts' aux_loss, that would be dropped: "
            "use fuse_loss, or pass keep_outputs=True to fuse_head and add it to your own"
        )
    recipe = recipe_of(logits_in(outputs))
    labels = labels.to(recipe.hidden.device)
    if virtual := _virtual_tokens(model, recipe.hidden, labels):
        labels = nn.functional.pad(labels, (virtual, 0), value=options.get("ignore_index", -100))
    if loss_fn:
        given = {"shifted": shifted is not None or None, "num_items_in_batch": kwargs.get("num_items_in_batch")}
        options |= {key: value for key, value in given.items() if value is not None}
        result = _own_loss(loss_fn, recipe, labels, options)
    else:
        result = _scores(recipe, labels, shifted is not None, options)
    result = _Scores(vars(result)) if isinstance(result, TokenScores) else result
    return (result, outputs) if keep_outputs else result


def _refuse_strays(forward: Callable[..., Any], kwargs: dict[str, Any]) -> None:
    if kwargs.get("fused_lm_head"):
        raise HeadError(
            "TRL's trainers ask for their own fused head, and cannot use that of fuse_head: "
            "undo it, and call ragged_ops.integrations.trl.install() instead"
        )
    # Transformers' models swallow any keyword.
    options = LogProbOptions.__annotations__.keys() - inspect.signature(forward).parameters.keys()
    if strays := sorted(kwargs.keys() & options):
        raise HeadError(f"{strays[0]} is an option of the head: pass head_options={{{strays[0]!r}: ...}}")


def _no_cross_entropy(logits: Tensor, targets: Tensor, reduction: str, **_: object) -> Tensor:
    return torch.zeros(targets.shape if reduction == "none" else (), device=logits.device)


def _scores(recipe: Recipe, labels: Tensor, aligned: bool, options: dict[str, Any]) -> Any:
    if labels.shape != recipe.hidden.shape[:-1]:
        rows = list(recipe.hidden.shape[:-1])
        raise ValueError(f"labels must have shape {rows}, as the logits' rows do, not {list(labels.shape)}")
    if not aligned:
        recipe, labels = recipe.rows(lambda rows: rows[..., :-1, :]), labels[..., 1:]
    return recipe.apply(F.linear_logprobs, F.logprobs, targets=labels, **options)


def _own_loss(loss_fn: LossFunction, recipe: Recipe, labels: Tensor, options: dict[str, Any]) -> Any:
    if recipe.weight is None:
        raise HeadError("loss_fn needs a weight, but this model made real logits: the log names the step")
    options = recipe.operands | options
    operands = (options.pop(name) for name in ("hidden", "weight", "bias"))
    result = loss_fn(*(each if each is None else whole(as_matmul_input(each)) for each in operands), labels, **options)
    if hiding := [x for x in tree_leaves(result) if not isinstance(x, Tensor | TokenScores | str | int | float | None)]:
        raise TypeError(f"loss_fn must return tensors, in tuples, lists or dicts, not {type(hiding[0]).__name__}")
    return result


def _virtual_tokens(model: nn.Module, hidden: Tensor, labels: Tensor) -> int:
    """How many rows peft's prompt tuning put before those of the labels."""
    count: int = getattr(getattr(model, "active_peft_config", None), "num_virtual_tokens", 0)
    return count if count and hidden.shape[-2] == count + labels.shape[-1] else 0


def _holds_a_loss(output: Any) -> bool:
    """Whether a model's outputs include a single number that could be trained on."""
    parts = dict(output) if isinstance(output, Mapping) else getattr(output, "__dict__", output)
    return any(isinstance(x, Tensor) and x.requires_grad and x.numel() == 1 for x in tree_leaves(parts))


class _Scores(dict[str, Any], TokenScores):
    """Also a dict of its fields: DeepSpeed and Accelerate look for a model's tensors only in built-in containers."""

    __setattr__ = dict.__setitem__

    def __getattribute__(self, name: str) -> Any:
        return self[name] if name in self else super().__getattribute__(name)
