"""The one check of packing: a sequence in a pack must give what it gives alone. Run it inside `checking`."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ragged_ops.models.output_layer import as_matmul_input
from ragged_ops.models.packing.attention import Unpackable
from ragged_ops.models.packing.lengths import context_length, steady_length
from ragged_ops.models.packing.packs import MIN_SHARED, Pack, Scored, make_tree
from ragged_ops.models.packing.passes import Passes
from ragged_ops.models.profile import checking
from ragged_ops.models.recipe import Recipe
from ragged_ops.registry import SelectionError

Together = Callable[[Pack], Recipe]


def attempt(together: Together, pack: Pack) -> Recipe:
    """A pack's logits, or `Unpackable`: whatever a model makes of a pack, its own forward remains."""
    try:
        return together(pack)
    except (Unpackable, SelectionError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        cause = "makes its own attention mask" if "_Mask" in str(error) else f"fails on a pack ({error!r})"
        raise Unpackable(f"it {cause}") from error


def check_pack(passes: Passes, together: Together, pack: Pack, indices: Iterable[int], limit: float = 0) -> Recipe:
    """The pack's logits, or `Unpackable` if one of these sequences is more than rounding from its run alone."""
    alone = [(index, passes.alone(pack.sequences[index])) for index in indices]  # first, since every rank gets this far
    logits = attempt(together, pack)
    rows = logits.inputs.split([len(each.scored) for each in pack.sequences])
    for index, expected in alone:
        gap = gap_between(passes.model, rows[index], expected.inputs) if logits.shares_head_with(expected) else 1
        if gap > limit:
            length = len(pack.sequences[index].inputs)
            raise Unpackable(f"a sequence of {length} tokens differs by {gap:.2%} from its run alone")
    return logits


def check_leaks(passes: Passes, row_inputs: Callable[[Pack], dict[str, Any]] | None = None) -> None:
    """Spoil a stranger's embeddings, and see whether the two completions after it notice.

    Our attention never reads the stranger, so it is made NaN, and any state that passes on shows, however faint. With
    `row_inputs`, the model's own attention runs. That multiplies what it masks by zero, so the stranger is jumbled.
    """
    stranger, prompt, *completions = random_ids(passes.model, 4)
    pack, after = Pack(), slice(len(stranger) - 1, len(stranger) + 2)
    for member, ids in enumerate([stranger, *(prompt + completion for completion in completions)]):
        pack.add(member, Scored(ids, range(1, len(ids))), min_shared=len(ids) if row_inputs else MIN_SHARED)
    together = partial(passes.in_a_row, **row_inputs(pack)) if row_inputs else passes.packed

    def spoil(_: object, __: object, embeddings: Tensor) -> Tensor:
        spoiled = embeddings.flip(-1) if row_inputs else embeddings * math.nan
        return torch.cat([spoiled[..., : after.start, :], embeddings[..., after.start :, :]], -2)

    with passes.model.get_input_embeddings().register_forward_hook(spoil):
        spoiled = attempt(together, pack).inputs.float()
    if spoiled[after.start :].isnan().any():
        raise Unpackable("it carries state from token to token outside its attention")
    # A model's own attention has no slower way to fall back on, so only a gross difference refuses it.
    clean = check_pack(passes, together, pack, [2], limit=0.1 if row_inputs else 0).inputs.float()
    share = 1e-5 if _epsilon(passes.model) < 1e-6 else 1e-2  # two runs of one shape hardly differ in rounding
    if row_inputs and (spoiled - clean)[after].norm() > share * clean[after].norm():
        raise Unpackable("its samples read each other")


def may_skip_last_mlp(passes: Passes) -> bool:
    """Leave NaN in the rows that it skips. A model that runs its layers again carries that to the scored row."""
    (ids,) = random_ids(passes.model, 1)
    skipping = Passes(passes.model, passes.profile, unscored=math.nan)
    try:
        return not attempt(skipping.packed, make_tree({0: Scored(ids, [len(ids) - 1])})).inputs.isnan().any()
    except Unpackable:
        return False


def check_cache(passes: Passes) -> None:
    """A cache may hold the right values and still cut the gradient of the prompt that made them."""
    prompt, *endings = random_ids(passes.model, 3)
    late, embeddings = range(len(prompt) + 1, 2 * len(prompt)), passes.model.get_input_embeddings()
    pack = make_tree({member: Scored(prompt + ending, late) for member, ending in enumerate(endings)})

    def gradient(run: Together, pack: Pack) -> Recipe:
        leaves: list[Tensor] = []

        def cut(_: object, __: object, rows: Tensor) -> Tensor:
            leaves.append(rows.detach().requires_grad_())
            return leaves[-1].clone()

        with embeddings.register_forward_hook(cut):
            total = run(pack).inputs[: len(late)].float().sin().sum()
        return Recipe(torch.autograd.grad(total, leaves[0])[0][0, : len(prompt)].float())

    with torch.inference_mode(False), torch.enable_grad():
        runs = (passes.cached, lambda pack: passes.alone(pack.sequences[0]))
        found, expected = (attempt(partial(gradient, run), pack).hidden for run in runs)
    if not (found - expected).norm() <= max(1e-3, 16 * _epsilon(passes.model)) * expected.norm():
        raise Unpackable("its cache does not pass a gradient back to the prompt")


def reads_ahead(passes: Passes) -> bool:
    """Transformers also loads encoders, such as BERT, as causal LMs. A model that can be packed is not one."""
    prompt, *endings = random_ids(passes.model, 3)
    runs = []
    for ending in endings:
        with checking(passes.model):  # the same noise each time, for a model that samples
            runs.append(passes.alone(Scored(prompt + ending, range(1, len(prompt) + 1))).inputs)
    return gap_between(passes.model, *runs) > 0


def counts_padding(passes: Passes) -> bool:
    """Whether padding on the left, with no `position_ids`, changes a sequence's scores by moving it."""
    ids, padding = random_ids(passes.model, 2)
    scored, padded = Scored(ids, range(1, len(ids))), Scored(padding + ids, range(len(ids) + 1, 2 * len(ids)))
    mask = torch.tensor([[0] * len(ids) + [1] * len(ids)], device=passes.model.device)
    found = passes.alone(padded, attention_mask=mask).inputs
    at_zero, moved = (passes.alone(replace(scored, offset=offset)).inputs for offset in (0, len(ids)))
    return bool(gap_between(passes.model, found, at_zero)) and not gap_between(passes.model, found, moved)


def random_ids(model: Any, count: int, most: int = 12) -> list[list[int]]:
    """Short lists of ids, any two of which fit the context."""
    config = model.config.get_text_config()
    size = int(max(MIN_SHARED, min(most, context_length(config) / 2, steady_length(config) / 2)))
    known = min(config.vocab_size, getattr(model.get_input_embeddings(), "num_embeddings", config.vocab_size))
    return torch.randint(known, (count, size), generator=torch.Generator().manual_seed(0), device="cpu").tolist()


def _epsilon(model: Any) -> float:
    """Of the model's matmuls, which autocast or TF32 may make coarser than its weights."""
    dtype = as_matmul_input(torch.empty(0, dtype=model.dtype, device=model.device)).dtype
    library: Any = torch.backends.cuda if model.device.type == "cuda" else torch.backends.mkldnn
    reduced = {"tf32": 2**-10, "bf16": 2**-7}.get(library.matmul.fp32_precision, 0) if dtype == torch.float32 else 0
    return max(torch.finfo(dtype).eps, reduced)


def gap_between(model: Any, rows: Tensor, expected: Tensor) -> float:
    """The relative difference between two runs, or 0 if rounding explains it. A banned token counts as a 0."""
    rows, expected = (each.float().nan_to_num(math.nan, neginf=0) for each in (rows, expected))
    gaps = (rows - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    # In half precision single rows are noisy, as when rounding picks another expert.
    gap, limit = (gaps.max(), 2e-4) if (epsilon := _epsilon(model)) < 1e-6 else (gaps.mean(), 8 * epsilon)
    return 0 if gap <= limit else gap.nan_to_num(1).item()
