"""How the commands speak: tables, JSON, and users' mistakes without a traceback."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

import typer
from rich import box
from rich.console import Console
from rich.table import Column, Table

from ragged_ops.errors import describe_error

# Users' text is never read as markup.
stdout = Console(markup=False, emoji=False, highlight=False)
stderr = Console(markup=False, emoji=False, highlight=False, stderr=True)

AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]

USAGE_ERROR = 2
"""The exit status of a command that could not start. 1 is for one that ran and found faults."""


@contextmanager
def user_errors() -> Iterator[None]:
    """Every command runs in this: to report a user's mistake, raise ValueError, OSError or ImportError."""
    try:
        yield
    except BrokenPipeError:
        raise  # Typer leaves quietly when the reader of a pipe does
    except (ValueError, OSError, ImportError) as error:
        stderr.print(f"error: {describe_error(error)}", style="red", soft_wrap=True)
        raise typer.Exit(USAGE_ERROR) from error


def print_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, allow_nan=False))


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*(Column(header, overflow="fold") for header in headers), box=box.SIMPLE_HEAD, show_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    stdout.print(table)
