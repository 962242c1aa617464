"""Each heavy dependency loads only where it is needed."""

import subprocess
import sys

import ragged_ops

HELP = """
import runpy, sys
sys.argv = ["ragged-ops", "--help"]
try:
    runpy.run_module("ragged_ops", run_name="__main__")
except SystemExit as exit:
    assert not exit.code
"""
OPS = """
import torch
import ragged_ops as ro
from ragged_ops import functional as F

batch, ids = ro.RaggedBatch([0, 3]), torch.tensor([0, 1, 2])
hidden, weight, q = (torch.randn(shape, requires_grad=True) for shape in [(3, 4), (9, 4), (3, 2, 8)])
head = {"vocab_size": 9, "model_dim": 4}
results = [
    ro.build(ro.UnembedConfig(**head))(hidden, weight, batch),
    ro.build(ro.LogProbConfig(**head))(hidden, ids, batch, weight).logprobs,
    ro.build(ro.EntropyConfig(**head))(hidden, batch, weight),
    ro.build(ro.KLConfig(**head))(hidden, -hidden, batch, weight_p=weight, weight_q=weight),
    ro.build(ro.AttentionConfig(head_dim=8))(*ro.build(ro.RotaryConfig(head_dim=8))(q, q, batch), q, batch),
    F.logprobs(hidden, ids).logprobs,
]
sum(result.sum() for result in results).backward()
"""


def packages_loaded_by(script):
    printed = subprocess.check_output([sys.executable, "-c", f"{script}\nimport sys\nprint(*sys.modules)"], text=True)
    return {name.partition(".")[0] for name in printed.splitlines()[-1].split()}


def test_help_loads_no_torch():
    assert packages_loaded_by(HELP) & {"typer", "torch", "transformers"} == {"typer"}


def test_the_ops_load_no_model_library_and_no_triton():
    assert packages_loaded_by(OPS) & {"torch", "transformers", "deepspeed", "trl", "triton", "typer"} == {"torch"}


def test_every_public_name_resolves():
    assert [name for name in ragged_ops.__all__ if not hasattr(ragged_ops, name)] == []
