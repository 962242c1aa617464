"""A backend that fails its check at first use is passed over by `auto`, and refused when it is named."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import ragged_ops as ro
from ragged_ops import functional as F
from ragged_ops.modules.attention import AttentionKernel, AttentionRegistry
from ragged_ops.modules.attention_index import in_pytorch
from ragged_ops.modules.logprob import LogProbBase, LogProbRegistry
from ragged_ops.registry import SelectionError
from ragged_ops.testing import checks, first_use
from ragged_ops.vocab.tuned import TunedHead

pytestmark = pytest.mark.usefixtures("scratch_registries")
FUSED = ro.LogProbConfig(vocab_size=50, model_dim=4)


class Untried:
    backend, priority, batch_invariant = "untried", 99, True

    @classmethod
    def faults(cls, op, config):
        return first_use.first_use_faults(op, cls.backend, config)


def register(change):
    """A backend that outranks the others. Returns the list of its matmuls."""
    first_use._verdict.cache_clear()
    calls = []

    @LogProbRegistry.register
    class UntriedHead(Untried, TunedHead, LogProbBase):
        def matmul(self, a, b, out, accumulate=False):
            calls.append(len(a))
            super().matmul(change(a), b, out, accumulate)

    return calls


def uncompilable(_):
    raise RuntimeError("the kernel's source " * 50) from RuntimeError("more source " * 50 + "ptxas failed")


@pytest.mark.parametrize(("change", "cause"), [(lambda a: a * 1.01, "differs"), (uncompilable, "ptxas failed")])
def test_a_wrong_kernel_never_serves(change, cause, caplog):
    register(change)
    hidden, weight, targets = torch.randn(3, 8), torch.randn(20, 8), torch.tensor([1, 2, 3])
    expected = (hidden @ weight.T).log_softmax(1)[range(3), targets]
    torch.testing.assert_close(F.linear_logprobs(hidden, weight, targets).logprobs, expected)
    assert cause in str(ro.explain(FUSED))
    with pytest.raises(SelectionError, match=cause):
        F.linear_logprobs(hidden, weight, targets, backend="untried")
    assert [cause in record.message for record in caplog.records] == [True]


def test_a_right_kernel_is_checked_once_whatever_the_callers_modes():
    calls, state = register(lambda a: a), torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        assert ro.explain(FUSED).backend == "untried"
    count = len(calls)
    ro.build(ro.LogProbConfig(vocab_size=60, model_dim=8))
    assert len(calls) == count > 0
    assert torch.equal(torch.get_rng_state(), state)


def test_another_thread_waits_for_the_verdict():
    has_begun = threading.Event()
    register(lambda a: has_begun.set() or a * 1.01)
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(lambda: has_begun.wait(60) and ro.explain(FUSED)), pool.submit(ro.explain, FUSED)]
    assert "untried" not in [each.result().backend for each in answers]


def test_fixed_bits_are_checked_for_a_config_that_asks_for_them():
    register(lambda a: a * (1 + 2**-23 * (len(a) % 2)))
    assert ro.explain(FUSED).backend == "untried"
    assert "untried: failed its check on cpu (fused, plain, batch inv" in str(
        ro.explain(FUSED.replace(batch_invariant=True))
    )


def test_a_lack_of_memory_is_no_verdict():
    errors = [torch.OutOfMemoryError()]

    def once(a):
        if errors:
            raise errors.pop()
        return a

    register(once)
    with pytest.raises(torch.OutOfMemoryError):
        ro.explain(FUSED)
    assert ro.explain(FUSED).backend == "untried"


def test_a_capture_is_refused_until_the_check_has_run(monkeypatch):
    register(lambda a: a)
    ro.explain(FUSED)
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    assert ro.explain(FUSED).backend == "untried"
    with pytest.raises(RuntimeError, match="run this call once before"):
        ro.explain(FUSED.replace(dtype="float16"))


def test_the_kit_still_tells_the_cases_of_a_refused_backend_apart():
    register(lambda a: a * 1.01 if a.shape[1] == first_use.SIZES["model_dim"] else a)
    assert ro.explain(FUSED).backend != "untried"
    (plain,) = (each for each in checks("logprob", backend="untried") if str(each).endswith("(fused, plain, float32)"))
    assert plain.run().status == "passed"


def test_a_first_use_inside_a_compilation_is_checked_eagerly():
    first_use._verdict.cache_clear()

    @AttentionRegistry.register
    class UntriedAttention(Untried, AttentionKernel):
        def kernel(self, index, *inputs):
            return in_pytorch(self, index, *inputs), None

    q, batch = torch.randn(5, 2, 8), ro.RaggedBatch([0, 2, 5])
    attend = torch.compile(lambda: F.attention(q, q, q, batch, backend="untried"), fullgraph=True, backend="eager")
    torch.testing.assert_close(attend(), F.attention(q, q, q, batch, backend="torch"))
