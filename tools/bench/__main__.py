"""The benchmarks' command line: `make bench ARGS="..."`."""

from fnmatch import fnmatch
from typing import Annotated

import torch
import typer

from ragged_ops.cli.console import print_table, user_errors
from ragged_ops.testing.inputs import require_device
from tools.bench import report
from tools.bench.measure import DISAGREES, measure
from tools.bench.workload import Setting, Workload, workloads


def select(patterns: list[str], device: torch.device) -> list[Workload]:
    for pattern in patterns:
        if not any(fnmatch(name, pattern) for name in workloads()):
            raise ValueError(f"no workload matches {pattern!r}; valid workloads: {', '.join(workloads())}")
    return [
        workload
        for name, workload in workloads().items()
        if any(fnmatch(name, pattern) for pattern in patterns) and device.type in (workload.devices or [device.type])
    ]


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Workloads, or patterns such as 'fused-*'.")] = None,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    quick: Annotated[bool, typer.Option("--quick", help="Try the workloads at tiny sizes, and write nothing.")] = False,
    show: Annotated[bool, typer.Option("--list", help="Only list the workloads.")] = False,
) -> None:
    """Measure ragged_ops beside its peers, and update those rows of docs/performance.md."""
    with user_errors():
        setting = Setting(require_device(device), quick)
        selected = select(names or ["*"], setting.device)
        if show:
            return print_table(["name", "work"], ([workload.name, workload.title] for workload in selected))
    disagreed = False
    for workload in selected:
        figures = measure(workload, setting)
        typer.echo(f"{workload.name}: {'at tiny sizes' if quick else workload.title}")
        for contender, text in report.cells(workload, figures).items():
            typer.echo(f"  {contender:<38}{text}")
        if any(str(figure).startswith(DISAGREES) for figure in figures.values()):
            disagreed = True
        elif not quick:
            report.record(report.hardware(setting.device), workload.name, figures)
    if disagreed:
        raise SystemExit("The workloads whose results disagree were not recorded.")


if __name__ == "__main__":
    typer.run(main)
