"""`python -m ragged_ops`."""

from ragged_ops.cli import main

main()
