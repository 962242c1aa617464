"""The two kinds of check: a module against the reference, and a module against itself in other batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from math import nan
from typing import Any

import torch
from torch import Tensor

from ragged_ops.configs import AttentionConfig, OpConfig
from ragged_ops.registry import build
from ragged_ops.testing.inputs import Recipe, Sample
from ragged_ops.vocab.scores import TokenScores

CPU = torch.device("cpu")
Tensors = dict[str, Tensor]


def named_results(result: Any) -> Tensors:
    if isinstance(result, TokenScores):
        return {each.name: value for each in fields(result) if isinstance(value := getattr(result, each.name), Tensor)}
    return dict(zip("qk", result, strict=True)) if isinstance(result, tuple) else {"result": result}


def is_differentiable(name: str, value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and name != "temperature"


def _expect(holds: object, fault: str) -> None:
    if not holds:  # not `assert`, which `python -O` removes
        raise AssertionError(fault)


def _expect_close(what: str, actual: Tensor, expected: Tensor, atol: float = 0.0, rtol: float = 0.0) -> None:
    _expect(actual.shape == expected.shape, f"{what} has shape {list(actual.shape)}, not {list(expected.shape)}")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    wrong = ~torch.isclose(actual, expected, rtol, atol, equal_nan=True)
    if wrong.any():
        at = tuple(wrong.nonzero()[0].tolist())
        raise AssertionError(
            f"{what} differs at {wrong.sum()} of {wrong.numel()} places: "
            f"at {list(at)} it is {actual[at]:.10g}, not {expected[at]:.10g} (within {atol:.2g})"
        )


def _laid_out(tensor: Tensor, strides: str) -> Tensor:
    """A differentiable copy with these strides. Whatever lies between its values is poison."""
    if strides == "transposed":
        view = tensor.new_empty(tensor.shape[::-1]).permute(*reversed(range(tensor.ndim)))
    elif strides == "contiguous":
        view = tensor.new_empty(tensor.shape)
    else:
        *leading, width = tensor.shape
        memory = tensor.new_full((*leading, 2 * width + 3), nan if tensor.is_floating_point() else 1)
        view = memory[..., 1 : 2 * width + 1 : 2] if strides == "stepped" else memory[..., 1 : width + 1]
    return view.copy_(tensor)


class _Call:
    """One call of a module on its own copy of the arguments."""

    def __init__(self, module: Any, arguments: dict[str, Any], recipe: Recipe, grad: bool = True) -> None:
        self.given = {name: value.detach() for name, value in arguments.items() if isinstance(value, Tensor)}
        self.leaves = {
            name: value.requires_grad_()
            for name, value in self.given.items()
            if grad and is_differentiable(name, value) and not name.startswith(recipe.frozen)
        }
        self.inputs = {name: _laid_out(value, recipe.strides) for name, value in self.given.items()}
        with torch.set_grad_enabled(grad):
            self.results = named_results(module(**arguments | self.inputs))

    def gradients(self, upstream: Tensors) -> Tensors:
        results = [self.results[name] for name in upstream]
        weights = [each.to(result) for each, result in zip(upstream.values(), results, strict=True)]
        found = torch.autograd.grad(results, list(self.leaves.values()), weights, retain_graph=True)
        return dict(zip(self.leaves, found, strict=True))

    def check_inputs(self, inplace: bool) -> None:
        for name, value in self.inputs.items():
            if inplace and name in self.results:
                _expect_close(f"the input {name}, which should hold the result,", value, self.results[name])
            else:
                _expect_close(f"the input {name}, which should not change,", value, self.given[name])


def _tolerance(config: OpConfig, actual: Tensor, expected: Tensor, is_gradient: bool) -> tuple[float, float]:
    """The contract's absolute bound, and as a relative one the rounding of the result itself."""
    if not actual.is_floating_point():
        return 0, 0
    projects = getattr(config, "model_dim", None) or isinstance(getattr(config, "model_dim_q", None), int)
    bound = 1e-10 if config.dtype == "float64" else 1e-4 if projects else 1e-5
    eps = torch.finfo(actual.dtype).eps
    if is_gradient or isinstance(config, AttentionConfig):
        # Sums of many terms, which matrix units take in the inputs' dtype: the largest value sets the error.
        largest = expected.detach().nan_to_num(0, 0, 0).abs().max().item() if expected.numel() else 0
        return bound * max(largest, 1) + eps * largest, eps
    return bound, eps


def check_values(module: Any, sample: Sample) -> None:
    """Results, their dtypes and gradients equal the reference's; inputs are kept; a second backward agrees."""
    config, recipe = module.config, sample.recipe
    oracle = config.replace(backend="reference", backend_options={}, device="cpu", batch_invariant=False)
    arguments, placed = sample.arguments(CPU), sample.arguments(torch.device(config.device))
    wide = {name: value.double() if is_differentiable(name, value) else value for name, value in arguments.items()}
    expected = _Call(build(oracle.replace(dtype="float64")), wide, recipe)
    alike = _Call(build(oracle), arguments, recipe, grad=False).results
    inference, training = _Call(module, placed, recipe, grad=False), _Call(module, placed, recipe)

    for call, mode in ((training, ""), (inference, " without autograd")):
        _expect(call.results.keys() == alike.keys(), f"returns {list(call.results)}, not {list(alike)}")
        for name, actual in call.results.items():
            _expect(actual.dtype == alike[name].dtype, f"{name}{mode} is {actual.dtype}, not {alike[name].dtype}")
            right = expected.results[name]
            _expect_close(name + mode, actual, right, *_tolerance(config, actual, right, is_gradient=False))

    # A loss leaves out what is not finite, and weighs the rest at random.
    generator = torch.Generator().manual_seed(recipe.seed + 1)
    upstream = {
        name: torch.randn(right.shape, generator=generator).to(alike[name].dtype).where(right.isfinite(), 0)
        for name, right in expected.results.items()
        if right.requires_grad
    }
    first, second = training.gradients(upstream), training.gradients(upstream)
    for name, right in expected.gradients(upstream).items():
        if sample.undefined_rows and name not in sample.per_token:
            continue  # a weight's gradient sums over the undefined rows too
        rows = [row for row in range(len(right)) if row not in sample.undefined_rows]
        tolerance = _tolerance(config, first[name], right[rows], is_gradient=True)
        _expect_close(f"the gradient of {name}", first[name][rows], right[rows], *tolerance)
        _expect_close(f"the second gradient of {name}", second[name][rows], right[rows], *tolerance)
    for call in (inference, training):
        call.check_inputs(getattr(config, "inplace", False))


@contextmanager
def _threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def check_invariance(module: Any, sample: Sample) -> None:
    """Each sequence gives the same bits alone, in the batch, at another place, and on other numbers of threads."""
    device, order = torch.device(module.config.device), range(len(sample.recipe.lengths))

    def run(sequences: range) -> Tensors:
        return _Call(module, sample.arguments(device, sequences), sample.recipe, grad=False).results

    alone = [run(order[index : index + 1]) for index in order]

    def compare(setting: str, sequences: range) -> None:
        for name, actual in run(sequences).items():
            expected = torch.cat([alone[index][name] for index in sequences])
            _expect_close(f"{name} {setting}, against each sequence alone,", actual, expected)

    compare("in one batch", order)
    compare("in the reversed batch", order[::-1])
    for count in (1, 3) if device.type == "cpu" else ():
        with _threads(count):
            compare(f"on {count} threads", order)
            compare(f"in a small batch on {count} threads", order[1:2])
