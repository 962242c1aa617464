"""An example of a third-party backend: log-prob with the head's matmul in float64."""

from pydantic import PositiveInt
from torch import Tensor

from ragged_ops.modules.logprob import LogProbBase, LogProbRegistry
from ragged_ops.registry import BackendOptions
from ragged_ops.vocab.tuned import TunedHead


class PreciseOptions(BackendOptions):
    columns: PositiveInt = 1024
    """How many columns of the product to widen at once."""


@LogProbRegistry.register
class PreciseLogProb(TunedHead, LogProbBase):
    """Log-probabilities whose logits are summed in float64 and rounded once."""

    backend = "precise"
    priority = None  # `auto` never takes it: installing the plugin changes no other config's results
    devices = ("cpu", "cuda")
    Options = PreciseOptions

    def matmul(self, a: Tensor, b: Tensor, out: Tensor, accumulate: bool = False) -> None:
        wide, columns = a.double(), self.options.columns
        for part, result in zip(b.split(columns, 1), out.split(columns, 1), strict=True):
            product = wide @ part.double()
            result.copy_(product + result if accumulate else product)
