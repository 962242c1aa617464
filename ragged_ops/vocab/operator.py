"""Any job as a differentiable function, and as an operator that compilers and tracers see as one opaque node.

An operator takes only tensors and plain values, so a job travels as a list of its tensors and a *spec* in JSON.
"""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import concrete, may_skip_dispatcher, require_memory
from ragged_ops.configs.head import HeadConfig
from ragged_ops.registry import registries
from ragged_ops.tracing import is_compiling
from ragged_ops.vocab.backward import backward
from ragged_ops.vocab.edits import Edits, Runs, TokenCounts
from ragged_ops.vocab.kernels import Kernels
from ragged_ops.vocab.logits import Logits, Rows
from ragged_ops.vocab.reduction import Job, Reduction
from ragged_ops.vocab.schedules import Driver
from ragged_ops.vocab.shard import VocabShard
from ragged_ops.vocab.support import Support

Tree = Any
"""A value in which each tensor is ("tensor", its place in a list), and each dataclass is (its class, *its fields)."""

_BASES = (Job, Logits, Rows, Edits, Runs, TokenCounts, Support, VocabShard, Reduction, Kernels, HeadConfig)
"""A spec names subclasses of these and nothing else, so loading a saved graph imports and calls no other code."""


def flatten(value: Any, tensors: list[Tensor]) -> Tree:
    """The tree of `value`. Its tensors are appended to `tensors`."""
    if isinstance(value, (str, int, float)):
        return concrete(value)
    if isinstance(value, Tensor):
        tensors.append(value)
        return "tensor", len(tensors) - 1
    if isinstance(value, torch.dtype):
        return "dtype", str(value).removeprefix("torch.")
    if isinstance(value, tuple):
        return "tuple", *[flatten(each, tensors) for each in value]
    if not hasattr(value, "__dataclass_fields__"):
        return concrete(value)
    parts = [getattr(value, field.name) for field in fields(value)]
    return type(value), *[None if each is None else flatten(each, tensors) for each in parts]


def unflatten(tree: Tree, tensors: Sequence[Any]) -> Any:
    kind, *parts = tree
    if kind == "tensor":
        return tensors[parts[0]]
    if kind == "dtype":
        return getattr(torch, parts[0])
    values = [unflatten(each, tensors) if isinstance(each, (tuple, list)) else each for each in parts]
    if kind == "tuple":
        return tuple(values)
    cls = _class_named(kind) if isinstance(kind, str) else kind
    return cls(**{field.name: value for field, value in zip(fields(cls), values, strict=True)})


def identify(kernels: Any) -> str:
    """What builds these kernels again, in any process."""
    return json.dumps([_name(type(kernels)), _name(type(kernels.config)), kernels.config.model_dump(mode="json")])


def write_spec(kernels: str, tree: Tree) -> str:
    """`kernels` comes from `identify`."""
    return json.dumps([json.loads(kernels), tree], default=_name)


write_spec._dynamo_marked_constant = True  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def read_spec(spec: str) -> tuple[Kernels, Tree]:
    (kernels, config_class, config), tree = json.loads(spec)
    return _class_named(kernels)(_class_named(config_class).model_validate(config)), tree


