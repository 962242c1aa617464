"""On a real GPU. The conformance kit runs there from tests/testing."""

from contextlib import contextmanager

import pytest
import torch
from torch.testing import assert_close

import ragged_ops as ro
from ragged_ops import functional as F

pytestmark = pytest.mark.gpu
BACKENDS = pytest.mark.parametrize("backend", ["triton", "torch"])
VOCAB, DIM = 151_936, 896


def draw(*shape, std=1.0):
    return (torch.randn(shape, device="cuda") * std).bfloat16()


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def training_step(backend):
    """Some tensors, and a function that takes them through every op, forward and backward."""
    batch, ids = ro.RaggedBatch([0, 9, 40], [2, 5], device="cuda"), torch.randint(5000, [40], device="cuda")
    ids[20] = -100
    leaves = hidden, weight, gamma = [each.requires_grad_() for each in (draw(40, 128), draw(5000, 128), draw(128))]
    where = {"backend": backend, "device": "cuda", "dtype": "bfloat16"}
    head = {"vocab_size": 5000, "model_dim": 128} | where
    logprob = ro.build(ro.LogProbConfig(**head, outputs=("entropy", "rank"), top_logprobs=3))
    unembed, kl = ro.build(ro.UnembedConfig(**head, norm="rms")), ro.build(ro.KLConfig(**head))
    rotary = ro.build(ro.RotaryConfig(head_dim=64, **where))
    attention = ro.build(ro.AttentionConfig(head_dim=64, device="cuda", dtype="bfloat16"))
    support = torch.arange(80, device="cuda"), torch.arange(0, 81, 2, device="cuda")

    def step():
        heads = hidden.view(40, 2, 64)
        results = [
            logprob(hidden, ids, batch, weight).sum(),
            unembed(hidden, weight, batch, gamma=gamma),
            kl(hidden, hidden * 0.5, batch, weight_p=weight, weight_q=weight),
            F.linear_jsd(hidden, weight, hidden * 0.5, weight, backend=backend),
            F.linear_cross_entropy(hidden, weight, ids, backend=backend),
            F.linear_cross_entropy(hidden.repeat(32, 1), weight, ids.repeat(32), backend=backend),  # three matmuls
            F.logprobs(hidden @ weight.T, ids, backend=backend).logprobs,
            F.linear_entropy(hidden, weight, support=support, backend=backend),
            attention(*rotary(heads, heads, batch), heads, batch),
        ]
        return [each.detach() for each in results], torch.autograd.grad(sum(each.sum() for each in results), leaves)

    return leaves, step


def test_auto_selects_triton():
    assert ro.explain(ro.LogProbConfig(vocab_size=9, device="cuda", dtype="bfloat16")).backend == "triton"


def test_kernel_checks(python):
    python("-m", "pytest", "-q", "tests/backends/triton/kernel_checks.py", interpret=False)


@BACKENDS
def test_nothing_waits_for_the_host(backend):
    (hidden, weight, _), step = training_step(backend)
    step()
    with no_waiting():
        step()
        F.linear_logprobs(hidden[:2], weight, [1, 2], temperature=[1.0, 2.0], mask=[0], backend=backend)
        with pytest.raises(RuntimeError, match="synchroniz"):
            hidden.sum().item()


def test_no_call_of_an_engine_waits_for_the_host():
    from tests.backends.triton.launches import calls  # it imports Triton

    for _, call in calls("cuda").values():
        call()
        with no_waiting():
            call()


def test_a_bad_target_stops_the_device(python):
    call = "F.logprobs(torch.zeros(1, 4).cuda(), torch.tensor([4]).cuda()).logprobs.item()"
    with pytest.raises(AssertionError, match="targets must lie in"):
        python("-c", f"import torch; from ragged_ops import functional as F; {call}", interpret=False)


