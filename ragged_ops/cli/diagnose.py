"""The command that explains why a sampler's log-probs differ from a model's."""

from itertools import chain
from typing import Annotated, Any

import typer

from ragged_ops.cli import flags
from ragged_ops.cli.console import AsJson, print_json, print_table, stderr, stdout
from ragged_ops.cli.flags import load_scorer
from ragged_ops.scoring.encoding.texts import printable
from ragged_ops.scoring.records import Record, finite

REORDER_WINDOW = 64
"""Fewer records than `score` reads ahead, because here they wait as hidden states."""
ABOUT_TRIALS = (
    'A true cause may fit worse than "nothing": each trial runs on a sample that holds the worst tokens, '
    "leaves out other causes, and can round only the logits."
)


def diagnose(
    files: flags.InputFiles,
    model: flags.Model,
    as_json: AsJson = False,
    format: flags.Format = None,
    preset: flags.Preset = None,
    field: flags.FieldPaths = None,
    prompt_template: flags.PromptTemplate = None,
    chat: flags.AsChat = False,
    requests: flags.Requests = None,
    tokenizer: flags.Tokenizer = None,
    temperature: Annotated[float, typer.Option(help="The temperature at which your trainer scores.")] = 1.0,
    dtype: Annotated[str, typer.Option(help="The model's. Half precision hides small causes.")] = "float32",
    device: flags.Device = None,
    revision: flags.Revision = None,
    trust_remote_code: flags.TrustRemoteCode = False,
) -> None:
    """Say why a sampler's log-probs differ from the model's. Exits with 1 if a record could not be compared."""
    from ragged_ops.scoring.files.source import Source
    from ragged_ops.scoring.layouts.fields import Fields, parse_paths
    from ragged_ops.scoring.layouts.prompts import REQUEST_COLUMNS

    flags.require_a_temperature(temperature)
    asked = Source([requests], columns=REQUEST_COLUMNS).entries() if requests else None
    layout = Fields(preset, parse_paths(field), prompt_template=prompt_template, chat=chat, requests=asked)
    entries = Source(files, format, layout.columns).entries()
    first = next(entries, None)  # a file that cannot be read is refused before the wait for the model
    if first is None:
        raise ValueError(f"{files[0]} holds no records")
    options: Record = {"dtype": dtype, "device": device, "revision": revision, "trust_remote_code": trust_remote_code}
    options |= {"tokenizer": tokenizer, "temperature": temperature}
    scorer = load_scorer(model, options | {"reorder_window": REORDER_WINDOW})

    from ragged_ops.scoring.diagnose.report import compare

    with stderr.status("comparing"):
        report = compare(scorer, chain([first], entries), layout)
    if as_json:
        print_json(finite(report))
    else:
        _print_report(report)
    if report["failed"]:
        lines = [f"{report['failed']:,} of {report['failed'] + report['records']:,} records were left out:"]
        stderr.print("\n".join(map(printable, lines + report["errors"])), soft_wrap=True)
        raise typer.Exit(1)


def _print_report(report: Record) -> None:
    from ragged_ops.scoring.diagnose.causes import describe

    stdout.print(f"{report['tokens']:,} tokens in {report['records']:,} records")
    stdout.print("ratio: the model's probability over the sampler's; outside: of [0.9, 1.1]\n")
    stages = {"as given": report, "explained": report["remaining"]}
    rows = (_ratios(name, statistics) for name, statistics in stages.items() if statistics)
    print_table(["ratio", *report["ratio_quantiles"], "outside"], rows)
    stdout.print()
    headers = ["worst tokens", "index", "token", "rank", "sampler", "model", "ratio"]
    print_table(headers, map(_row, report["worst_tokens"]))
    if report["trials"]:
        tried = ([trial["cause"], describe(trial["values"]), *_gaps(trial)] for trial in report["trials"])
        stdout.print()
        print_table(["tried", "best fit", "mean gap", "largest gap"], [["nothing", "", *_gaps(report)], *tried])
        stdout.print(ABOUT_TRIALS, style="dim")
    stdout.print(f"\ncause: {report['cause']}", style="bold")
    stdout.print(report["explanation"])
    if report["retokenized"] and report["cause"] != "none":
        stdout.print(f"{report['retokenized']:,} records gave text, which may not encode to what the sampler saw.")


def _ratios(name: str, statistics: Record) -> list[str]:
    return [name, *map(_number, statistics["ratio_quantiles"].values()), f"{statistics['share_outside']:.1%}"]


def _row(token: Record) -> list[Any]:
    text = token["token_id"] if token["text"] is None else repr(token["text"])
    numbers = (_number(token[name]) for name in ("sampler_logprob", "logprob", "ratio"))
    return [token["place"], token["index"], text, token["rank"], *numbers]


def _gaps(sizes: Record) -> list[str]:
    return [f"{sizes[name]:.2g}" for name in ("mean_abs_gap", "max_abs_gap")]


def _number(value: float) -> str:
    return f"{value:.3f}" if abs(value) < 1000 else f"{value:.0e}"
