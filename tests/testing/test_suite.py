"""The kit catches backends that are wrong on purpose, each in a way that real kernels have been."""

from dataclasses import replace

import pytest
import torch

from ragged_ops.modules.logprob import LogProbRegistry
from ragged_ops.testing import assert_conforms, checks
from ragged_ops.vocab.logits import Rows

pytestmark = pytest.mark.usefixtures("scratch_registries")


def register(fault, **declared):
    reference = LogProbRegistry.backends["reference"]

    def compute(self, job):
        return fault(lambda job: reference.compute(self, job), job)

    LogProbRegistry.register(type("Faulty", (reference,), {"backend": "faulty", "compute": compute, **declared}))


def run(case):
    (check,) = (each for each in checks(backend="faulty") if str(each).endswith(f"({case})"))
    return check.run()


def with_side(job, **changes):
    return replace(job, sides=(replace(job.sides[0], **changes),))


def with_input(job, change):
    rows = job.sides[0].x
    return with_side(job, x=Rows(change(rows.table), rows.index))


def slightly_off(right, job):
    return {name: value + 3e-5 for name, value in right(job).items()}


def rounds_its_result(right, job):
    return {name: value.to(job.sides[0].x.table.dtype) for name, value in right(job).items()}


def multiplies_in_tf32(right, job):
    return right(with_input(job, lambda x: x + (x.half() - x).detach()))


def forgets_softcap(right, job):
    return right(with_side(job, softcap=None))


def assumes_contiguous_rows(right, job):
    return right(with_input(job, lambda x: x.as_strided(x.shape, (x.shape[1], 1))))


def clamps_minus_infinity(right, job):
    return right(with_input(job, lambda x: x.clamp(min=-1e30)))


def detaches_entropy(right, job):
    scores = right(job)
    return scores | {"entropy": scores["entropy"].detach() + 0 * scores["logprobs"]}


def overwrites_its_input(right, job):
    scores = right(job)
    job.sides[0].x.table.data.zero_()
    return scores


def has_a_wrong_inference_path(right, job):
    return right(job) if torch.is_grad_enabled() else slightly_off(right, job)


def reuses_its_buffer_in_backward(right, job):
    scores, factors = right(job), iter([1, 2])
    if torch.is_grad_enabled():
        scores["logprobs"].register_hook(lambda grad: grad * next(factors))
    return scores


def crashes(right, job):
    raise RuntimeError("no kernel")


@pytest.mark.parametrize(
    ("fault", "case", "message"),
    [
        (slightly_off, "from logits, plain, float32", "logprobs differs"),
        (rounds_its_result, "from logits, plain, bfloat16", "is torch.bfloat16, not torch.float32"),
        (multiplies_in_tf32, "fused, plain, float32", "logprobs differs"),
        (forgets_softcap, "fused, softcap, float32", "logprobs differs"),
        (assumes_contiguous_rows, "from logits, transposed inputs, float32", "logprobs differs"),
        (clamps_minus_infinity, "from logits, -inf under softcap, float32", "logprobs differs"),
        (detaches_entropy, "fused, entropy, float32", "the gradient of x differs"),
        (detaches_entropy, "fused, long rows, bfloat16", "the gradient of x differs"),
        (overwrites_its_input, "from logits, plain, float32", "the input x, which should not change"),
        (has_a_wrong_inference_path, "from logits, plain, float32", "logprobs without autograd differs"),
        (reuses_its_buffer_in_backward, "from logits, plain, float32", "the second gradient of x differs"),
        (crashes, "from logits, plain, float32", "raised RuntimeError: no kernel"),
    ],
)
def test_a_fault_is_caught_and_named(fault, case, message):
    register(fault)
    result = run(case)
    assert result.status == "failed"
    assert message in result.detail


@pytest.mark.parametrize(
    ("is_odd", "message"),
    [
        (lambda place, rows: torch.tensor(rows > 40), "in one batch"),
        (lambda place, rows: place == 2, "in one batch"),
        (lambda place, rows: torch.tensor(torch.get_num_threads() == 3), "threads"),
    ],
    ids=["batch size", "place", "threads"],
)
def test_one_bit_that_depends_on_the_batch_is_caught(is_odd, message):
    def fault(right, job):
        logprobs = -1.0 - job.reduction.ids[:, 0]
        return {"logprobs": logprobs.nextafter(logprobs * 2).where(is_odd(torch.arange(job.rows), job.rows), logprobs)}

    register(fault, batch_invariant=True)
    result = run("from logits, plain, batch invariance, float32")
    assert result.status == "failed"
    assert message in result.detail


def test_assert_conforms_lists_the_faults_and_never_passes_on_nothing(monkeypatch):
    register(forgets_softcap, dtypes=("float16",))
    with pytest.raises(AssertionError, match=r"(?s)^8 of \d+ checks failed:.*fused, every option, float16"):
        assert_conforms(backend="faulty")
    with pytest.raises(AssertionError, match=r"no check could run: takes float16, not float32"):
        assert_conforms(backend="faulty", backend_options={"unknown": 1})
