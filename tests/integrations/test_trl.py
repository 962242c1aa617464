from itertools import product

import pytest
import torch
import trl
from torch.testing import assert_close
from trl.kernels import ChunkedLogProbFunction
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.trainer import distillation_trainer, utils

from ragged_ops import functional as F
from ragged_ops.integrations.huggingface import HeadError, fuse_head
from ragged_ops.integrations.trl import install
from tests.tiny_models import tiny_model

OUTPUTS = ("log_probs", "entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@pytest.fixture
def calls(monkeypatch):
    """The number of rows in each call of our op."""
    rows, op = [], F.linear_logprobs
    monkeypatch.setattr(F, "linear_logprobs", lambda x, *args, **kwargs: rows.append(len(x)) or op(x, *args, **kwargs))
    return rows


@pytest.mark.parametrize(("support", "outputs"), [*product([False, True], [OUTPUTS[:1], OUTPUTS])])
def test_every_result_and_gradient_equals_trls_own(support, outputs):
    generator = torch.Generator().manual_seed(0)
    leaves = [torch.randn(shape, generator=generator, requires_grad=True) for shape in [(4, 8), (50, 8), (50,)]]
    hidden, weight, bias = leaves
    targets = torch.tensor([(hidden[0] @ weight.T + bias).argmax(), 7, 0, 49])
    # Padding, a repeated id, and the row of zeros that stands for a masked token.
    support_ids = torch.tensor([[targets[0], 3, 20], [7, 9, -1], [0, 0, 0], [49, 9, 9]]) if support else None
    score_ids = torch.tensor([[3, 20], [9, -1], [0, 0], [-1, 49]])

    def results(function):
        values = function.apply(*leaves, targets, 0.7, 16, 5.0, 0.5, outputs, support_ids, score_ids)
        differentiable = [each is not None and each.requires_grad for each in values]
        loss = sum(values[place].sum() * (place + 1) for place in range(6) if differentiable[place])
        return values, differentiable, torch.autograd.grad(loss, leaves)

    with install():
        assert_close(results(utils._ChunkedLogProbFunction), results(ChunkedLogProbFunction), atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
@pytest.mark.parametrize("softcaps", [(None, 3.0), (2.0, None)])
def test_the_divergence_and_its_gradients_equal_trls_own(beta, softcaps):
    generator = torch.Generator().manual_seed(0)
    shapes = [(4, 8), (50, 8), (50,), (4, 6), (50, 6), (50,)]
    leaves = [torch.randn(shape, generator=generator, requires_grad=True) for shape in shapes]

    def results(function):
        divergence, entropy = function.apply(*leaves, beta, 0.7, 0.5, softcaps[0], 1.5, softcaps[1])
        gradients = torch.autograd.grad(divergence @ torch.arange(4.0), leaves, allow_unused=True)
        return divergence, entropy, entropy.requires_grad, gradients

    with install():
        found = results(distillation_trainer.ChunkedDivergenceFunction)
    assert_close(found, results(ChunkedDivergenceFunction), atol=2e-5, rtol=1e-5)


def padded_head(generator, width, rows):
    """Hidden states, weight and bias. Past 50 rows, the padding would take all the probability."""
    hidden, weight, bias = (torch.randn(shape, generator=generator) for shape in [(4, width), (rows, width), (rows,)])
    bias[50:] = 100
    return [each.requires_grad_() for each in (hidden, weight, bias)]


def plain_logprobs(hidden, weight, bias):
    return ((hidden.double() @ weight.double().T + bias)[:, :50] / 0.7).log_softmax(-1)


@pytest.mark.parametrize("rows", [50, 64])
def test_a_heads_padding_takes_no_probability_and_no_gradient(rows):
    leaves, targets = padded_head(torch.Generator().manual_seed(0), 8, rows), torch.tensor([3, 7, 0, 49])
    every = plain_logprobs(*leaves)
    expected = every[range(4), targets].float(), -(every.exp() * every).sum(-1).float()
    with install():
        found = utils._ChunkedLogProbFunction.apply(*leaves, targets, 0.7, 16, None, 1.0, OUTPUTS, None, None, 50)[:2]
    found, expected = ((each, torch.autograd.grad(sum(each).sum(), leaves)) for each in (found, expected))
    assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("beta", [0.0, 0.25, 1.0])
def test_a_divergence_leaves_out_the_padding_of_both_heads(beta):
    generator = torch.Generator().manual_seed(0)
    student, teacher = padded_head(generator, 8, 64), padded_head(generator, 6, 56)
    s, t = plain_logprobs(*student), plain_logprobs(*teacher)
    mixture = ((1 - beta) * s.exp() + beta * t.exp()).log()
    from_s, from_t = ((each.exp() * (each - mixture)).sum(-1).float() for each in (s, t))
    expected = {0: from_t, 1: from_s}.get(beta, beta * from_t + (1 - beta) * from_s)
    with install():
        function = distillation_trainer.ChunkedDivergenceFunction
        found, entropy = function.apply(*student, *teacher, beta, 0.7, 1.0, None, 1.0, None, 50)
    assert_close(entropy, -(s.exp() * s).sum(-1).float(), atol=2e-5, rtol=1e-5)
    found, expected = ((each, torch.autograd.grad(each.sum(), student)) for each in (found, expected))
    assert_close(found, expected, atol=2e-5, rtol=1e-5)


@pytest.mark.skipif(trl.__version__.startswith("1.20."), reason="this TRL scores a head's padding too")
def test_trl_passes_on_a_models_unpadded_vocabulary():
    model, ids = tiny_model("llama"), torch.tensor([[5, 6, 7, 8]])
    model.config.unpadded_vocab_size = 10
    expected = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1, :10], ids[0, 1:])
    utils.add_fused_lm_head(model)
    with install():
        assert_close(model(ids, labels=ids, fused_lm_head=True).loss, expected)