def _name(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _descendants(classes: Sequence[type]) -> Iterator[type]:
    for cls in classes:
        yield cls
        yield from _descendants(cls.__subclasses__()[::-1])  # of two with one name, the later has replaced the other


def _class_named(name: str, loaded: bool = False) -> Any:
    short = name.rpartition(".")[2]
    if cls := next((cls for cls in _descendants(_BASES) if cls.__name__ == short and _name(cls) == name), None):
        return cls
    if loaded:
        raise RuntimeError(f"this graph uses {name}, which is not defined here: import it before running the graph")
    registries()  # it loads the backends and the plugins
    return _class_named(name, loaded=True)


NO_SECOND_DERIVATIVE = "create_graph=True is not supported here: backend='reference' has higher derivatives"


def run(kernels: Kernels, identity: str, job: Job) -> Tensor:
    """The `data` of the job's finished state. `identity` tells an operator how to build these kernels."""
    tensors: list[Tensor] = []
    tree = flatten(job, tensors)
    if is_compiling():
        data: Tensor = torch.ops.ragged_ops.vocab_forward(write_spec(identity, tree), tensors)
    else:  # the operator's own autograd would not work under `torch.func`
        data = _Forward.apply(Call(kernels, tree, identity), *tensors)  # type: ignore[no-untyped-call]
    return data


@dataclass(frozen=True)
class Call:
    """A job without its tensors."""

    kernels: Kernels
    tree: Tree
    identity: str = ""

    def driver(self, tensors: Sequence[Tensor]) -> Driver:
        for tensor in tensors:  # FSDP may have freed a weight since forward
            require_memory("a tensor of this call", tensor)
        # The dispatcher does not resolve the tensors in a list.
        return Driver(self.kernels, unflatten(self.tree, [tensor.resolve_neg() for tensor in tensors]))

    @cached_property
    def outline(self) -> Any:
        """The job, with each tensor's place in the list instead of that tensor."""
        return unflatten(self.tree, range(sys.maxsize))

    def forward(self, tensors: Sequence[Tensor]) -> Tensor:
        with torch.no_grad():
            return self.driver(tensors).forward()

    def backward(
        self, tensors: Sequence[Tensor], data: Tensor, upstream: Tensor, needs: Sequence[bool]
    ) -> list[Tensor]:
        """The gradients of the tensors that `needs` marks, in order."""
        with torch.no_grad():
            wanted = [place is not None and needs[place] for place in self.outline.inputs]
            return backward(self.driver(tensors), data, upstream.resolve_neg(), wanted)

    def save(self, ctx: Any, tensors: Sequence[Tensor], data: Tensor) -> None:
        keep = self.outline.reduction.keeps_state
        ctx.call, ctx.transformed = self, torch._C._are_functorch_transforms_active()
        ctx.save_for_backward(data if keep else None, *tensors)


def _gradients(ctx: Any, upstream: Tensor, needs: Sequence[bool], compute: Callable[..., Any]) -> list[Tensor | None]:
    if torch.is_grad_enabled() and not ctx.transformed:  # `torch.func` asks for a graph even if it will not use it
        raise RuntimeError(NO_SECOND_DERIVATIVE)
    data, *tensors = ctx.saved_tensors
    places = ctx.call.outline.inputs
    needs = [needed and place in places for place, needed in enumerate(needs)]
    grads = iter(compute(tensors, upstream if data is None else data, upstream, needs))
    return [next(grads) if needed else None for needed in needs]


def _one_by_one(function: Any, size: int, dims: Sequence[Any], arguments: Sequence[Any]) -> list[Any]:
    """The results of a batch under `vmap`."""
    pairs = list(zip(arguments, dims, strict=True))
    return [function.apply(*(x.select(dim, i) if isinstance(dim, int) else x for x, dim in pairs)) for i in range(size)]


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, *tensors: Tensor) -> Any:
        if may_skip_dispatcher(*tensors):
            return call.forward(tensors)
        return torch.ops.ragged_ops.vocab_forward(write_spec(call.identity, call.tree), tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        inputs[0].save(ctx, inputs[1:], output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def compute(tensors: list[Tensor], data: Tensor, upstream: Tensor, needs: list[bool]) -> Any:
            return _Backward.apply(ctx.call, needs, data, upstream, *tensors)  # type: ignore[no-untyped-call]

        return None, *_gradients(ctx, upstream, ctx.needs_input_grad[1:], compute)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[Tensor, int]:
        return torch.stack(_one_by_one(_Forward, info.batch_size, in_dims, arguments)), 0


class _Backward(torch.autograd.Function):
    @staticmethod
    def forward(call: Call, needs: list[bool], data: Tensor, upstream: Tensor, *tensors: Tensor) -> Any:
        if may_skip_dispatcher(data, upstream, *tensors):
            return tuple(call.backward(tensors, data, upstream, needs))
        spec = write_spec(call.identity, call.tree)
        return tuple(torch.ops.ragged_ops.vocab_backward(spec, tensors, data, upstream, needs))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        return

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise RuntimeError(NO_SECOND_DERIVATIVE)

    @staticmethod
    def vmap(info: Any, in_dims: Sequence[Any], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        results = _one_by_one(_Backward, info.batch_size, in_dims, arguments)
        return tuple(torch.stack(each) for each in zip(*results, strict=True)), 0


def _call(spec: str) -> Call:
    return Call(*read_spec(spec))


def _forward_shape(spec: str, tensors: list[Tensor]) -> Tensor:
    job = unflatten(_call(spec).tree, tensors)
    width, dtype = job.reduction.layout(job)
    data: Tensor = job.sides[0].x.table.new_empty(job.rows, width, dtype=dtype)
    return data


def _backward_shapes(spec: str, tensors: list[Tensor], data: Tensor, upstream: Tensor, needs: list[bool]) -> Any:
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(tensors, needs, strict=True) if needed]


def _save_for_operator(ctx: Any, inputs: tuple[str, list[Tensor]], output: Tensor) -> None:
    ctx.spec = inputs[0]
    _call(ctx.spec).save(ctx, inputs[1], output)


def _differentiate_operator(ctx: Any, upstream: Tensor) -> tuple[None, list[Tensor | None]]:
    def compute(*arguments: Any) -> Any:
        return torch.ops.ragged_ops.vocab_backward(ctx.spec, *arguments)

    return None, _gradients(ctx, upstream, ctx.needs_input_grad[1], compute)


# `torch.library.custom_op` would import Dynamo, and with it Triton, on the first call.
_FORWARD, _BACKWARD = "ragged_ops::vocab_forward", "ragged_ops::vocab_backward"
torch.library.define(_FORWARD, "(str spec, Tensor[] tensors) -> Tensor")
torch.library.impl(_FORWARD, "default", lambda spec, tensors: _call(spec).forward(tensors))
torch.library.register_fake(_FORWARD, _forward_shape)
torch.library.register_autograd(_FORWARD, _differentiate_operator, setup_context=_save_for_operator)
torch.library.define(_BACKWARD, "(str spec, Tensor[] tensors, Tensor data, Tensor upstream, bool[] needs) -> Tensor[]")
torch.library.impl(_BACKWARD, "default", lambda spec, *arguments: _call(spec).backward(*arguments))
torch.library.register_fake(_BACKWARD, _backward_shapes)
