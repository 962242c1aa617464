"""A row that keeps many tokens is scored under a mask, and one that keeps few from its entries."""

import pytest
import torch
from torch.testing import assert_close

from ragged_ops import functional as F

VOCAB, LENGTHS = 3000, [2000, 5, 1500, 3000, 40, 1200]


def inputs():
    torch.manual_seed(0)
    runs = [torch.randperm(VOCAB)[:length] for length in LENGTHS]
    targets = torch.stack([ids[0] for ids in runs]).index_fill(0, torch.tensor(2), -100)
    return torch.randn(6, 16, requires_grad=True), torch.randn(VOCAB, 16, requires_grad=True), targets, runs


def support(runs):
    return torch.cat(runs), torch.tensor([0, *map(len, runs)]).cumsum(0)


def test_values_and_gradients_follow_the_definition(tuned):
    hidden, weight, targets, runs = inputs()
    scores = F.linear_logprobs(
        hidden, weight, targets, support=support(runs), outputs=("entropy", "rank"), backend=tuned
    )
    rows = [(weight[ids].double() @ row.double()).log_softmax(0) for row, ids in zip(hidden, runs, strict=True)]
    expected = torch.stack([torch.stack([z[0], -(z.exp() * z).sum(), (z >= z[0]).sum()]) for z in rows])
    pair = torch.stack([scores.logprobs, scores.entropy, scores.rank], 1), (expected * (targets >= 0)[:, None]).float()
    assert_close(*((each, torch.autograd.grad(each.sum(), (hidden, weight))) for each in pair), atol=2e-5, rtol=1e-5)


@torch.no_grad()
def test_a_rows_bits_do_not_depend_on_the_others():
    hidden, weight, targets, runs = inputs()
    whole = F.linear_logprobs(hidden, weight, targets, support=support(runs), batch_invariant=True).logprobs
    for row, ids in enumerate(runs):
        alone = F.linear_logprobs(hidden[[row]], weight, targets[[row]], support=support([ids]), batch_invariant=True)
        assert alone.logprobs == whole[row]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [(lambda ids: ids[1], "repeat an id"), (lambda _: -1, "must lie in"), (lambda _: VOCAB, "must lie in")],
)
def test_a_bad_id_in_a_wide_row_is_named(spoil, message):
    hidden, weight, targets, runs = inputs()
    runs[0][9] = spoil(runs[0])
    with pytest.raises(ValueError, match=message):
        F.linear_logprobs(hidden, weight, targets, support=support(runs))


@pytest.mark.parametrize("words", [50, 94, 100])
def test_a_wide_row_keeps_only_what_a_grammar_allows_too(words, tuned):
    hidden, weight, targets, runs = inputs()
    allowed = torch.full((6, words), 0x55555555, dtype=torch.int32)
    scores = F.linear_logprobs(
        hidden, weight, targets, support=support(runs), allowed=allowed, outputs="logsumexp", backend=tuned
    )
    kept = [ids[(ids % 2 == 0) & (ids < 32 * words)] for ids in runs]
    expected = torch.stack([(weight[kept[row]].double() @ hidden[row].double()).logsumexp(0) for row in (0, 3, 5)])
    pair = scores.logsumexp[[0, 3, 5]], expected.float()
    assert_close(*((each, torch.autograd.grad(each.sum(), (hidden, weight))) for each in pair), atol=2e-5, rtol=1e-5)
