"""Timing of rival calls, interleaved so that a change in the machine's speed touches them alike."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter

import torch

SHORTEST_SAMPLE = 0.02
"""Seconds. A quicker call is repeated within each sample."""


def _sample(call: Callable[[], object], device: torch.device) -> tuple[float, int]:
    """The seconds that some calls took, and their number."""
    wait = torch.get_device_module(device).synchronize
    wait(device)
    start, calls, elapsed = perf_counter(), 0, 0.0
    while not calls or elapsed < SHORTEST_SAMPLE:
        repeats = max(calls, 1)
        for _ in range(repeats):
            call()
        wait(device)
        calls, elapsed = calls + repeats, perf_counter() - start
    return elapsed, calls


def median_seconds(
    calls: Mapping[str, Callable[[], object]], device: torch.device, rounds: int = 9, budget: float = 3.0
) -> dict[str, float]:
    """The median time of each call, which must be warm. One that has used `budget` seconds leaves the rounds."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    spent = dict.fromkeys(calls, 0.0)
    for _ in range(rounds):
        for name, call in calls.items():
            if spent[name] < budget:
                elapsed, count = _sample(call, device)
                spent[name] += elapsed
                samples[name].append(elapsed / count)
    return {name: median(times) for name, times in samples.items()}


def format_seconds(seconds: float) -> str:
    scale, unit = next(((scale, unit) for scale, unit in [(1, "s"), (1e3, "ms")] if seconds * scale >= 1), (1e6, "µs"))
    value = seconds * scale
    return f"{value:.{(value < 100) + (value < 10)}f} {unit}"
