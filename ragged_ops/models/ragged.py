"""A ragged batch through a whole model, in the quickest way that is checked to give each sequence its own result."""

import inspect
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ragged_ops.batch import RaggedBatch
from ragged_ops.models.packing.packs import Pack, Scored, make_groups, make_tree
from ragged_ops.models.packing.passes import CACHES, ROUTED
from ragged_ops.models.recipe import Recipe, joined
from ragged_ops.models.runner import FILLER, Runner
from ragged_ops.models.sharding import is_sharded, largest_of_ranks, transformer_in, unwrapped

OURS_TO_SET = {"input_ids", "inputs_embeds", "attention_mask", "position_ids", "labels", "logits_to_keep", "use_cache"}
PASS_COST = 128
"""How many tokens a shared prompt must save to be worth passes of its own."""

Step = tuple[str, Pack]
"""A way of `Passes`, and what it runs. Filler has the member -1."""


@dataclass(frozen=True)
class Result:
    logits: Recipe
    order: Tensor
    """For each row that was asked for, its row in `logits`. Sequences that share a token name the same one."""
    aux_loss: Tensor | None


def input_names(model: nn.Module) -> set[str]:
    """What a caller may pass on to the model, such as its images."""
    if (inner := transformer_in(model)) is None:
        raise TypeError(f"this needs a Transformers model, not a {type(model).__name__}")
    parameters = inspect.signature(inner.forward).parameters.values()
    return {ROUTED, *(each.name for each in parameters if each.kind is not each.VAR_KEYWORD)} - {*OURS_TO_SET, *CACHES}


def split_ids(token_ids: Tensor, batch: RaggedBatch) -> list[list[int]]:
    if not isinstance(batch, RaggedBatch):
        raise TypeError(f"batch must be a RaggedBatch, not {type(batch).__name__}")
    if token_ids.ndim != 1:
        raise ValueError(f"token_ids must be packed as [tokens], not {list(token_ids.shape)}: see RaggedBatch.pack")
    batch.check_rows("token_ids", token_ids)
    ids = token_ids.tolist()
    return [ids[start:end] for start, end in pairwise([0, *accumulate(batch.host_lengths)])]


def run_batch(
    model: nn.Module, token_ids: Tensor, batch: RaggedBatch, rows: str, inputs: dict[str, Any], hidden: bool = False
) -> Result:
    """The logits of the batch's "scored", "last" or "all" rows, or with `hidden` the head's input in their place."""
    ids, wanted, runner = split_ids(token_ids, batch), _wanted(batch, rows), Runner(unwrapped(model))
    passes, inputs = runner.passes(), {name: value for name, value in inputs.items() if value is not None}
    if passes.gives_hidden and not hidden:
        raise ValueError(f"a {type(runner.model).__name__} has no logits to score: call hidden_states")
    passes.gives_hidden, has_inputs = hidden, bool(inputs.keys() - {ROUTED})
    is_routed = inputs.get(ROUTED, getattr(runner.model.config.get_text_config(), ROUTED, False)) and not hidden
    sequences = {}
    for member, (own, columns, offset) in enumerate(zip(ids, wanted, batch.host_offsets, strict=True)):
        # A router's loss is over every token, and an image must find all of its placeholders.
        if read := sorted({*columns, len(own) - 1}) if own and (is_routed or has_inputs) else columns:
            sequences[member] = Scored([*own, 0], [column + 1 for column in read], offset, reads_last=False)
    _refuse_faults(runner, sequences, inputs.keys() - {ROUTED})
    inputs |= {name: _laid_out(name, inputs[name], batch) for name in inputs if name.endswith("token_type_ids")}
    (steps, longest), parts = _plan(runner, sequences, has_inputs), []
    for index, (way, pack) in enumerate(steps, 1):
        runner.make_ready_for(longest)
        if index == len(steps) or not isinstance(model, DistributedDataParallel):  # DDP expects one forward a backward
            passes.call = model
        if (is_real := pack.members != [-1]) and is_routed:
            passes.routers = passes.routers or []
        parts.append(getattr(passes, way)(pack.sequences[0] if way == "alone" else pack, **inputs if is_real else {}))
    logits, aux_loss = joined(parts), getattr(passes.outputs, "aux_loss", None) if is_routed else None
    if is_routed and not sequences:
        aux_loss = logits.hidden.new_zeros((), dtype=torch.float32)
    return Result(logits, torch.tensor(_order(steps, wanted), dtype=torch.int64, device=logits.hidden.device), aux_loss)


