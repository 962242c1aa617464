"""Everything that needs a GPU, from a plain checkout and with no network: `python -m tools.gpu_check [PART ...]`.

The top of this file imports only the standard library, since the rest may come from the wheels of `make gpu-wheels`.
"""

import argparse
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZipFile

ROOT = Path(__file__).parents[1]
PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
WHEELS = ROOT / "build/gpu-wheels" / PYTHON
NEEDED = ("pydantic", "yaml", "rich", "typer", "hypothesis", "matplotlib")
"""What the wheels bring, besides the peers."""
TESTS = ("tests/backends/triton/test_device.py", "tests/modules/test_attention.py", "tests/models/test_same_bits.py")
SECONDS = 570
"""The longest that a part runs. Triton keeps what it has compiled, so a second try gets further."""


def _kit(*ops: str) -> list[str]:
    return ["-c", f"from tools.gpu_check import conform; conform({ops})"]


PARTS = {
    "tests": ["-m", "pytest", "-v", "-m", "gpu", "-k", "not kernel_checks", *TESTS],
    "kernels": ["-m", "pytest", "-v", "tests/backends/triton/kernel_checks.py"],
    "bench": ["-m", "tools.bench", "gpu-*", "--device", "cuda"],
    "kit-logprob": _kit("logprob"),
    "kit-sample": _kit("sample"),
    "kit-divergences": _kit("kl", "jsd"),
    "kit-rest": _kit("unembed", "entropy", "rotary"),
    "kit-layers": _kit("attention", "linear", "norm", "activation"),
}
"""Python's arguments for each part. The most telling come first."""


def conform(ops: tuple[str, ...], device: str = "cuda") -> None:
    """The kit, on every backend. It spends its time compiling, so several processes share it."""
    import torch

    from ragged_ops.testing import Check, checks

    statuses: Counter[str] = Counter()
    with ProcessPoolExecutor(min(os.cpu_count() or 1, 16), get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for result in pool.map(Check.run, checks(*ops, device=device), chunksize=4):
            statuses[result.status] += 1
            if result.status == "failed":
                print(result)
    print(", ".join(f"{count} {status}" for status, count in statuses.items()))
    sys.exit(bool(statuses["failed"] or not statuses["passed"]))


def use_wheels(wheels: Path, site: str) -> None:
    """Unpack them into `site`, where this process and its children then look first. Nothing is installed."""
    for wheel in wheels.glob("*.whl"):
        with ZipFile(wheel) as archive:
            archive.extractall(site)
    sys.path.insert(0, site)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [site, os.environ.get("PYTHONPATH")]))


def require_gpu() -> None:
    if missing := [name for name in NEEDED if find_spec(name) is None]:
        sys.exit(
            f"Python lacks {', '.join(missing)}. Run `make gpu-wheels GPU_PYTHON={PYTHON}` on a machine with a "
            f"network, and copy the wheels to {WHEELS}."
        )
    import torch

    from ragged_ops.backends.triton.backend import INTERPRETED, TritonBackend

    if reasons := ["TRITON_INTERPRET is set"] if INTERPRETED else TritonBackend.unavailable():
        sys.exit(f"The triton backend cannot run on a GPU here: {'; '.join(reasons)}")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)


def passes(name: str) -> bool:
    start, part = (
        time.monotonic(),
        subprocess.Popen([sys.executable, "-u", *PARTS[name]], cwd=ROOT, start_new_session=True),
    )
    try:
        outcome = "FAILED" if part.wait(SECONDS) else "passed"
    except subprocess.TimeoutExpired:
        outcome = "UNFINISHED, so run it again; stopped"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(part.pid, signal.SIGKILL)  # with its workers
        part.wait()
    print(f"{name}: {outcome} after {time.monotonic() - start:.0f} s", flush=True)
    return outcome == "passed"


def run(names: list[str]) -> list[str]:
    """Run these parts, and give those that did not pass."""
    failed = []
    for name in names:
        if name == "bench" and failed:
            print("bench: left out, since a wrong kernel's time must not be recorded", flush=True)
        elif not passes(name):
            failed.append(name)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m tools.gpu_check", description="Check ragged_ops on a GPU.")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"by default all, in this order: {', '.join(PARTS)}")
    names = parser.parse_args().parts or list(PARTS)
    if unknown := [name for name in names if name not in PARTS]:
        parser.error(f"unknown part {unknown[0]!r}; valid parts: {', '.join(PARTS)}")
    with TemporaryDirectory() as site:
        use_wheels(WHEELS, site)
        require_gpu()
        if failed := run(names):
            sys.exit(f"Did not pass: {', '.join(failed)}")


if __name__ == "__main__":
    main()
