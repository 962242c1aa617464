"""The conformance kit: holds any registered backend to the numerical contract, against `reference` in float64."""

from ragged_ops.testing.suite import Check, Result, assert_conforms, checks

__all__ = ["Check", "Result", "assert_conforms", "checks"]
