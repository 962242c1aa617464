"""Random, repeatable arguments for any op's module."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from ragged_ops.batch import RaggedBatch
from ragged_ops.configs import OpConfig


@dataclass(frozen=True)
class Recipe:
    """What a call's arguments look like, beyond what the config says."""

    lengths: tuple[int, ...] = (5, 0, 1, 7)
    prompt_lens: tuple[int, ...] | None = None
    offsets: tuple[int, ...] | None = None
    kv_lengths: tuple[int, ...] | None = None
    padding: int = 0
    """Rows after the last sequence."""
    strides: Literal["contiguous", "transposed", "sliced", "stepped"] = "contiguous"
    frozen: tuple[str, ...] = ()
    """Arguments whose names start so take no gradient."""
    heads: tuple[int, int] = (4, 2)
    layer_width: int = 83
    positions: bool = False
    sinks: bool = False
    bias: bool = False
    lora: int = 0
    """The rank of an adapter."""
    row_temperature: bool = False
    edits: tuple[str, ...] = ()
    """Some of "logit_bias", "penalties" and "allowed"."""
    row_cuts: bool = False
    """Give each row a top-k, a top-p and a min-p of its own, and make some rows greedy."""
    mask: Literal["ids", "vocab", "rows"] | None = None
    ignored: int = 0
    """Ignore every n-th target. Its row then holds NaN."""
    score_ids: int = 0
    support: int = 0
    """The most ids in a row's support."""
    coarse: bool = False
    """Draw multiples of 1/4: logits tie, and a projection is exact, so it rounds to `logits_dtype` in one way only."""
    shift: float = 0.0
    """Added to every logit that is passed in."""
    impossible: bool = False
    """Give most tokens a logit of -inf."""
    undefined: bool = False
    """Give one row a NaN and, from logits, another nothing finite."""
    seed: int = 0


class Sample:
    """A call's arguments on the CPU, which an op draws into it. Any of its sequences can be packed again."""

    def __init__(self, config: OpConfig, recipe: Recipe) -> None:
        self.recipe = recipe
        self.dtype = getattr(torch, config.dtype)
        self.tokens = sum(recipe.lengths) + recipe.padding
        self.generator = torch.Generator().manual_seed(recipe.seed)
        self.per_token: dict[str, Tensor] = {}
        self.shared: dict[str, Any] = {}
        self.constants: set[str] = set()
        """The floating-point arguments that never take a gradient."""
        self.takes_batch = True
        self.undefined_rows: list[int] = []

    def normal(self, *shape: int, std: float = 1.0, mean: float = 0.0) -> Tensor:
        wide = torch.promote_types(self.dtype, torch.float32)
        values = torch.empty(shape, dtype=wide).normal_(mean, std, generator=self.generator)
        return ((values * 4).round() / 4 if self.recipe.coarse else values).to(self.dtype)

    def uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator)

    def integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self.generator)

    def takes_gradient(self, name: str, tensor: Tensor) -> bool:
        return tensor.is_floating_point() and name not in self.constants and not name.startswith(self.recipe.frozen)

    def arguments(self, device: torch.device, order: Sequence[int] | None = None) -> dict[str, Any]:
        """The keyword arguments of a call: on everything, or on these sequences and no padding."""
        recipe = self.recipe
        arguments: dict[str, Any] = dict(self.per_token)
        layout = [recipe.lengths, recipe.prompt_lens, recipe.offsets, recipe.kv_lengths]
        if order is not None:
            for name, tensor in self.per_token.items():
                sizes = recipe.kv_lengths if recipe.kv_lengths and name in ("k", "v") else recipe.lengths
                pieces = tensor.split([*sizes, recipe.padding])
                arguments[name] = torch.cat([pieces[index] for index in order])
            layout = [each and tuple(each[index] for index in order) for each in layout]
        lengths, prompt_lens, offsets, kv_lengths = layout
        if "positions" in arguments:
            arguments["positions"] = arguments["positions"].movedim(0, -1)
        arguments |= self.shared
        arguments = with_tensors(arguments, {name: each.to(device) for name, each in tensors_of(arguments).items()})
        if (ids := arguments.get("support")) is not None:
            arguments["support"] = ids[ids >= 0], _offsets(ids >= 0)
        if (biases := arguments.get("logit_bias")) is not None:  # drawn as [tokens, vocab], with 0 for none
            arguments["logit_bias"] = biases.nonzero()[:, 1], biases[biases != 0], _offsets(biases != 0)
        if (ids := arguments.get("history")) is not None:  # padded with -1, and half of it is the prompt
            counts = (ids >= 0).sum(1)
            arguments["history"] = ids[ids >= 0], RaggedBatch.from_lengths(counts, counts // 2)
        if kv_lengths is not None:
            arguments["kv_batch"] = RaggedBatch.from_lengths(kv_lengths, device=device)
        if not self.takes_batch:
            return arguments
        return arguments | {"batch": RaggedBatch.from_lengths(lengths or (), prompt_lens, offsets, device=device)}


def _offsets(present: Tensor) -> Tensor:
    return torch.nn.functional.pad(present.sum(1).cumsum(0), (1, 0))


def tensors_of(arguments: dict[str, Any]) -> dict[str, Tensor]:
    """The tensors among these arguments. Those in a tuple have names such as `support[0]`."""
    flat = dict(arguments)
    for name, value in arguments.items():
        if isinstance(value, tuple):
            flat |= {f"{name}[{place}]": part for place, part in enumerate(value)}
    return {name: value for name, value in flat.items() if isinstance(value, Tensor)}


def with_tensors(arguments: dict[str, Any], tensors: dict[str, Tensor]) -> dict[str, Any]:
    """These arguments, with some of their `tensors_of` replaced."""
    return {
        name: tuple(tensors.get(f"{name}[{place}]", part) for place, part in enumerate(value))
        if isinstance(value, tuple)
        else tensors.get(name, value)
        for name, value in arguments.items()
    }


def require_device(name: str) -> torch.device:
    """The device of this name, which must exist here."""
    device = torch.device(OpConfig(device=name).device)
    try:
        torch.zeros(1, device=device).item()
    except (AssertionError, ImportError, RuntimeError) as error:  # which one depends on the device and on torch's build
        raise ValueError(f"the device {name} is not available here: {str(error).splitlines()[0]:.200}") from error
    return device
