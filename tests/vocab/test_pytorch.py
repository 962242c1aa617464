"""The modules inside the rest of PyTorch: copies, threads, autocast, checkpointing and compilation."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from torch._inductor import config as inductor
from torch.autograd import forward_ad
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import ragged_ops as ro
from ragged_ops import functional as F
from ragged_ops.vocab.logits import Logits, Rows
from ragged_ops.vocab.operator import flatten, identify, write_spec
from ragged_ops.vocab.reduction import Job
from ragged_ops.vocab.reductions.kl import KL
from ragged_ops.vocab.reductions.scores import Scores
from ragged_ops.vocab.reductions.unembed import Unembed

IDS = torch.tensor([1, 2, -100, 4, 5, 6, 7])


def inputs(seed=0, rows=7):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(size, 8, generator=generator, requires_grad=True) for size in (rows, 40)]


class Head(torch.nn.Module):
    """Every op over the vocabulary, in one loss."""

    def __init__(self, backend):
        super().__init__()
        head = {"vocab_size": 40, "model_dim": 8, "softcap": 9, "norm": "rms", "backend": backend}
        self.logprob = ro.build(ro.LogProbConfig(**head, outputs=("entropy", "rank"), top_logprobs=2))
        self.unembed, self.entropy = ro.build(ro.UnembedConfig(**head)), ro.build(ro.EntropyConfig(**head))
        self.kl = ro.build(ro.KLConfig(**head, temperature_q=2))
        self.batch = ro.RaggedBatch([0, 3, 3, 7])

    def forward(self, hidden, weight):
        scores = self.logprob(hidden, IDS, self.batch, weight, mask=[0], temperature=0.7)
        parts = [scores.mean(), scores.entropy * scores.rank, scores.top_logprobs]
        parts += [self.unembed(hidden, weight, self.batch), self.entropy(hidden, self.batch, weight)]
        parts += [self.kl(hidden, hidden, self.batch, weight_p=weight, weight_q=weight, mask=[3])]
        return sum(part.sum() for part in parts)


def step(loss, seed=0, rows=7):
    leaves = inputs(seed, rows)
    value = loss(*leaves)
    return value, *torch.autograd.grad(value, leaves)


def same(actual, expected):
    assert_close(actual, expected, atol=0, rtol=0)


def test_modules_pickle_and_copy(backend):
    head = Head(backend)
    expected, pickled = step(head), pickle.dumps(head)
    same(step(copy.deepcopy(head)), expected)
    same(step(pickle.loads(pickled)), expected)


def test_autocast_rounds_nothing(backend):
    expected = step(Head(backend))
    with torch.autocast("cpu", torch.bfloat16):
        same(step(Head(backend)), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(backend, reentrant):
    head, leaves = Head(backend), inputs()
    checkpoint(head, *leaves, use_reentrant=reentrant).backward()
    assert_close([each.grad for each in leaves], step(head)[1:])


def test_calls_from_several_threads(tuned):
    head = Head(tuned)
    with ThreadPoolExecutor(4) as pool:
        same(list(pool.map(lambda seed: step(head, seed), range(16))), [step(head, seed) for seed in range(16)])


def test_modules_compile_whole(tuned):
    torch.compiler.reset()
    compiler = "inductor" if tuned == "native" else "aot_eager"
    # Inductor's own loops stay scalar: on a cold cache, it would build a probe for each instruction set of the CPU.
    with inductor.patch({"cpp.vec_isa_ok": False, "compile_threads": 1}):
        actual = step(torch.compile(Head(tuned), fullgraph=True, backend=compiler))
    assert_close(actual, step(Head(tuned)))


def test_functions_compile_whole(tuned):
    def loss(hidden, weight, temperature):
        targets, options = torch.arange(len(hidden)), {"temperature": temperature, "backend": tuned}
        logits = F.unembed(hidden, weight, **options)
        fused = F.linear_logprobs(hidden, weight, targets, outputs=("entropy",), softcap=5.0, **options)
        return F.logprobs(logits, targets, **options).sum() + (fused.entropy + F.kl(logits, -logits, **options)).sum()

    torch.compiler.reset()
    # Every backend is traced as the same operator, so each takes one way to dynamic sizes: at once, or by recompiling.
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager", dynamic=tuned == "torch" or None)
    for rows, temperature in ((5, 0.7), (9, 1.3)):
        actual, expected = (step(lambda *x, f=f, t=temperature: f(*x, t), rows=rows) for f in (compiled, loss))
        assert_close(actual, expected)


def test_a_compiled_call_still_checks_its_targets(tuned):
    compiled = torch.compile(lambda x, y: F.logprobs(x, y, backend=tuned).logprobs, fullgraph=True, backend="aot_eager")
    with pytest.raises(ValueError, match="targets must lie"):
        compiled(torch.zeros(1, 4), torch.tensor([4]))


@pytest.mark.parametrize("reduction", [Scores(("logprobs",), IDS[:, None]), KL(), Unembed()], ids=type)
def test_operators_pass_opcheck(tuned, reduction):
    sides = tuple(Logits(Rows(hidden), weight) for hidden, weight in map(inputs, range(1 + isinstance(reduction, KL))))
    tensors = []
    spec = write_spec(identify(Head(tuned).logprob.kernels), flatten(Job(reduction, sides, 40), tensors))
    torch.library.opcheck(torch.ops.ragged_ops.vocab_forward, (spec, tensors))
    needs, tensors = [each.requires_grad for each in tensors], [each.detach() for each in tensors]
    data = torch.ops.ragged_ops.vocab_forward(spec, tensors)
    torch.library.opcheck(torch.ops.ragged_ops.vocab_backward, (spec, tensors, data, torch.ones_like(data), needs))


def test_one_compiled_module_serves_any_batch(tuned):
    module = ro.build(ro.LogProbConfig(vocab_size=8, backend=tuned))
    torch.compiler.reset()
    compiled = torch.compile(lambda *call: module(*call).mean(), fullgraph=True, backend="aot_eager", dynamic=True)
    for count in range(2, 13):  # more than Dynamo would recompile
        batch = ro.RaggedBatch.from_lengths(range(3, 3 + count))
        call = torch.randn(batch.num_tokens, 8), torch.randint(8, (batch.num_tokens,)), batch
        assert_close(compiled(*call), module(*call).mean())


def direct_calls(backend):
    """One call of each kind that would go straight to a kernel, on `[2, 4]` input."""
    module, batch = ro.build(ro.LogProbConfig(vocab_size=4, backend=backend)), ro.RaggedBatch([0, 2])
    ids, angles = torch.tensor([0, 1]), torch.tensor([[0.1, 0.2], [0.3, 0.4]])
    return [
        lambda x: module(x, ids, batch).logprobs,
        lambda x: F.entropy(x, backend=backend),
        lambda x: F.rotary(x[:, None], angles.cos(), angles.sin(), backend=backend),
    ]


@pytest.mark.parametrize("kind", range(3))
def test_tracers_and_unusual_tensors_reach_the_operator(tuned, kind):
    call, x = direct_calls(tuned)[kind], torch.arange(8.0).view(2, 4).sin()
    assert_close(make_fx(call, _error_on_data_dependent_ops=False)(torch.zeros(2, 4))(x), call(x))
    assert_close(call(torch._neg_view(-x)), call(x))
    assert_close(call(AsyncCollectiveTensor(x)), call(x))
    is_rotary = kind == 2  # which is linear, and alone has a forward mode
    with forward_ad.dual_level(), nullcontext() if is_rotary else pytest.raises(NotImplementedError):
        assert_close(forward_ad.unpack_dual(call(forward_ad.make_dual(x, x.cos()))).tangent, call(x.cos()))


def test_a_mask_that_is_a_subclass_is_applied(tuned):
    mask = AsyncCollectiveTensor(torch.tensor([False, True]))
    assert F.logprobs(torch.zeros(2), 0, mask=mask, backend=tuned).logprobs == 0


def test_editing_a_batchs_indices_does_not_reach_the_kernels(tuned):
    batch = ro.RaggedBatch([0, 2])
    batch.scored_rows.add_(10**9)
    module = ro.build(ro.LogProbConfig(vocab_size=1, backend=tuned))
    assert module(torch.zeros(2, 1), torch.tensor([0, 0]), batch).logprobs == 0
    with pytest.raises(AttributeError):
        batch.positions = 1
