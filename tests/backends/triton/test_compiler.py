"""Every kernel compiles, as it is launched, for four chips. Triton's cache makes a second run quick."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import ragged_ops

# sm_80's blocks also serve consumer chips, so it gets their limit.
SHARED_KIB = {"sm_80": 99, "sm_90": 227, "sm_100": 227, "gfx942": 64}
MATRIX_INSTRUCTION = {"sm_80": "mma.sync", "sm_90": "wgmma.mma_async", "sm_100": "tcgen05.mma", "gfx942": "v_mfma"}
WIDE_LOAD = re.compile(r"ld\.global\.v4|cp\.async\.cg|(buffer|global)_load_dwordx4")


@pytest.fixture(scope="module")
def reports(python):
    def report(chip):
        lines = python("-m", "tests.backends.triton.ahead_of_time", chip, interpret=False).splitlines()
        return [json.loads(line) for line in lines]

    with ThreadPoolExecutor(len(SHARED_KIB)) as pool:
        return dict(zip(SHARED_KIB, pool.map(report, SHARED_KIB), strict=True))


@pytest.fixture(params=SHARED_KIB)
def chip(request):
    return request.param


def failing(kernels, holds):
    assert kernels
    return [(each["call"], each["kernel"]) for each in kernels if not holds(each)]


def test_every_kernel_is_compiled(reports, chip):
    sources = Path(ragged_ops.__file__).parent.glob("backends/triton/kernels/*.py")
    defined = {name for path in sources for name in re.findall(r"@kernel\ndef (\w+)", path.read_text())}
    assert {each["kernel"] for each in reports[chip]} == defined


def test_no_register_spills(reports, chip):
    assert not failing(reports[chip], lambda each: each["spilled"] == 0)


def test_shared_memory_fits(reports, chip):
    assert not failing(reports[chip], lambda each: each["shared"] <= SHARED_KIB[chip] * 1024)


def test_projections_use_the_matrix_units(reports, chip):
    fused = [each for each in reports[chip] if re.match("fused|unembed", each["call"])]
    projecting = [each for each in fused if not re.search("merge|normalize", each["kernel"])]
    assert not failing(projecting, lambda each: MATRIX_INSTRUCTION[chip] in " ".join(each["opcodes"]))


def test_aligned_rows_load_16_bytes_at_a_time(reports, chip):
    streaming = [each for each in reports[chip] if "odd" not in each["call"] and "merge" not in each["kernel"]]
    assert not failing(streaming, lambda each: WIDE_LOAD.search(" ".join(each["opcodes"])))


def test_nothing_is_atomic(reports, chip):
    assert not failing(reports[chip], lambda each: not re.search(r"\b(atom|red)\.|_atomic_", " ".join(each["opcodes"])))


def test_a_new_number_of_rows_compiles_nothing(reports, chip):
    assert not failing(reports[chip], lambda each: each["rows"] == reports[chip][0]["rows"])
