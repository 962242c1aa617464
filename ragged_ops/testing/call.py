"""What a definition starts from: the user's own config and arguments, and the contract's recipe for logits."""

from dataclasses import dataclass
from itertools import accumulate, pairwise
from math import inf
from typing import Any

import torch
from torch import Tensor

from ragged_ops.testing.inputs import Recipe

PENALTIES = ("repetition", "presence", "frequency")


@dataclass(frozen=True)
class Call:
    config: Any
    arguments: dict[str, Any]
    """By keyword, on the CPU, with floating-point tensors in float64."""
    recipe: Recipe

    def rows(self, which: str | None = None) -> Tensor:
        """The "all", "last" or "scored" rows of the input. By default, those that the config names."""
        which, lengths, rows = which or getattr(self.config, "rows", "all"), self.recipe.lengths, []
        prompts = self.recipe.prompt_lens or [0] * len(lengths)
        for (start, end), prompt in zip(pairwise(accumulate(lengths, initial=0)), prompts, strict=True):
            tokens = list(range(start, end))
            rows += {"all": tokens, "last": tokens[-1:], "scored": [t - 1 for t in tokens[max(prompt, 1) :]]}[which]
        return torch.tensor(rows, dtype=torch.int64)

    def logits(self, side: str = "", rows: Tensor | None = None, raw: bool = False) -> Tensor:
        """The final logits of these rows, with -inf for a banned token, or the `raw` ones of the model alone.

        KL's sides are "_p" and "_q".
        """
        rows = self.rows() if rows is None else rows
        z = self.arguments["hidden" if "hidden" in self.arguments else "x" + side][rows]
        if (weight := self.arguments.get("weight" + side)) is not None:
            parts = self._normalized(z, side)
            z = sum(part @ weight.T for part in parts)
            if "lora" + side in self.arguments:
                a, b, scale = self.arguments["lora" + side]
                z = z + scale * sum(part @ a.T for part in parts) @ b.T
        z = z + self.arguments.get("bias" + side, 0)
        banned = z == -inf
        z = z.masked_fill(z == -inf, 0)
        if self.config.logits_dtype != "float32":  # the gradient passes straight through
            z = z + (z.to(getattr(torch, self.config.logits_dtype)) - z).detach()
        z = z * self._setting("logit_scale", side)
        if cap := self._setting("softcap", side):
            z = cap * (z / cap).tanh()
        if not raw:
            z, banned = self._edited(z, rows), banned | self._banned(rows)
            banned, z = banned | (z == -inf), z.masked_fill(z == -inf, 0) / self._temperature(side, rows)
        logits: Tensor = z.masked_fill(banned, -inf)
        return logits

    def per_row(self, name: str, rows: Tensor) -> Tensor:
        """`[rows, 1]` values of a number: the call's, or else the config's."""
        value = torch.as_tensor(self.arguments.get(name, getattr(self.config, name, 0)), dtype=torch.float64)
        return value[rows, None] if value.ndim else value.expand(len(rows), 1)

    def _edited(self, z: Tensor, rows: Tensor) -> Tensor:
        added, seen, written = (torch.zeros(z.shape, dtype=z.dtype) for _ in range(3))
        for place, row in enumerate(rows.tolist()):
            if "logit_bias" in self.arguments:
                ids, values, offsets = self.arguments["logit_bias"]
                added[place, ids[offsets[row] : offsets[row + 1]]] = values[offsets[row] : offsets[row + 1]]
            if "history" in self.arguments:
                ids, batch = self.arguments["history"]
                for step, token in enumerate(ids.split(batch.host_lengths)[row].tolist()):
                    seen[place, token] = 1
                    written[place, token] += step >= int(batch.prompt_lens[row])
        z = z + added
        if "history" not in self.arguments:
            return z
        repetition, presence, frequency = (self.per_row(f"{kind}_penalty", rows) for kind in PENALTIES)
        z = z * torch.where(z > 0, 1 / repetition, repetition).where(seen > 0, 1)
        return z - presence * (written > 0) - frequency * written

    def _setting(self, name: str, side: str) -> Any:
        own = getattr(self.config, name + side, "same")
        return getattr(self.config, name) if own == "same" else own

    def _normalized(self, x: Tensor, side: str) -> list[Tensor]:
        """The parts that sum to the hidden states. Kept apart, each counts in a gradient's bound where they cancel."""
        if not (norm := self._setting("norm", side)):
            return [x]
        mean = x.mean(-1, keepdim=True) * (norm == "layer")
        gain = self.arguments.get("gamma" + side, 1) / ((x - mean).square().mean(-1, True) + self.config.eps).sqrt()
        return [x * gain, -mean.expand_as(x) * gain, torch.zeros_like(x) + self.arguments.get("beta" + side, 0)]

    def _temperature(self, side: str, rows: Tensor) -> Any:
        """A side's own comes before the shared one, and in each the call's before the config's."""
        choices = [
            self.arguments.get("temperature" + side),
            getattr(self.config, "temperature" + side, None),
            self.arguments.get("temperature"),
            self.config.temperature,
        ]
        value = next(each for each in choices if each is not None and not isinstance(each, str))
        value = value[rows, None] if isinstance(value, Tensor) else value
        return value + (value == 0)  # a greedy row's logits are not divided

    def _banned(self, rows: Tensor) -> Tensor:
        banned = torch.zeros(len(rows), self.config.vocab_size, dtype=torch.bool)
        if "support" in self.arguments:
            ids, offsets = self.arguments["support"]
            banned[:] = True
            for place, row in enumerate(rows.tolist()):
                banned[place, ids[offsets[row] : offsets[row + 1]]] = False
        if "allowed" in self.arguments:
            every = torch.arange(self.config.vocab_size)
            banned |= self.arguments["allowed"][rows][:, every // 32].long() // 2 ** (every % 32) % 2 == 0
        mask = self.arguments.get("mask", [])
        if isinstance(mask, Tensor):
            return banned | (mask if mask.ndim == 1 else mask[rows])
        banned[:, mask] = True
        return banned
