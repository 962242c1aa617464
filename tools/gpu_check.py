"""Everything that needs a GPU, from a plain checkout: `python -m tools.gpu_check`.

It runs the conformance kit, the tests marked `gpu`, and the benchmark beside whichever peers are installed.
"""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch

from ragged_ops.backends.triton.backend import INTERPRETED, TritonBackend
from ragged_ops.testing import Check, checks

ROOT = Path(__file__).parents[1]
GPU_TESTS = ["tests/backends/triton", "tests/modules/test_attention.py", "tests/testing/test_conformance.py"]


def conforms(device: str) -> bool:
    """The kit spends its time compiling, so several processes share it. The tests then find the kernels cached."""
    workers = min(os.cpu_count() or 1, 16)
    with ProcessPoolExecutor(workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        results = list(pool.map(Check.run, checks(backend="triton", device=device), chunksize=4))
    statuses = [result.status for result in results]
    print(*(result for result in results if result.status == "failed"), sep="\n")
    print(", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped")))
    return "passed" in statuses and "failed" not in statuses


def succeeds(*arguments: str) -> bool:
    return not subprocess.run([sys.executable, "-m", *arguments], cwd=ROOT).returncode


def timed(name: str, step: Callable[[], bool]) -> bool:
    start, passed = time.monotonic(), step()
    print(f"{name}: {'passed' if passed else 'FAILED'} in {time.monotonic() - start:.0f} s", flush=True)
    return passed


def main() -> None:
    if reasons := ["TRITON_INTERPRET is set"] if INTERPRETED else TritonBackend.unavailable():
        sys.exit(f"The triton backend cannot run on a GPU here: {'; '.join(reasons)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    right = [
        timed("conformance", lambda: conforms("cuda")),
        timed("tests", lambda: succeeds("pytest", "-q", "-m", "gpu", *GPU_TESTS)),
    ]
    # A wrong kernel's time must not be recorded.
    if not (all(right) and timed("benchmark", lambda: succeeds("tools.bench", "gpu-*", "--device", "cuda"))):
        sys.exit(1)


if __name__ == "__main__":
    main()
