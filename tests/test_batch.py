import pickle
from itertools import accumulate

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ragged_ops import RaggedBatch


def test_tokens_are_scored_from_the_row_before_in_their_own_sequence():
    batch = RaggedBatch([0, 2, 5])
    assert batch.scored_rows.tolist() == [0, 2, 3]
    assert torch.tensor([5, 6, 7, 8, 9])[batch.scored_tokens].tolist() == [6, 8, 9]


def test_an_empty_sequence_has_no_rows():
    batch = RaggedBatch([0, 2, 2, 5])
    assert batch.scored_rows.tolist() == [0, 2, 3]
    assert batch.scored_tokens.tolist() == [1, 3, 4]
    assert batch.last_rows.tolist() == [1, 4]


def test_sums_and_means():
    batch, values = RaggedBatch([0, 2, 2, 3]), torch.tensor([-1.0, -3, -5])
    assert batch.sum(values).tolist() == [-4, 0, -5]
    assert batch.mean(values).tolist() == [-2, 0, -5]


@pytest.mark.parametrize("neighbour", [1e30, float("-inf"), float("nan")])
def test_a_sum_is_blind_to_other_sequences_and_to_padding(neighbour):
    assert RaggedBatch([0, 1, 3]).sum(torch.tensor([neighbour, 1, 2, neighbour]))[1] == 3


def test_half_precision_is_summed_in_float32():
    total = RaggedBatch([0, 1001]).sum(torch.ones(1001, dtype=torch.bfloat16))
    assert (total.dtype, total.item()) == (torch.float32, 1001)


def test_a_mean_has_a_gradient_even_when_empty():
    values = torch.ones(4, requires_grad=True)
    assert torch.autograd.grad(RaggedBatch([0, 2, 3]).mean(values).sum(), values)[0].tolist() == [0.5, 0.5, 1, 0]
    assert torch.autograd.grad(RaggedBatch([0]).mean(values).sum(), values)[0].tolist() == [0, 0, 0, 0]


@pytest.mark.parametrize(
    ("position_ids", "cu_seqlens"),
    [([0, 1, 0, 0, 0, 1], [0, 2, 3, 4, 6]), ([[0, 1], [2, 3]], [0, 2, 4]), ([7, 8, 3], [0, 2, 3]), ([], [0])],
)
def test_from_position_ids(position_ids, cu_seqlens):
    batch = RaggedBatch.from_position_ids(position_ids)
    assert batch.cu_seqlens.tolist() == cu_seqlens
    assert batch.positions.tolist() == torch.tensor(position_ids).flatten().tolist()


def test_positions_start_at_the_offsets():
    assert RaggedBatch([0, 2, 2, 5], offsets=[10, 7, 0]).positions.tolist() == [10, 11, 0, 1, 2]


def test_a_mask_keeps_its_padding_on_either_side():
    mask = torch.tensor([[0, 0, 1, 1], [1, 1, 1, 0], [0, 0, 0, 0], [0, 1, 1, 0]])
    padded = torch.arange(1, 17).view(4, 4)
    batch = RaggedBatch.from_attention_mask(mask, prompt_lens=[0, 2, 0, 1])
    packed = batch.pack(padded)
    assert packed.tolist() == [3, 4, 5, 6, 7, 14, 15]
    assert torch.equal(batch.unpack(packed), padded * mask)
    scored = batch.scored.unpack(packed[batch.scored_tokens])
    assert scored.tolist() == [[0, 0, 0, 4], [0, 0, 7, 0], [0, 0, 0, 0], [0, 0, 15, 0]]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: RaggedBatch([0, 3, 2]), "must not decrease; got 3, then 2"),
        (lambda: RaggedBatch([1, 2]), "must start at 0; got 1"),
        (lambda: RaggedBatch([]), "must start at 0"),
        (lambda: RaggedBatch([0.0, 2.0]), "must hold integers"),
        (lambda: RaggedBatch([[0, 2]]), "one dimension"),
        (lambda: RaggedBatch([0, 4]).sum(torch.ones(3)), "ends at 4, past the 3 rows"),
        (lambda: RaggedBatch([0, 2], prompt_lens=[3]), r"prompt_lens\[0\] is 3"),
        (lambda: RaggedBatch([0, 2], prompt_lens=[1, 1]), "2 values for 1 sequences"),
        (lambda: RaggedBatch([0, 2], offsets=[-1]), "offsets must not be negative"),
        (lambda: RaggedBatch.from_lengths([2, -1]), "lengths must not be negative"),
        (lambda: RaggedBatch.from_attention_mask(torch.tensor([[1, 0, 1]])), "padding between its tokens"),
        (lambda: RaggedBatch.from_attention_mask(torch.tensor([[1, 1, 2]])), "only 0 and 1"),
        (lambda: RaggedBatch([0, 2]).pack(torch.ones(2, 2)), r"shape \[1, 2, ...\]"),
    ],
)
def test_bad_metadata_says_what_is_wrong(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_later_changes_to_the_input_do_not_reach_the_batch():
    cu_seqlens = torch.tensor([0, 2, 5])
    batch = RaggedBatch(cu_seqlens)
    cu_seqlens[-1] = 99
    assert pickle.loads(pickle.dumps(batch)).cu_seqlens.tolist() == [0, 2, 5]


def test_indices_first_read_in_inference_mode_serve_training():
    batch, values = RaggedBatch([0, 3]), torch.ones(3, requires_grad=True)
    with torch.inference_mode():
        assert batch.scored_rows.tolist() == [0, 1]
    values[batch.scored_rows].sum().backward()
    assert values.grad.tolist() == [1, 1, 0]


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(0, 2**40)), max_size=6))
def test_indices_equal_a_loop_over_the_sequences(sequences):
    prompts, completions, offsets = ([each[field] for each in sequences] for field in range(3))
    lengths = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    batch = RaggedBatch.from_lengths(lengths, prompts, offsets)
    positions, scored, sums = [], [], []
    for start, length, prompt, offset in zip(accumulate([0, *lengths]), lengths, prompts, offsets, strict=False):
        positions += range(offset, offset + length)
        scored += range(start + max(prompt, 1), start + length)
        sums.append(sum(range(start, start + length)))
    tokens = torch.arange(sum(lengths))
    assert batch.positions.tolist() == positions
    assert batch.scored_tokens.tolist() == scored
    assert batch.scored.positions.tolist() == [positions[token] for token in scored]
    assert batch.sum(tokens).tolist() == sums
    assert torch.equal(batch.pack(batch.unpack(tokens)), tokens)
