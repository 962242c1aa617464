"""The command that times the backends on a user's config."""

from pathlib import Path
from typing import Annotated

import typer

from ragged_ops.cli.console import AsJson, print_json, print_table, stderr
from ragged_ops.cli.inspect import ConfigFile


def bench(
    config: ConfigFile,
    write: Annotated[Path | None, typer.Option(help="Write the config here, with the winners pinned.")] = None,
    sequences: Annotated[int, typer.Option(min=1, help="Sequences in the batch.")] = 4,
    length: Annotated[int, typer.Option(min=1, help="Tokens in each sequence.")] = 64,
    heads: Annotated[int, typer.Option(min=1, help="Heads, for rotary and attention.")] = 16,
    backward: Annotated[bool, typer.Option("--backward", help="Time forward and backward together.")] = False,
    as_json: AsJson = False,
) -> None:
    """Time every backend that fits each op of a config file."""
    from ragged_ops.configs.file import dump_config, load_config
    from ragged_ops.testing.inputs import Recipe
    from ragged_ops.testing.timing import format_seconds
    from ragged_ops.testing.tuning import time_backends

    ops = load_config(config)
    if write and not write.parent.is_dir():
        raise ValueError(f"cannot write {write}: {write.parent} is not a folder")
    if write and write.exists() and write.samefile(config):
        raise ValueError(f"writing over {config} would lose its comments: give --write another name")
    recipe, times = Recipe(lengths=(length,) * sequences, heads=(heads, heads)), {}
    for op, section in ops.sections.items():
        with stderr.status(f"Timing {op}"):
            times[op] = time_backends(op, section, recipe, backward)
    winners = {op: next(iter(seconds)) for op, seconds in times.items()}
    if as_json:
        print_json([{"op": op, "winner": winners[op], "seconds": seconds} for op, seconds in times.items()])
    else:
        print_table(
            ["op", "backend", "time", "against the fastest"],
            (
                [op, backend, format_seconds(taken), f"{taken / seconds[winners[op]]:.2f}x"]
                for op, seconds in times.items()
                for backend, taken in seconds.items()
            ),
        )
    if write:
        dump_config(ops.replace(**{op: each.replace(backend=winners[op]) for op, each in ops.sections.items()}), write)
        stderr.print(f"Wrote {write}", soft_wrap=True)
