"""Every case, on every backend that the registries hold."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from copy import copy
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal
from unittest.mock import patch

import torch

from ragged_ops.registry import registries
from ragged_ops.testing.cases import Case
from ragged_ops.testing.compare import check_invariance, check_values
from ragged_ops.testing.inputs import require_device
from ragged_ops.testing.table import OPS, entry_of


@dataclass(frozen=True)
class Result:
    """How a check ended."""

    op: str
    backend: str
    case: str
    status: Literal["passed", "failed", "skipped"]
    detail: str = ""
    """The fault, or why the backend cannot run the case here."""

    def __str__(self) -> str:
        return f"{self.op} on {self.backend} ({self.case}): {self.detail or self.status}"


@dataclass(frozen=True)
class Check:
    """One case on one backend. `str(check)` names it, as a test's id."""

    op: str
    backend: str
    _case: Case
    device: str = "cpu"
    backend_options: dict[str, Any] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.op} on {self.backend} ({self._case.name})"

    def run(self) -> Result:
        """A backend that raises has failed. Only a lack of memory, which says nothing of it, is raised here."""
        case, registry = self._case, registries()[self.op]
        selection = {"backend": self.backend, "device": self.device, "backend_options": self.backend_options}
        config = registry.config_class(**case.config_fields | selection, batch_invariant=case.invariance)
        backend, name = registry.backends[self.backend], (self.op, self.backend, case.name)
        if reasons := backend.unsupported(config) or backend.unavailable():
            return Result(*name, "skipped", "; ".join(reasons))
        op = entry_of(self.op)
        sample = op.sample(config, case.recipe)
        try:
            module = registry.instantiate(backend, config)  # also one that selection has come to distrust
            if case.invariance:
                check_invariance(module, sample)
            else:
                with in_shards(module) if case.sharded else nullcontext():
                    check_values(module, sample, op)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return Result(*name, "failed", str(error) if isinstance(error, AssertionError) else _cause(error))
        return Result(*name, "passed")


def _cause(error: BaseException) -> str:
    """Triton nests its errors, and each starts with a kernel's source."""
    return _cause(error.__cause__) if error.__cause__ else f"raised {type(error).__name__}: {str(error)[-300:]}"


def checks(
    *ops: str, backend: str | None = None, device: str = "cpu", backend_options: dict[str, Any] | None = None
) -> list[Check]:
    """The checks of these ops, or of all: on one backend, or on each."""
    require_device(device)
    selected = {op: registry.backends for op, registry in registries(*ops).items()}
    cases = {op: entry_of(op).cases for op in ops or sorted(OPS)}
    valid = sorted({name for backends in selected.values() for name in backends})
    if backend is not None and backend not in valid:
        raise ValueError(f"unknown backend {backend!r}; valid backends: {', '.join(valid)}")
    return [
        Check(op, name, case, device, backend_options or {})
        for op, backends in selected.items()
        for name, module in backends.items()
        if backend in (name, None)
        for case in cases.get(op, [])
        if registries()[op].is_invariant(module) or not case.invariance
        if getattr(module, "shardable", False) or not case.sharded
    ]


def assert_conforms(
    *ops: str, backend: str | None = None, device: str = "cpu", backend_options: dict[str, Any] | None = None
) -> None:
    """Run these `checks`. Raises AssertionError with every fault, or if nothing could run."""
    results = [each.run() for each in checks(*ops, backend=backend, device=device, backend_options=backend_options)]
    if failed := [result for result in results if result.status == "failed"]:
        raise AssertionError("\n".join([f"{len(failed)} of {len(results)} checks failed:", *map(str, failed)]))
    if not any(result.status == "passed" for result in results):
        raise AssertionError(f"no check could run: {'; '.join(dict.fromkeys(result.detail for result in results))}")


def _reduce_in_shards(driver: Any, state: Any) -> None:
    """Do what four ranks would: each folds its own columns, and their states merge in order. One has no columns."""
    width, states = driver.sides[0].width, []
    for start, stop in pairwise((0, width // 3, width // 3, 3 * width // 4, width)):
        rank, own = copy(driver), state.with_data(state.data.clone())
        rank.sides = [side.select(slice(None), slice(start, stop)) for side in driver.sides]
        rank.fold(own)
        states.append(own.data)
    state.data.copy_(states[0])
    for other in states[1:]:
        state.merge(other, [side.sharpness for side in driver.sides])
    driver.exchange(state)


@contextmanager
def in_shards(module: Any) -> Iterator[None]:
    """Shards each pass over the vocabulary in one process, so that a reduction's `merge` runs with no process group.

    The driver's class comes from the call, since the kit may not import the code that it checks.
    """
    run = module.reduction.run

    def run_in_shards(self: Any, driver: Any) -> Any:
        sharded = copy(driver)
        sharded.__class__ = type("ShardedDriver", (type(driver),), {"reduce": _reduce_in_shards})
        return run(self, sharded)

    in_steps = patch.object(module.kernels, "whole_call", lambda job: None, create=True)
    with in_steps, patch.object(module.reduction, "run", run_in_shards):
        yield
