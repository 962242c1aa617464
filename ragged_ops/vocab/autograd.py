"""A job as a differentiable PyTorch operator, which `torch.compile` sees as one opaque node."""

from ast import literal_eval
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import may_skip_dispatcher
from ragged_ops.vocab.divergence import COLUMNS
from ragged_ops.vocab.driver import Driver
from ragged_ops.vocab.job import Job
from ragged_ops.vocab.kernels import Kernels
from ragged_ops.vocab.logits import Logits, Rows
from ragged_ops.vocab.parallel import VocabShard
from ragged_ops.vocab.stats import state_dtype
from ragged_ops.vocab.support import Support

# An operator takes only tensors, numbers and strings, so a job crosses it flattened, and its kernels by name.
KERNELS: dict[str, Kernels] = {}
PER_SIDE = 7
"""x, weight and bias, which are differentiable, then four tensors that are not."""

_ROUNDINGS = (None, torch.bfloat16, torch.float16)


def run(kernels: Kernels, name: str, job: Job) -> Tensor:
    """The `data` of the job's finished state. `name` is the kernels' key in `KERNELS`."""
    if may_skip_dispatcher(*_tensors(job)):
        return Driver(kernels, job).forward()  # the dispatcher would double the cost of a small call
    spec, temperatures, tensors = flatten(name, job)
    # Dynamo refuses a Function that is given one tensor twice, as KL is when both sides share a head or a mask.
    tensors = [
        tensor.view_as(tensor) if tensor is not None and any(tensor is other for other in tensors[:place]) else tensor
        for place, tensor in enumerate(tensors)
    ]
    # Unembed's backward does not read its result, which the caller may then edit or free.
    data: Tensor = _Pass.apply(spec, temperatures, job.kind != "unembed", *tensors)  # type: ignore[no-untyped-call]
    return data


def concrete(value: Any) -> Any:
    """While compiling: a number, or nested tuples of them, with each symbol fixed to its present value."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    if isinstance(value, tuple):
        return tuple(concrete(each) for each in value)
    return guard_scalar(value) if isinstance(value, (int, float)) else value


def _tensors(job: Job) -> list[Tensor | None]:
    tensors: list[Tensor | None] = []
    for side in job.sides:
        mask = (None, None) if side.mask is None else (side.mask.table, side.mask.index)
        per_row = side.temperature if isinstance(side.temperature, Tensor) else None
        tensors += [side.x.table, side.weight, side.bias, side.x.index, *mask, per_row]
    support = (None, None, None) if job.support is None else (job.support.ids, job.support.offsets, job.support.index)
    return [*tensors, job.targets, job.score_ids, *support]


def flatten(name: str, job: Job) -> tuple[str, list[float], list[Tensor | None]]:
    temperatures = [1.0 if isinstance(side.temperature, Tensor) else side.temperature for side in job.sides]
    spec = (
        name,
        tuple((side.scale, side.softcap, _ROUNDINGS.index(side.rounding)) for side in job.sides),
        None if job.shard is None else job.shard.plain(),
        (job.kind, job.vocab_size, job.ignore_index, job.outputs, job.top_k, job.gather),
    )
    return f"{concrete(spec) if torch.compiler.is_compiling() else spec}", temperatures, _tensors(job)


_parse = lru_cache(maxsize=256)(literal_eval)


def _unflatten(spec: str, temperatures: list[float], tensors: list[Any]) -> tuple[Kernels, Job]:
    name, heads, shard, (kind, vocab_size, ignore_index, outputs, top_k, gather) = _parse(spec)
    tensors = [tensor if tensor is None else tensor.resolve_neg() for tensor in tensors]  # the dispatcher skips these
    sides = []
    for number, (scale, softcap, rounding) in enumerate(heads):
        x, weight, bias, index, mask, mask_index, per_row = tensors[number * PER_SIDE : (number + 1) * PER_SIDE]
        temperature = temperatures[number] if per_row is None else per_row
        banned = None if mask is None else Rows(mask, mask_index)
        sides.append(Logits(Rows(x, index), weight, bias, banned, temperature, scale, softcap, _ROUNDINGS[rounding]))
    targets, score_ids, *kept = tensors[len(heads) * PER_SIDE :]
    support = None if kept[0] is None else Support(*kept)
    shard = shard and VocabShard(*shard)
    job = Job(kind, tuple(sides), vocab_size, shard, support, targets, ignore_index, score_ids, outputs, top_k, gather)
    return KERNELS[name], job


def _differentiable(values: Any, sides: int) -> list[Any]:
    """Out of one value for each flattened tensor, those of each side's x, weight and bias."""
    return [values[number * PER_SIDE + place] for number in range(sides) for place in range(3)]


def _forward(spec: str, temperatures: list[float], tensors: list[Any]) -> Tensor:
    with torch.no_grad():
        return Driver(*_unflatten(spec, temperatures, tensors)).forward()


def _forward_shape(spec: str, temperatures: list[float], tensors: list[Any]) -> Tensor:
    _, job = _unflatten(spec, temperatures, tensors)
    side = job.sides[0]
    if job.kind == "unembed":
        return side.x.table.new_empty(job.rows, job.vocab_size if job.gather else side.width, dtype=side.dtype)
    return side.x.table.new_empty(
        job.rows, COLUMNS if job.kind == "kl" else job.stats_width, dtype=state_dtype(job.device)
    )


def _backward(
    spec: str, temperatures: list[float], tensors: list[Any], data: Tensor, upstream: Tensor, wanted: list[bool]
) -> list[Tensor]:
    with torch.no_grad():
        return Driver(*_unflatten(spec, temperatures, tensors)).backward(data, upstream, wanted)


def _backward_shapes(
    spec: str, temperatures: list[float], tensors: list[Any], data: Tensor, upstream: Tensor, wanted: list[bool]
) -> list[Tensor]:
    inputs = _differentiable(tensors, len(temperatures))
    return [tensor.new_empty(tensor.shape) for tensor, needed in zip(inputs, wanted, strict=True) if needed]


# `torch.library.custom_op` would import Dynamo, and with it Triton, on the first call.
_JOB = "str spec, float[] temperatures, Tensor?[] tensors"
for _name, _schema, _real, _fake in (
    ("ragged_ops::vocab_forward", f"({_JOB}) -> Tensor", _forward, _forward_shape),
    (
        "ragged_ops::vocab_backward",
        f"({_JOB}, Tensor data, Tensor upstream, bool[] wanted) -> Tensor[]",
        _backward,
        _backward_shapes,
    ),
):
    torch.library.define(_name, _schema)
    torch.library.impl(_name, "default", _real)
    torch.library.register_fake(_name, _fake)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, spec: str, temperatures: list[float], keep: bool, *tensors: Tensor | None) -> Tensor:
        data: Tensor = torch.ops.ragged_ops.vocab_forward(spec, temperatures, list(tensors))
        ctx.spec, ctx.temperatures = spec, temperatures
        ctx.save_for_backward(data if keep else None, *tensors)
        return data

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("create_graph=True is not supported here: backend='reference' has higher derivatives")
        data, *tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        wanted = _differentiable(needs, len(ctx.temperatures))
        data = upstream if data is None else data
        grads = iter(torch.ops.ragged_ops.vocab_backward(ctx.spec, ctx.temperatures, tensors, data, upstream, wanted))
        return (None, None, None, *[next(grads) if needed else None for needed in needs])
