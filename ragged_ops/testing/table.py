"""Each op's entry in the kit."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ragged_ops.registry import registries
from ragged_ops.testing.call import Call
from ragged_ops.testing.cases import make_cases
from ragged_ops.testing.inputs import Sample
from ragged_ops.testing.op import Op, Tensors
from ragged_ops.testing.ops import attention, divergences, entropy, layers, logprob, rotary, sample, unembed

OPS: dict[str, Op] = {
    "activation": layers.ACTIVATION,
    "attention": attention.ENTRY,
    "entropy": entropy.ENTRY,
    "jsd": divergences.JSD,
    "kl": divergences.KL,
    "linear": layers.LINEAR,
    "logprob": logprob.ENTRY,
    "norm": layers.NORM,
    "rotary": rotary.ENTRY,
    "sample": sample.ENTRY,
    "unembed": unembed.ENTRY,
}


def entry_of(op: str) -> Op:
    if op not in OPS:
        known = ", ".join(sorted(OPS))
        raise ValueError(f"the kit has no cases for {op!r}, which `add_op` would give it; it has them for: {known}")
    return OPS[op]


def add_op(
    op: str,
    definition: Callable[[Call], Tensor | Tensors],
    *,
    like: str | None = None,
    configs: Mapping[str, Mapping[str, Any]] | None = None,
    arguments: Callable[[Sample, Any], None] | None = None,
    slack: Callable[[Call], Tensors] | None = None,
    dtype: Callable[[Any], torch.dtype] | None = None,
) -> None:
    """Have the kit check a registered op of your own against its `definition` in float64.

    The definition returns one tensor, or a dict of the module's results by name. It reads `call.config`,
    `call.arguments` (by keyword, in float64), `call.rows()` (those that the config selects) and `call.logits()` (after
    every option). For a divergence, `call.logits("_p")` and `call.logits("_q")` are the two sides.

    Args:
        like: The op whose cases and arguments to take. A case that sets a field which your config lacks is left out.
        configs: `{label: fields}`. Every case runs once with each of these sets of your config's fields.
        arguments: Takes `(sample, config)` and draws further arguments, or all but `batch` without `like`. It puts a
            tensor with a row for each of the `sample.tokens` into `sample.per_token`, and any other argument into
            `sample.shared`. `sample.normal(*shape)` and `sample.integers(low, high, *shape)` draw repeatable values.
            The set `sample.constants` names the floating-point arguments that take no gradient.
        slack: Gives `{name: tensor}`: how much further each entry of a result may be off. `inf` leaves the entry out.
        dtype: Gives the dtype of the floating-point results for a config. The default is that of `like`, or float32.
    """
    known = registries(op)[op].config_class.model_fields.keys()
    if op in OPS:
        raise ValueError(f"the kit already has cases for {op!r}")
    if like is None and arguments is None:
        raise ValueError("the kit cannot call this op: pass the op that it is `like`, or draw its `arguments`")
    model = entry_of(like) if like else Op(make_cases({}, {}, {}), lambda sample, config: None, definition)
    cases = [
        replace(
            case,
            name=f"{label}, {case.name}" if label else case.name,
            settings=case.settings | {"edits": ()},  # an outside op need not take a sampler's penalties
            own_fields=dict(fields),
        )
        for label, fields in (configs or {"": {}}).items()
        for case in model.cases
        if case.config_fields.keys() <= known
    ]
    if not cases:
        raise ValueError(f"no case of {like} fits {op}, whose config lacks their fields")

    def draw(sample: Sample, config: Any) -> None:
        model.arguments(sample, config)
        if arguments:
            arguments(sample, config)

    OPS[op] = Op(cases, draw, definition, slack or model.slack, dtype or model.dtype, model.narrow_steps)
