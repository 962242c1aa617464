"""The conformance kit on the interpreted kernels, a case a test. `test_interpreter` runs these."""

import re
from types import SimpleNamespace

import pytest

from ragged_ops.configs.head import HeadConfig
from ragged_ops.registry import registries
from ragged_ops.testing import checks
from ragged_ops.testing.first_use import first_use_faults
from tests.backends.triton.scope import EXHAUSTIVE

# The options together, and the values and shapes that are special to a kernel. Rotary's cases are cheap.
SAMPLE = re.compile(
    r"^rotary.*float32\)"
    r"|^(attention|linear|norm|activation).*float32"
    r"|every option(, rounded|, with lora and edits)?, bfloat16"
    r"|fused, every option(, on a support)?, float32"
    r"|fused, (no sequences|undefined rows|-inf under softcap|plain, float16)"
    r"|from logits, (-inf, |long rows, float32|shifted by 1|one token in|ties|greedy|cuts (of|past)|the support of)"
    r"|^(logprob|sample|jsd).*fused, plain, batch invariance, float32"
    r"|^(logprob|kl).*from logits, plain, merged from shards"
)
FIRST = [("logprob", {"model_dim": 8}), ("sample", {}), ("attention", {})]
CHECKS = [each for each in checks(backend="triton") if "float64" not in str(each)]


@pytest.mark.parametrize("check", [each for each in CHECKS if EXHAUSTIVE or SAMPLE.search(str(each))], ids=str)
def test_conforms(check):
    result = check.run()
    assert result.status == "passed", result


@pytest.mark.parametrize(
    ("op", "fields"),
    [(op, fields) for op in registries() for fields in ({}, {"model_dim": 8}) if EXHAUSTIVE or (op, fields) in FIRST],
    ids=lambda each: f"triton {each}",
)
def test_the_check_at_first_use_passes(op, fields):
    fields = {"model_dim": None} | fields if issubclass(registries()[op].config_class, HeadConfig) else {}
    assert (
        first_use_faults(
            op, "triton", SimpleNamespace(dtype="bfloat16", device="cpu", batch_invariant=EXHAUSTIVE, **fields)
        )
        == []
    )