@BACKENDS
def test_a_captured_graph_follows_its_inputs(backend):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        leaves, step = training_step(backend)
        step()
        with torch.cuda.graph(graph, stream=stream):
            results, grads = step()
        leaves[0].detach().normal_()
        graph.replay()
        expected, expected_grads = step()
        assert_close(results, expected)
        for grad, right in zip(grads, expected_grads, strict=True):  # some of PyTorch's gradients use atomics
            assert_close(grad, right, rtol=0, atol=right.abs().max().item() / 100)


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_accuracy_at_a_full_vocabulary_with_tf32_on(cuda_matmul, backend, dtype):
    cuda_matmul.fp32_precision = "tf32"
    hidden, weight = torch.randn(70, DIM, device="cuda"), torch.randn(VOCAB, DIM, device="cuda") * 2 / DIM**0.5
    hidden, weight, targets = hidden.to(dtype), weight.to(dtype), torch.randint(VOCAB, [70], device="cuda")
    ours = F.linear_logprobs(hidden, weight, targets, outputs=("entropy",), backend=backend)
    right = F.linear_logprobs(hidden.double(), weight.double(), targets, outputs=("entropy",), backend="reference")
    assert_close((ours.logprobs, ours.entropy), (right.logprobs, right.entropy), atol=1e-4, rtol=0, check_dtype=False)


@pytest.mark.parametrize("cuts", [{}, {"top_p": 0.9}, {"top_k": 50, "min_p": 0.05}])
def test_a_seed_gives_the_references_tokens_at_a_full_vocabulary(cuts):
    logits, options = draw(16, VOCAB, std=0.5), {"seed": 7, "position": 3, "outputs": "num_kept"} | cuts
    ours, right = F.sample(logits, **options), F.sample(logits.cpu(), backend="reference", **options)
    assert_close(vars(ours), vars(right), atol=1e-5, rtol=0, check_device=False)


@pytest.mark.parametrize("cuts", [{}, {"top_p": 0.9, "outputs": "support"}])
def test_a_trainer_replays_the_sampler(cuts):
    hidden, weight = draw(200, DIM), draw(VOCAB, DIM, std=0.07).requires_grad_()
    drawn = F.linear_sample(hidden[:8], weight, temperature=0.7, **cuts)
    rows = 8 if cuts else 200
    replayed = F.linear_logprobs(
        hidden[:rows], weight, drawn.token_ids.repeat(rows // 8), temperature=0.7, support=drawn.support
    )
    assert_close(replayed.logprobs[:8], drawn.logprobs, atol=1e-6 if cuts else 0, rtol=0)


@pytest.mark.parametrize(("vocab", "masked"), [(VOCAB, False), (50_257, True)])
def test_a_row_gives_the_same_bits_in_a_large_batch(vocab, masked):
    hidden, weight, mask = draw(4000, DIM), draw(vocab, DIM, std=0.07), draw(4000, vocab) > 1 if masked else None
    whole = F.linear_entropy(hidden, weight, mask=mask, backend="triton")
    for rows in (slice(0, 1), slice(1237, 1245), slice(3999, None)):
        part = F.linear_entropy(hidden[rows], weight, mask=mask[rows] if masked else None, backend="triton")
        assert torch.equal(part, whole[rows])


def test_a_head_is_verified_with_tf32_on(cuda_matmul):
    transformers = pytest.importorskip("transformers")
    from ragged_ops.integrations.huggingface import verified_head

    cuda_matmul.fp32_precision = "tf32"
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_embd=64, n_layer=1, n_head=2)).cuda().eval()
    assert verified_head(model).config.vocab_size == model.config.vocab_size


def test_more_logits_than_32_bits_can_count():
    logits = torch.zeros(2**31 // VOCAB + 2, VOCAB, dtype=torch.bfloat16, device="cuda")
    logits[-1].normal_()
    assert torch.equal(F.entropy(logits, backend="triton")[-1], F.entropy(logits[-1], backend="triton"))
