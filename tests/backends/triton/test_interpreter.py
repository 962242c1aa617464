"""The real kernels under Triton's interpreter: the conformance kit, the vocabulary's own tests, and `kernel_checks`."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

PYTEST = ("-m", "pytest", "-q", "-p", "tests.backends.triton.interpreter", "-p", "no:cacheprovider")
RUNS = {
    "kit": ("tests/testing/test_conformance.py", "-k", "triton and cpu"),
    "vocab": ("tests/vocab", "-k", "triton and not no_buffer"),  # which is too large to interpret
    "kernels": ("tests/backends/triton/kernel_checks.py",),
}


@pytest.fixture(scope="module")
def runs(python):
    with ThreadPoolExecutor(len(RUNS)) as pool:
        yield {name: pool.submit(python, *PYTEST, *paths, interpret=True) for name, paths in RUNS.items()}


@pytest.mark.parametrize("name", RUNS)
def test_passes_under_the_interpreter(runs, name):
    summary = runs[name].result().splitlines()[-1]
    assert re.match(r"\d+ passed", summary)
    assert "skipped" not in summary
