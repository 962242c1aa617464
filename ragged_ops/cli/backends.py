"""The commands that check the backends with the conformance kit, and time them on a user's config."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Annotated

import typer

from ragged_ops.cli.console import AsJson, print_json, print_table, stderr, stdout
from ragged_ops.cli.inspect import ConfigFile


def check(
    ops: Annotated[list[str] | None, typer.Argument(help="Only these ops.", show_default=False)] = None,
    backend: Annotated[str | None, typer.Option(help="Only this backend.", show_default=False)] = None,
    device: Annotated[str, typer.Option(help="Where to run, such as cpu or cuda:1.")] = "cpu",
    as_json: AsJson = False,
) -> None:
    """Check the backends' values and gradients against each op's definition in float64. Exits with 1 on a fault."""
    from rich.progress import track

    from ragged_ops.testing import checks

    selected = checks(*ops or [], backend=backend, device=device)
    results = [each.run() for each in track(selected, console=stderr, transient=True, disable=not stderr.is_terminal)]
    failed = [result for result in results if result.status == "failed"]
    if as_json:
        print_json([asdict(result) for result in results])
    else:
        rows = []
        for key, grouped in groupby(results, lambda result: (result.op, result.backend)):
            group = list(grouped)
            counts = [sum(result.status == status for result in group) for status in ("passed", "failed", "skipped")]
            reasons = dict.fromkeys(result.detail for result in group if result.status == "skipped")
            rows.append([*key, *counts, "; ".join(reasons)])
        print_table(["op", "backend", "passed", "failed", "skipped", "why skipped"], rows)
        for result in failed:
            stdout.print(str(result), style="red", soft_wrap=True)
    if failed:
        raise typer.Exit(1)
    if not any(result.status == "passed" for result in results):
        raise ValueError(f"nothing was checked: no selected backend runs on {device} here")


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
    from ragged_ops.testing.timing import format_seconds, time_backends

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
        rows = (
            [op, backend, format_seconds(taken), f"{taken / seconds[winners[op]]:.2f}x"]
            for op, seconds in times.items()
            for backend, taken in seconds.items()
        )
        print_table(["op", "backend", "time", "against the fastest"], rows)
    if write:
        dump_config(ops.replace(**{op: each.replace(backend=winners[op]) for op, each in ops.sections.items()}), write)
        stderr.print(f"Wrote {write}", soft_wrap=True)
