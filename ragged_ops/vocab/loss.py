"""A loss whose gradient is taken while each block's logits are at hand: three matmuls, not four.

That takes the gradient of a block's scores before the other blocks exist, so it is a guess: the gradient that the loss
gives on the block alone. The loss itself is always taken on the whole batch, under plain autograd. Backward uses the
gradients that wait only if the guess was right, as it is for a sum over rows, and otherwise projects again.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ragged_ops.checks import may_skip_dispatcher
from ragged_ops.tracing import is_compiling
from ragged_ops.vocab.backward import GradientBuffers
from ragged_ops.vocab.kernels import Kernels
from ragged_ops.vocab.logits import ALL, Gradients, spans
from ragged_ops.vocab.operator import NO_SECOND_DERIVATIVE, Call, flatten
from ragged_ops.vocab.projection import add_gradients, column_sums
from ragged_ops.vocab.reduction import Job, Reduction
from ragged_ops.vocab.schedules import Block, Driver, whole_rows, widest

SAME = 2.0**-20
"""How far two gradients of a row may differ, as a share of its largest entry: a few roundings in float32."""
DEVICE_ROWS = 1024
"""Each block reads and writes the weight's whole float32 gradient. A GPU does about 200 operations in the time of a
byte, so with fewer rows in a block it is sooner done if it projects again."""


@dataclass(frozen=True)
class Loss:
    function: Callable[[Any, Tensor], Tensor]
    """Takes a reduction's result for some rows, and those rows' indices. Gives a scalar."""
    memory: float
    """The most bytes of logits that may exist at once."""
    is_sum: bool = False
    """Whether it is known to be a sum over rows. Checking the guess would make a GPU wait."""


def is_worthwhile(job: Job, loss: Loss) -> bool:
    """Whether a gradient is wanted, and can be taken now. A tracer cannot follow a backward inside a forward."""
    learns = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in job.inputs)
    if not learns or job.support is not None or not job.rows or is_compiling():
        return False
    if job.device.type != "cpu" and min(job.rows, loss.memory / (4 * widest(job))) < DEVICE_ROWS:
        return False
    with torch.no_grad():
        return may_skip_dispatcher(*job.inputs, *job.constants)


def state_for_loss(kernels: Kernels, job: Job, loss: Loss) -> Tensor:
    """The `data` of the finished state of a job with one side. Its backward is free if it comes from this loss."""
    driver, every_row = Driver(kernels, job), torch.arange(job.rows, device=job.device)
    with torch.no_grad():
        state = driver.start(job.reduction)
        guess, live = torch.zeros_like(state.data), driver.without_ignored(state, driver.sides)[2]
        buffers = GradientBuffers(
            driver, [each is not None and each.requires_grad for each in job.inputs], live, job.sides[0].dtype
        )
        sums = column_sums(driver.sides[0], buffers.grads[0], ALL)
        for block in whole_rows(driver, state, loss.memory):
            step = driver.over(job.reduction.select(block.rows), block.logits)
            state.data[block.rows] = data = step.forward()
            finished = step.job.reduction.with_data(data)
            guess[block.rows] = upstream = _guess(loss, finished, block, every_row[block.rows])
            _differentiate(driver.kernels, finished, upstream, block, sums)
        if live is not None and driver.live is not None and len(live) < job.rows:  # they cost nothing, but count
            ignored = every_row[~driver.live]
            state.data[ignored] = driver.over(
                job.reduction.select(ignored), [driver.sides[0].select(ignored)]
            ).forward()
        waiting = _Waiting(buffers.finish(), guess, driver.live, loss.is_sum)
    tensors: list[Tensor] = []
    call = Call(kernels, flatten(job, tensors))
    return _WithGradients.apply(call, waiting, [state.data], *tensors)  # type: ignore[no-untyped-call, no-any-return]


def _guess(loss: Loss, state: Reduction, block: Block, rows: Tensor) -> Tensor:
    """The gradient of a block's state, if the loss is a sum over rows."""
    # Checkpointing must not take over what this small graph saves, or our own backward would set it off.
    hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    # The call that counts must draw the noise that it would draw alone.
    same_noise = torch.random.fork_rng(
        [] if rows.is_cpu else [rows.device], not loss.is_sum, device_type=rows.device.type
    )
    with torch.enable_grad(), hooks, same_noise:
        leaf = state.data.detach().requires_grad_()
        value = loss.function(state.read(leaf, block.logits), rows)
    (upstream,) = torch.autograd.grad(value, leaf, retain_graph=True, allow_unused=True) if value.grad_fn else [None]
    return torch.zeros_like(leaf) if upstream is None else upstream


