"""The command that draws a file of scores."""

import json
from collections import deque
from itertools import islice
from pathlib import Path
from typing import Annotated, Literal

import typer

from ragged_ops.cli import flags
from ragged_ops.cli.console import stderr, stdout
from ragged_ops.cli.flags import option

Measure = Literal["logprob", "entropy", "kl"]
Order = Literal["logprob", "entropy", "kl", "margin"]


def show(
    scores: Annotated[Path, typer.Argument(help="What `score` wrote; - is standard input.", show_default=False)],
    by: Annotated[Measure, typer.Option(help="What a token's colour stands for.")] = "logprob",
    sort: Annotated[Order | None, option(help="Draw the worst records first, by this.")] = None,
    flag: Annotated[list[str] | None, option(help="Draw only records with this flag, such as wrong or failed.")] = None,
    limit: Annotated[int | None, option(help="Draw only this many completions. The summary covers all.", min=0)] = None,
    html: Annotated[Path | None, option(help="Write one self-contained page here, and print only the summary.")] = None,
    summary: Annotated[Path | None, option(help="Write the summary's figures here, as JSON.")] = None,
    group_by: flags.GroupBy = None,
    field: Annotated[list[str] | None, option(metavar="answer=PATH", help="Where the right choice is.")] = None,
    overwrite: Annotated[bool, option("--overwrite", help="Replace the page or the summary if it exists.")] = False,
    format: Annotated[str | None, option(help="jsonl or parquet. Default: by the name.")] = None,
) -> None:
    """Print each completion with its tokens coloured by log-prob, entropy or KL, and a summary."""
    from ragged_ops.scoring.files.reading import STANDARD_INPUT, read_records
    from ragged_ops.scoring.layouts.fields import parse_paths
    from ragged_ops.scoring.running.output import require_a_place
    from ragged_ops.scoring.totals import Totals
    from ragged_ops.scoring.view import drawing, figures
    from ragged_ops.scoring.view.completions import Reader, worst_first

    paths = parse_paths(field)
    if unknown := paths.keys() - {"answer"}:
        raise ValueError(f"unknown field {min(unknown)!r}; show takes only --field answer=PATH")
    if html and summary and html.resolve() == summary.resolve():
        raise ValueError("--html and --summary name the same file")
    for path in filter(None, (html, summary)):
        require_a_place(path, scores, may_replace=overwrite)
    if html and (limit is None or limit > drawing.MAX_COMPLETIONS):
        limit = drawing.MAX_COMPLETIONS

    reader, kept = Reader(Totals(answer=paths.get("answer"), group_by=group_by)), []
    records = reader.read(read_records(scores, format), flag or (), needs_kl="kl" in (by, sort))
    ordered = worst_first(records, sort, limit) if sort else records
    completions = islice((each for _, completions in ordered for each in completions), limit)
    if html:
        kept = list(drawing.fitting_a_page(completions))
    else:
        for completion in completions:
            stdout.print(drawing.draw_completion(completion, by), soft_wrap=True)
    deque(records, maxlen=0)  # the rest count in the summary
    if html:
        title = "scores" if scores == STANDARD_INPUT else figures.shown(scores.name)
        with html.open("wb") as file:
            file.writelines(drawing.draw_page(title, reader, kept, by))
        stderr.print(f"wrote {html}", soft_wrap=True)
    if summary:
        summary.write_text(json.dumps(reader.totals.figures(), indent=2) + "\n", encoding="utf-8")
    stdout.print(drawing.draw_summary(reader, by), soft_wrap=True)
    for absent in (name for name in flag or () if not reader.totals.flags[name]):
        advice = "the summary counts those that there are, and judges choices only with --field answer=PATH"
        stderr.print(f"no record has the flag {absent!r}; {advice}", soft_wrap=True)
    if sort == "margin" and not reader.totals.means.keys() & {"accuracy", "answer_accuracy"}:
        stderr.print("nothing was sorted: a margin needs chosen and rejected, or --field answer=PATH", soft_wrap=True)
