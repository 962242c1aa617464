"""The builds that this process did not load."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ragged_ops.backends.native import library
from ragged_ops.backends.native.backend import NativeBackend

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(NativeBackend.unavailable()), reason="the native kernels are not built"),
]

ROOT = Path(__file__).parents[3]
CROSS_COMPILER = "aarch64-linux-gnu-g++"
CHECK = """
import sys, pytest
from ragged_ops.backends.native.library import describe
assert describe()["instruction_set"] == sys.argv[1], describe()
files = ["tests/backends/native/test_kernels.py", "tests/vocab/test_values.py", "tests/testing/test_conformance.py"]
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "-k", "native", *files]))
"""


def run(*command, **variables):
    result = subprocess.run(command, cwd=ROOT, env=os.environ | variables, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]


def compile_kernels(folder, target, *definitions):
    run("cmake", "-S", ".", "-B", folder, *definitions)
    run("cmake", "--build", folder, "--target", target, "--parallel", "2")
    return folder / f"kernels_{target}.so"


@pytest.mark.parametrize(("capability", "name"), [("default", "baseline"), ("avx2", "avx2")])
def test_narrower_instruction_sets(capability, name):
    narrower = {"AVX512": ("avx2", "baseline"), "AVX2": ("baseline",)}.get(torch.backends.cpu.get_cpu_capability(), ())
    if name not in narrower:
        pytest.skip("the rest of the suite runs on this build, or the CPU cannot")
    run(sys.executable, "-c", CHECK, name, ATEN_CPU_CAPABILITY=capability)


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_sixteen_lanes(tmp_path):
    if library.describe()["instruction_set"] == "avx512":
        pytest.skip("the rest of the suite runs on sixteen real lanes")
    path = compile_kernels(tmp_path, "lanes16", "-DRAGGED_OPS_LANES16=ON")
    run(sys.executable, "-c", CHECK, "lanes16", **{library.LIBRARY_VARIABLE: str(path)})


@pytest.mark.skipif(
    platform.machine() == "aarch64" or not shutil.which(CROSS_COMPILER), reason="needs a cross-compiler"
)
def test_sources_compile_for_aarch64(tmp_path):
    system = "-DCMAKE_SYSTEM_NAME=Linux", "-DCMAKE_SYSTEM_PROCESSOR=aarch64", f"-DCMAKE_CXX_COMPILER={CROSS_COMPILER}"
    header = compile_kernels(tmp_path, "baseline", *system, "-DCMAKE_CXX_FLAGS=-Werror").read_bytes()[:20]
    assert int.from_bytes(header[18:], "little") == 183  # ELF's number for AArch64


@pytest.mark.parametrize("broken", [__file__, torch._C.__file__], ids=["no library", "without our symbols"])
def test_a_library_that_does_not_load_is_reported_once(broken):
    script = "import torch, ragged_ops.functional as F; F.entropy(torch.ones(3)); F.sample(torch.ones(3))"
    environment = os.environ | {library.LIBRARY_VARIABLE: str(broken)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True)
    assert done.stderr.count("the native kernels do not load") == 1