def _refuse_faults(runner: Runner, sequences: dict[int, Scored], inputs: set[str]) -> None:
    """On all ranks or on none, since the others would wait for one that raised."""
    has_media = any(not name.endswith("token_type_ids") for name in inputs)
    faults = [fault for each in sequences.values() if (fault := runner.unknown_token(each, has_media))]
    is_faulty, *kinds = largest_of_ranks(runner.model, bool(faults), bool(inputs), not (inputs and sequences))
    if all(kinds) and is_sharded(runner.model):
        faults.append("with sharded weights, every rank or none must have images or other inputs")
    elif inputs:
        fits = runner.probe("padded") and all(each.end <= runner.steady_length for each in sequences.values())
        if any(each.offset for each in sequences.values()) or (len(sequences) > 1 and not fits):
            faults.append("with its other inputs, this model can take these sequences only one at a time, at offset 0")
        (is_faulty,) = largest_of_ranks(runner.model, bool(faults))
    if faults or is_faulty:
        raise ValueError(faults[0] if faults else "another rank has a batch that this model cannot take")


def _wanted(batch: RaggedBatch, rows: str) -> list[list[int]]:
    """For each sequence, the places of the tokens whose rows are asked for."""
    if rows not in ("scored", "last", "all"):
        raise ValueError(f"rows must be 'scored', 'last' or 'all'; got {rows!r}")
    if rows != "scored":
        return [list(range(length)[-1:] if rows == "last" else range(length)) for length in batch.host_lengths]
    places = batch.scored_rows - batch.cu_seqlens[batch.scored.sequence_ids]
    return [each.tolist() for each in places.cpu().split(batch.scored.host_lengths)] if len(batch) else []


def _laid_out(name: str, values: Tensor, batch: RaggedBatch) -> Tensor:
    """An input with an entry for each token, packed or padded like the batch, in the rows of a padded pass."""
    values = batch.pack(values) if values.ndim == 2 else values
    batch.check_rows(name, values)
    return RaggedBatch.from_lengths(list(filter(None, batch.host_lengths))).unpack(values)


def _plan(runner: Runner, sequences: dict[int, Scored], has_inputs: bool) -> tuple[list[Step], int]:
    """As many steps on all ranks, and the longest sequence of any."""
    left, steps = {} if has_inputs else dict(sequences), []

    def take(way: str, members: list[int]) -> None:
        pack = make_tree({member: left[member] for member in members}) if members[1:] else None
        if runner.check(pack, way) and pack:
            steps.append((way, pack))
            for member in members:
                del left[member]

    def plain() -> dict[int, Scored]:
        return {member: each for member, each in left.items() if each.end <= runner.steady_length and not each.offset}

    take("packed", [member for member, each in left.items() if each.end <= runner.steady_length])
    for members in make_groups(make_tree(plain()), PASS_COST) if runner.obstacle and runner.may_cache else ():
        take("cached", members)
    take("padded", list(plain()))
    if has_inputs and sequences:  # only the model knows whose an image is, so all run in order and share nothing
        steps.append(("padded", pack := Pack()))
        for member, sequence in sequences.items():
            pack.add(member, sequence, min_shared=len(sequence.ids))
    if runner.obstacle:
        way = "one at a time" if "padded" in runner.findings.obstacles else "as padded batches"
        way = "after their cached prompts" if any(name == "cached" for name, _ in steps) else way
        runner.profile.say(f"{runner.obstacle}. Running them {way}.")
    steps += [("alone", make_tree({member: each})) for member, each in left.items()]
    longest = max((each.end for each in sequences.values()), default=0)
    count, longest = largest_of_ranks(runner.model, max(len(steps), 1), longest)
    return [("alone", make_tree({-1: FILLER}))] * (count - len(steps)) + steps, longest


def _order(steps: list[Step], wanted: list[list[int]]) -> list[int]:
    firsts: dict[tuple[int, int], int] = {}
    rows: dict[tuple[int, int], int] = {}
    count = 0
    for number, (way, pack) in enumerate(steps):
        for member, sequence, path in zip(pack.members, pack.sequences, pack.paths, strict=True):
            for row, position in enumerate(sequence.scored, count):
                is_shared = way == "packed"  # otherwise each has its own dropout
                rows[member, position - 1] = firsts.setdefault((number, path[position - 1]), row) if is_shared else row
            count += len(sequence.scored)
    return [rows[member, column] for member, columns in enumerate(wanted) for column in columns]
