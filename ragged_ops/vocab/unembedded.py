"""The state of unembed, which keeps every logit."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ragged_ops.vocab.entries import Entries
from ragged_ops.vocab.logits import Logits
from ragged_ops.vocab.stats import State


@dataclass(slots=True)
class Unembedded(State):
    """`data` is z itself."""

    start: int = 0
    """The token id of the first column."""

    def columns(self, tile: Logits) -> slice:
        """Where a tile lies in `data`."""
        return slice(tile.start - self.start, tile.start - self.start + tile.width)

    def fold(self, sides: Sequence[Entries]) -> None:
        (entries,) = sides
        self.data[:, self.columns(entries.logits)] = entries.y * entries.sharpness

    def gradient(self, upstream: Tensor, sides: Sequence[Entries]) -> list[Tensor]:
        (entries,) = sides
        return [upstream[:, self.columns(entries.logits)] * entries.sharpness]