def test_a_bf16_teacher_and_a_batch_with_nothing_to_distil():
    student, teacher = torch.ones(1, 3, 4, requires_grad=True), torch.ones(1, 3, 2, dtype=torch.bfloat16)
    heads = (student, teacher, torch.eye(4), torch.eye(4, 2, dtype=torch.bfloat16))
    expected = distillation_trainer._chunked_divergence_loss(*heads, torch.ones(1, 3), 0.5)
    with install():
        assert_close(distillation_trainer._chunked_divergence_loss(*heads, torch.ones(1, 3), 0.5), expected)
        distillation_trainer._chunked_divergence_loss(*heads, torch.zeros(1, 3), 0.5)[0].backward()
    assert not student.grad.any()


def test_a_divergence_with_other_arguments_is_refused(monkeypatch):
    monkeypatch.setattr(distillation_trainer, "ChunkedDivergenceFunction", ChunkedLogProbFunction)
    with pytest.raises(RuntimeError, match="its divergence takes"):
        install()


def test_masked_rows_are_not_scored_and_may_be_all(calls):
    model, ids = tiny_model("llama"), torch.tensor([[5, 6, 7, 8]])
    utils.add_fused_lm_head(model)
    with install():
        calls.clear()
        model(ids, labels=ids.masked_fill(ids < 8, -100), fused_lm_head=True)
        model(ids, labels=torch.full_like(ids, -100), support_ids=ids[..., None], fused_lm_head=True).loss.backward()
    assert calls == [1, 0]
    assert not model.lm_head.weight.grad.any()


def test_installations_are_undone_in_any_order():
    before = dict(vars(utils))
    first, second = install("torch"), install("reference")
    first.undo()
    first.undo()
    assert utils._ChunkedLogProbFunction.apply.args[0].logprob.backend == "reference"
    second.undo()
    assert vars(utils) == before


class OtherArguments(ChunkedLogProbFunction):
    @staticmethod
    def forward(ctx, hidden, weight, targets):
        pass


class OtherResults(ChunkedLogProbFunction):
    @classmethod
    def apply(cls, *arguments):
        logprobs, *rest = ChunkedLogProbFunction.apply(*arguments)
        return -logprobs, *rest


@pytest.mark.parametrize(
    ("name", "changed", "message"),
    [
        ("_ChunkedLogProbFunction", None, "do not call"),
        ("add_fused_lm_head", tiny_model, "do not call"),
        ("_ChunkedLogProbFunction", OtherArguments, r"takes \(hidden, weight, targets\)"),
        ("_ChunkedLogProbFunction", OtherResults, "gives other results"),
    ],
)
def test_a_trl_whose_seam_differs_is_refused(monkeypatch, name, changed, message):
    monkeypatch.setattr(utils, name, changed)
    before = dict(vars(utils))
    with pytest.raises(RuntimeError, match=f"cannot run behind trl .*{message}.*tested with trl 1.20 and 1.21"):
        install()
    assert vars(utils) == before


def test_an_unknown_backend_or_output_is_refused():
    with pytest.raises(ValueError, match="unknown logprob backend 'fast'"):
        install("fast")
    with install(), pytest.raises(RuntimeError, match=r"does not know: \['rank'\]"):
        utils._ChunkedLogProbFunction.apply(*[None] * 6, outputs=("rank",))


def test_autocast_rounds_the_inputs_but_not_the_logits():
    generator = torch.Generator().manual_seed(0)
    hidden, weight = torch.randn(3, 8, generator=generator), torch.randn(50, 8, generator=generator)
    with torch.autocast("cpu", torch.bfloat16), install():
        logprobs, *_ = utils._ChunkedLogProbFunction.apply(hidden, weight, None, torch.arange(3), 1.0, 16)
    logits = hidden.bfloat16().double() @ weight.bfloat16().double().T
    assert_close(logprobs, logits.log_softmax(-1).diagonal().float())


def test_a_trainers_call_of_a_fused_head_is_sent_here():
    model, ids = tiny_model("llama"), torch.tensor([[5, 6, 7]])
    utils.add_fused_lm_head(model)
    expected = model(ids).logits[0].log_softmax(1)[[0, 1], [6, 7]]
    fuse_head(model)
    assert_close(model(ids, labels=ids).logprobs[0], expected)
    with pytest.raises(HeadError, match=r"trl.install\(\)"):
        model(ids, labels=ids, fused_lm_head=True)
