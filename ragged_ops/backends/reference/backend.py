"""What the reference backend declares."""

from ragged_ops.registry import Backend


class ReferenceBackend(Backend):
    """The textbook formula under plain autograd: the oracle of the other backends, and never chosen by `auto`."""

    backend = "reference"
