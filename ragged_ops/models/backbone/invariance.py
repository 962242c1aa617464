"""The check that a decoder gives a token the same bits alone, in a padded batch, and a few tokens at a time."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ragged_ops.models.packing.passes import CACHES

Decoder = Callable[..., Any]
Outputs = dict[str, Tensor]
"""What each module gave for the last sequence of a pass, as `[tokens, values]`, in the order in which they finished."""


def first_difference(model: nn.Module, decoder: Decoder, ids: Tensor) -> str | None:
    """Names the first module whose bits differ, and how it was run. `ids` is `[3, tokens]`."""
    length, alone = ids.shape[1], _outputs(model, decoder, input_ids=ids[-1:], use_cache=False)[0]
    mask = torch.ones_like(ids)
    mask[0, : length // 2] = 0
    padded = {"input_ids": torch.cat([ids[:, :3], ids], 1), "attention_mask": torch.nn.functional.pad(mask, (3, 0))}
    in_a_batch = {name: values[3:] for name, values in _outputs(model, decoder, **padded, use_cache=False)[0].items()}
    steps: list[Outputs] = []
    cache: dict[str, Any] = {}
    for chunk in ids[-1:].tensor_split([length // 2, length - 2, length - 1], 1):
        outputs, result = _outputs(model, decoder, input_ids=chunk, use_cache=True, **cache)
        steps.append(outputs)
        cache = next(({name: result[name]} for name in CACHES if name in result), {})
    in_steps = {
        name: torch.cat([each[name] for each in steps]) for name in alone if all(name in each for each in steps)
    }
    for setting, found in (("in a padded batch", in_a_batch), ("with a cache", in_steps)):
        for name, expected in alone.items():
            if name in found and found[name].shape == expected.shape and not torch.equal(found[name], expected):
                return f"{name} ({type(model.get_submodule(name)).__name__}) gives other bits {setting} than alone"
    return None


def _outputs(model: nn.Module, decoder: Decoder, **inputs: Any) -> tuple[Outputs, Any]:
    outputs: Outputs = {}
    rows, tokens = inputs["input_ids"].shape

    def keep(name: str, module: nn.Module, arguments: Any, result: Any) -> None:
        values = next((each for each in tree_leaves(result) if isinstance(each, Tensor)), None)
        # Inside an expert the rows are in another order. Its own output shows what went wrong there.
        if values is None or ".experts." in name:
            return
        if values.shape[:2] == (rows, tokens) or values.shape[:1] == (rows * tokens,):
            outputs[name] = values.reshape(rows, tokens, -1)[-1].clone()

    with ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(keep, name)))
        result = decoder(**inputs)
    outputs.setdefault("", result[0][-1])
    return outputs, result
