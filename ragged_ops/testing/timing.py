"""Timing of rival calls, interleaved so that a change in the machine's speed touches them alike."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

import torch

SHORTEST_SAMPLE = 0.02
"""Seconds. A quicker call is repeated within each sample."""
BUDGET = 3.0
"""Seconds for each call, on average."""


def _sample(call: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start, calls, elapsed = perf_counter(), 0, 0.0
    while not calls or elapsed < SHORTEST_SAMPLE:
        repeats = max(calls, 1)
        for _ in range(repeats):
            call()
        wait(device)
        calls, elapsed = calls + repeats, perf_counter() - start
    return elapsed / calls


def median_seconds(
    calls: Mapping[str, Callable[[], object]], device: torch.device, fewest: int = 1, most: int = 9
) -> dict[str, float]:
    """The median time of each call, which must be warm. Past the fewest rounds, they go on while `BUDGET` lasts."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    deadline = perf_counter() + BUDGET * len(calls)
    for done in range(most):
        if done >= fewest and perf_counter() > deadline:
            break
        for name, call in calls.items():
            samples[name].append(_sample(call, device))
    return {name: median(times) for name, times in samples.items()}


def format_seconds(seconds: float) -> str:
    scale, unit = next(((scale, unit) for scale, unit in [(1, "s"), (1e3, "ms")] if seconds * scale >= 1), (1e6, "µs"))
    value = seconds * scale
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}"
