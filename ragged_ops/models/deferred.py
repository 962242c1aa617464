"""Deferred logits: a tensor that records the steps which made it, and has no numbers until something needs them.

Steps are recorded below autograd, so the graph is the model's own. `recipe_of` turns them into the operands of our ops.
Whatever else reads the tensor replays them on real logits and goes on, so its result is right too.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from ragged_ops.models.recipe import STEPS, Recipe, extended
from ragged_ops.models.sharding import is_of_an_engine, sharded_like, whole

READERS = {"numpy", "tolist", "data_ptr", "untyped_storage", "__reduce_ex__", "__deepcopy__", "__dlpack__"}
STALE = "the head's weight or input has changed since these logits were deferred: read them before that step"


class Recording:
    """The deferred tensors of one call. They may be views of each other, so they become real together."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say, self.count = say, 0
        self.pending: WeakValueDictionary[int, _Step] = WeakValueDictionary()
        self.is_bypassed = False
        """Whether an op has taken a recipe, so that its gradient will not pass through these tensors."""
        self.engine_hooks: list[Callable[..., Any]] | None = None
        """None until a training engine has put a hook or a node of its own on one of them."""

    def linear(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _Linear.apply(self, hidden, weight, bias)  # type: ignore[no-untyped-call, no-any-return]

    def add(self, step: "_Step", device: torch.device) -> "Deferred":
        self.count += 1
        self.pending[self.count], like = step, step.like
        layout = like.shape, like.stride(), like.storage_offset()
        deferred: Deferred = Tensor._make_wrapper_subclass(Deferred, *layout, dtype=like.dtype, device=device)
        deferred.step = step
        return deferred

    def make_real(self, cause: str) -> None:
        if self.pending:
            self.say(f"the step {cause} needs the real logits, which cost memory.")
        for number in list(self.pending):  # oldest first, and each is freed once nothing is left to read it
            if step := self.pending.get(number):
                with torch.no_grad():
                    arguments = (each.values if isinstance(each, _Step) else each for each in step.arguments)
                    step.values, step.arguments = step.operator(*arguments, **step.options), ()
                del self.pending[number]


@dataclass(eq=False)
class _Step:
    """Apart from its tensor, since autograd saves some results, and a tensor's inputs would then keep it alive."""

    recording: Recording
    operator: Any
    arguments: tuple[Any, ...]
    like: Tensor
    """The result, on the meta device."""
    options: dict[str, Any] = field(default_factory=dict)
    values: Tensor | None = None
    obstacle: str | None = None
    """What acts on the gradient here, which an op would bypass."""
    is_detached: bool = False

    def recipe(self) -> Recipe | None:
        """None once the logits are real."""
        if self.obstacle:
            self.recording.make_real(self.obstacle)
        arguments: list[Any] = [each.recipe() if isinstance(each, _Step) else each for each in self.arguments]
        if self.values is not None:
            return None
        if isinstance(self.operator, _Projection):
            recipe: Recipe | None = Recipe(*self.operator.unchanged(*arguments))
        else:
            recipe = None if "alpha" in self.options else extended(self.operator, arguments, self.like)
        if recipe is None:
            self.recording.make_real(self.operator.overloadpacket.__name__)
        elif self.is_detached and torch.is_grad_enabled():
            return recipe.rows(Tensor.detach).columns(Tensor.detach)
        return recipe


class Deferred(Tensor):
    step: _Step

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For what reaches for the numbers, or for the gradient, without an operator."""
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if name in READERS:
                return func(args[0]._real(name), *args[1:], **kwargs)
            if name in ("register_hook", "retain_grad"):
                args[0]._watch_gradient(name, *args[1:])
            for each in args[1] if func is torch.autograd.grad else ():
                if isinstance(each, Deferred):
                    each._watch_gradient("autograd.grad")
            return func(*args, **kwargs)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:  # inference mode leaves this to us
            return result
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        first = next(each for each in tensors if isinstance(each, Deferred))
        # A detached copy after the loss is for a log, which may be read when the weight has long since changed.
        is_logged = first.step.recording.is_bypassed and first.grad_fn is None and name in ("clone", "_to_copy")
        is_one_logit = name == "select" and first.ndim == 1
        is_step = name in STEPS and not (is_logged or is_one_logit or {"out", "rounding_mode"} & kwargs.keys())
        if is_step and all(map(first._can_wait_with, tensors)):
            return first._followed_by(func, args, kwargs)
        real_args, real_kwargs = tree_map_only(Deferred, lambda each: each._real(name), (args, kwargs))
        result = func(*real_args, **real_kwargs)
        if torch.Tag.inplace_view in func.tags:  # such as squeeze_, which changes the shape that this tensor shows
            with no_dispatch():
                func(*args, **kwargs)
        return result

    def _can_wait_with(self, other: Tensor) -> bool:
        if isinstance(other, Deferred):
            return other.step.values is None and other.step.recording is self.step.recording
        return other.numel() <= self.step.like.shape[-1:].numel() and not other.requires_grad

    def _followed_by(self, operator: Any, args: tuple[Any, ...], options: dict[str, Any]) -> "Deferred":
        likes = tree_map_only(Tensor, lambda each: each.step.like if type(each) is Deferred else each.to("meta"), args)
        like = operator(*likes, **options | ({"device": "meta"} if "device" in options else {}))
        # A copy of any other tensor, since the model may change that before the step is used.
        kept = tree_map_only(Tensor, lambda each: each._used() if type(each) is Deferred else each.clone(), args)
        recording = self.step.recording
        return recording.add(_Step(recording, operator, kept, like, options), options.get("device") or self.device)

    def _used(self) -> _Step:
        """The step, once it knows what autograd has made of this tensor."""
        step, node = self.step, self.grad_fn
        step.is_detached = node is None
        if node is None and self.requires_grad:
            step.obstacle = "requires_grad_"
        elif isinstance(node, BackwardCFunction) and (function := node._forward_cls) is not _Linear:
            if is_of_an_engine(function):
                node.set_materialize_grads(False)  # or it would make zeros as large as the logits
                step.recording.engine_hooks = step.recording.engine_hooks or []
            else:
                step.obstacle = function.__name__
        return step

    def _real(self, cause: str) -> Any:
        if self.step.values is None:
            self.step.recording.make_real(cause)
        return self.step.values

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)}, {self.dtype})" if self.step.values is None else repr(self.step.values)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        self._real("data").copy_(values.detach())

    def _watch_gradient(self, method: str, *hook: Callable[..., Any]) -> None:
        recording = self.step.recording
        if hook and is_of_an_engine(hook[0]):
            recording.engine_hooks = [*(recording.engine_hooks or ()), *hook]
        elif recording.is_bypassed:
            raise RuntimeError(f"the fused loss sends no gradient through these logits, so {method} would miss it")
        else:
            self.step.obstacle = method


@torch.compiler.disable  # type: ignore[untyped-decorator]
def recipe_of(logits: Tensor) -> Recipe:
    """What our ops should read in place of any logits, with their gradient."""
    recipe = logits._used().recipe() if isinstance(logits, Deferred) else None
    if recipe is None or not isinstance(logits, Deferred):
        return Recipe(logits.view_as(logits))
    recording = logits.step.recording
    recording.is_bypassed = logits.requires_grad
    if recording.engine_hooks is None or not logits.requires_grad:
        return recipe

    def hooked(operand: Tensor) -> Tensor:
        """DeepSpeed's hook scales the gradient of a model's outputs, which these operands now are."""
        operand = operand.view_as(operand)
        for hook in recording.engine_hooks or () if operand.requires_grad else ():
            operand.register_hook(hook)
        return operand

    recipe = recipe.rows(hooked).columns(hooked)
    return replace(recipe, hidden=_Visit.apply(recipe.hidden, logits))  # type: ignore[no-untyped-call]


class _Visit(torch.autograd.Function):
    """Leads backward through the deferred logits with no gradient, so that an engine gathers its weights in time."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, logits: Tensor) -> Tensor:
        return hidden.view_as(hidden)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class _Projection:
    """The first step. It may be replayed long after the forward, so it checks that the weight is still the same."""

    def __init__(self, *operands: Tensor | None) -> None:
        self._versions, self._samples = _versions(operands), _samples(operands[1:])

    def unchanged(self, *operands: Any) -> tuple[Any, ...]:
        if _versions(operands) != self._versions:
            raise RuntimeError(STALE)
        return operands

    def __call__(self, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        pairs = zip(_samples(self.unchanged(hidden, weight, bias)[1:]), self._samples, strict=True)
        if not all(torch.allclose(*pair, 0, 0, equal_nan=True) for pair in pairs):
            raise RuntimeError(STALE)
        with torch.autocast(hidden.device.type, enabled=False):
            # This runs below autograd, where PyTorch 2.10 cannot gather a tensor that requires a gradient.
            weight, bias = whole(weight.detach()), None if bias is None else whole(bias.detach()).to(hidden.dtype)
            return torch._C._nn.linear(hidden, weight, bias)


def _versions(tensors: tuple[Tensor | None, ...]) -> list[int]:
    return [each._version for each in tensors if each is not None and not each.is_inference()]


def _samples(parameters: tuple[Tensor | None, ...]) -> list[Tensor]:
    """A few rows of each, since an optimizer that writes through `.data` leaves no version behind."""
    plain = (each.detach() for each in parameters if each is not None and not hasattr(each, "device_mesh"))
    return [each[:: len(each) // 16 + 1].clone() for each in plain]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, recording: Recording, hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(hidden, weight, bias)
        like = torch.empty(*hidden.shape[:-1], weight.shape[0], dtype=hidden.dtype, device="meta")
        operands = hidden, weight, bias
        return recording.add(_Step(recording, _Projection(*operands), operands, like), hidden.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        (hidden, weight, bias), needs = ctx.saved_tensors, ctx.needs_input_grad
        rows = gradient.reshape(-1, gradient.shape[-1])
        return (
            None,
            gradient @ whole(weight) if needs[1] else None,
            sharded_like(weight, rows.T @ hidden.reshape(-1, hidden.shape[-1])) if needs[2] else None,
            sharded_like(bias, rows.sum(0)) if needs[3] else None,
        )