def _agree(upstream: Tensor, guess: Tensor) -> bool:
    excess = (upstream - guess).abs() - SAME * guess.abs().amax(1, keepdim=True)  # NaN if the guess is infinite
    return bool((excess <= 0).all())


def _differentiate(kernels: Kernels, state: Reduction, upstream: Tensor, block: Block, sums: Gradients) -> None:
    """Overwrite the block's logits with their gradient, and take that back, one cache-sized tile at a time."""
    (side,), (logits,) = block.inputs, block.logits
    for columns in spans(side.width, kernels.tile_shape([side], backward=True)[1]):
        tile = logits.select(ALL, columns)
        kernels.gradient(state, upstream, [tile], [tile.x])
        add_gradients(kernels.matmuls, side.select(ALL, columns), tile.x.table, sums.select(columns), block.place)


@dataclass
class _Waiting:
    """Gradients that were taken in forward. They wait in float32, so that a loss scaler loses nothing."""

    gradients: list[Tensor] | None
    guess: Tensor
    """The gradient of the state from which they were taken."""
    live: Tensor | None
    is_certain: bool

    def take(self, upstream: Tensor) -> list[Tensor] | None:
        """The gradients for this gradient of the state, if it is a multiple of the guess."""
        if (gradients := self.gradients) is None:
            return None
        if keep := torch._C._autograd._get_current_graph_task_keep_graph():
            gradients = [each.clone() for each in gradients]
        self.gradients = self.gradients if keep else None  # autograd then adopts their memory
        guess = self.guess
        if self.live is not None:
            upstream, guess = (each.where(self.live[:, None], 0) for each in (upstream, guess))
        largest = guess.abs().nan_to_num(0, 0).argmax()
        scale = upstream.take(largest) / guess.take(largest).where(guess.take(largest) != 0, 1)
        if not (self.is_certain or _agree(upstream, scale * guess)):
            return None
        if not (scale.is_cpu and scale == 1):
            torch._foreach_mul_(gradients, scale.to(gradients[0].dtype))
        return gradients


class _WithGradients(torch.autograd.Function):
    """Makes a finished state a function of the job's tensors."""

    @staticmethod
    def forward(ctx: Any, call: Call, waiting: _Waiting, state: list[Tensor], *tensors: Tensor) -> Tensor:
        ctx.call, ctx.waiting, ctx.dtypes = call, waiting, [each.dtype for each in tensors]
        if not waiting.is_certain:
            ctx.save_for_backward(*state, *tensors)
        return state[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError(NO_SECOND_DERIVATIVE)
        places = ctx.call.outline.inputs
        needs = [needed and place in places for place, needed in enumerate(ctx.needs_input_grad[3:])]
        if (gradients := ctx.waiting.take(upstream)) is None:
            data, *tensors = ctx.saved_tensors
            gradients = ctx.call.backward(tensors, data, upstream, needs)
        found = iter(gradients)
        pairs = zip(needs, ctx.dtypes, strict=True)
        return (
            None,
            None,
            None,
            *(_cast(ctx.call.kernels, next(found), dtype) if needed else None for needed, dtype in pairs),
        )


def _cast(kernels: Kernels, gradient: Tensor, dtype: torch.dtype) -> Tensor:
    return (
        gradient if gradient.dtype == dtype else kernels.empty(gradient.shape, dtype, gradient.device).copy_(gradient)
    )
