import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ragged_ops import RaggedBatch, SampleConfig, build, rl

STOPS = {2, 9}
SEQUENCES = st.lists(st.tuples(*[st.lists(st.sampled_from([2, 4, 5, 9]), max_size=4)] * 2), max_size=4)


def through_first_stop(completion):
    return completion[: next((place + 1 for place, token in enumerate(completion) if token in STOPS), None)]


def test_the_cut_batch_has_offsets_only_if_it_was_given_them():
    sample, logits = build(SampleConfig(vocab_size=8)), torch.zeros(2, 8)
    plain, placed = (
        rl.find_stops(torch.tensor([4, 5]), STOPS, RaggedBatch.from_lengths([1, 1], offsets=offsets)).batch
        for offsets in (None, [0, 0])
    )
    sample(logits, placed, seed=1)
    with pytest.raises(ValueError, match="give the batch offsets"):
        sample(logits, plain, seed=1)


def test_each_completion_ends_at_its_first_stop():
    stops = rl.find_stops(torch.tensor([4, 9, 5, 2, 4, 2, 2, 4, 5, 2]), STOPS, RaggedBatch.from_lengths([4, 3, 2, 1]))
    assert stops.lengths.tolist() == [2, 2, 2, 1]
    assert stops.finished.tolist() == [True, True, False, True]
    assert stops.index.tolist() == [1, 1, -1, 0]


@given(SEQUENCES)
def test_ragged_tokens_and_their_arrays_are_cut_together(pairs):
    ids = [token for prompt, completion in pairs for token in prompt + completion] + [2]  # with a row of padding
    tokens, prompts = torch.tensor(ids), [len(prompt) for prompt, _ in pairs]
    batch = RaggedBatch.from_lengths([len(p + c) for p, c in pairs], prompts, offsets=[7] * len(pairs))
    kept = [(prompt, through_first_stop(completion)) for prompt, completion in pairs]
    stops = rl.find_stops(tokens, STOPS, batch)
    cut = stops.truncate(tokens)
    assert cut.tolist() == [token for prompt, completion in kept for token in prompt + completion]
    assert stops.lengths.tolist() == [len(completion) for _, completion in kept]
    assert stops.index.tolist() == [len(p + c) - 1 if STOPS & set(c) else -1 for p, c in kept]
    assert stops.batch.positions.tolist() == [7 + place for p, c in kept for place in range(len(p + c))]
    assert stops.truncate(tokens[batch.scored_tokens, None])[:, 0].tolist() == cut[stops.batch.scored_tokens].tolist()
    assert tokens.tolist() == ids


@given(SEQUENCES)
def test_padding_on_either_side_is_no_stop_even_if_it_equals_one(pairs):
    def padded(pairs, fill):
        rows = [[fill] * (4 - len(p)) + p + c + [fill] * (4 - len(c)) for p, c in pairs]
        return torch.tensor(rows, dtype=torch.int64).view(-1, 8)

    tokens, kept = padded(pairs, 2), [(prompt, through_first_stop(completion)) for prompt, completion in pairs]
    stops = rl.find_stops(tokens, [2, 9], mask=padded(pairs, 0) != 0, context_length=4)
    assert torch.equal(stops.truncate(tokens, fill=-1), padded(kept, -1))
    assert torch.equal(stops.truncate(tokens[:, 4:, None] / 2)[..., 0], padded(kept, 0)[:, 4:] / 2)
    assert stops.lengths.tolist() == [len(completion) for _, completion in kept]
    assert stops.index.tolist() == [3 + len(c) if STOPS & set(c) else -1 for _, c in kept]
    assert torch.equal(tokens, padded(pairs, 2))


def test_one_sequence_one_stop_id_and_a_context_for_each_row():
    tokens = torch.tensor([2, 4, 2, 5])
    assert rl.find_stops(tokens, 2).truncate(tokens).tolist() == [2, 0, 0, 0]
    assert not rl.find_stops(tokens, []).finished
    stops = rl.find_stops(tokens.expand(3, 4), torch.tensor([2]), context_length=torch.tensor([0, 1, 3]))
    assert (stops.index.tolist(), stops.lengths.tolist()) == ([0, 2, -1], [1, 2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ids: rl.find_stops(ids.float(), 2), "token_ids must hold integers"),
        (lambda ids: rl.find_stops(ids, 2, context_length=4), "between 0 and the number of columns; got 4"),
        (lambda ids: rl.find_stops(ids, 2, context_length=ids), "context_length must be one number"),
        (lambda ids: rl.find_stops(ids[None, None], 2), r"\[batch, seq\] or \[seq\]"),
        (lambda ids: rl.find_stops(ids, 2, RaggedBatch([0, 4])), "past the 3 rows"),
        (lambda ids: rl.find_stops(ids, 2, RaggedBatch([0, 3]), mask=ids), "describe padded tokens"),
        (lambda ids: rl.find_stops(ids, 2).truncate(ids > 0, fill=-100), "cannot hold the fill -100"),
        (lambda ids: rl.find_stops(ids, 2).truncate(ids, fill=-torch.inf), "cannot hold the fill -inf"),
        (lambda ids: rl.find_stops(ids, 2).truncate(ids[:2]), r"must begin with \[3\]"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.tensor([1, 2, 3]))


@pytest.mark.parametrize(
    "stops", [[[3, 4]], [9, [3, 4]], {(3, 4)}, torch.tensor([[3, 4]]), [torch.tensor([3, 4])], "\n"]
)
def test_a_stop_sequence_is_not_taken_for_its_tokens(stops):
    with pytest.raises(ValueError, match="stop_ids must be single token ids"):
        rl.find_stops(torch.tensor([1, 4, 9, 3, 4, 5]), stops)


@pytest.mark.parametrize("stops", [range(9, 11), {9: "end"}.keys(), (10, 9), [torch.tensor(9)], torch.tensor(9)])
def test_any_collection_of_ids_stops(stops):
    assert rl.find_stops(torch.tensor([1, 4, 9, 3]), stops).index == 2


def test_a_mask_in_the_place_of_the_batch_is_refused():
    with pytest.raises(TypeError, match="padded tokens take mask="):
        rl.find_stops(torch.tensor([1, 2]), 2, torch.ones(2))
