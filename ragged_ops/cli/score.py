"""The command that scores a file of generations."""

import math
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import typer

from ragged_ops.cli.console import stderr, stdout

ERRORS_SHOWN = 5


def _option(*names: str, help: str, **settings: Any) -> Any:
    return typer.Option(*names, help=help, show_default=False, **settings)


def score(
    file: Annotated[Path, typer.Argument(help="A JSONL file of records.", show_default=False)],
    model: Annotated[str, _option("--model", "-m", help="A Transformers causal LM: its name, or a directory.")],
    output: Annotated[Path | None, _option("--output", "-o", help="Write here, not to standard output.")] = None,
    overwrite: Annotated[bool, _option("--overwrite", help="Replace the output if it exists.")] = False,
    config: Annotated[Path | None, _option(help="A config file; its logprob and attention sections apply.")] = None,
    backend: Annotated[str | None, _option(help="The log-prob backend. Default: the best that fits.")] = None,
    temperature: Annotated[float | None, _option(help="Divides the logits. Default: 1.")] = None,
    dtype: Annotated[str | None, _option(help="The model's. Default: float32 on a CPU, else as saved.")] = None,
    device: Annotated[str | None, _option(help="Such as cuda:1. Default: cpu.")] = None,
    max_batch_tokens: Annotated[int | None, _option(help="Tokens in one forward pass.", min=1)] = None,
    reorder_window: Annotated[int, typer.Option(help="Records read ahead to find shared prompts.", min=1)] = 1024,
    max_length: Annotated[int | None, _option(help="A context shorter than the model's own.", min=2)] = None,
    sliding_windows: Annotated[bool, _option("--sliding-windows", help="Score longer records in windows.")] = False,
    revision: Annotated[str | None, _option(help="The model's branch, tag or commit.")] = None,
    trust_remote_code: Annotated[bool, _option("--trust-remote-code", help="Run the model's own code.")] = False,
) -> None:
    """Add log-probs and entropies to each record. Exits with 1 if a record could not be scored."""
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

    from ragged_ops.scoring.files import check_output, count_records, read_records, writing

    if temperature is not None and not 0 < temperature < math.inf:
        raise ValueError(f"temperature must be positive and finite; got {temperature}")
    with file.open("rb") as source:
        check_output(output, source, overwrite)
        scorer = _load_scorer(
            model,
            config=config,
            backend=backend,
            temperature=temperature,
            dtype=dtype,
            device=device,
            max_batch_tokens=max_batch_tokens,
            reorder_window=reorder_window,
            max_length=max_length,
            sliding_windows=sliding_windows,
            revision=revision,
            trust_remote_code=trust_remote_code,
        )
        summary = Summary()
        # Records that go to the terminal show the progress themselves, and would break up a bar.
        hidden = not stderr.is_terminal or (output is None and stdout.is_terminal)
        columns = ("scoring", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
        progress = Progress(*columns, console=stderr, transient=True, redirect_stdout=False, disable=hidden)
        with writing(output) as write, progress:
            task = progress.add_task("", total=None if hidden else count_records(source))
            for record in scorer.score(read_records(source)):
                write(record)
                summary.add(record)
                progress.advance(task)
    stderr.print(summary.report(scorer.backend), soft_wrap=True)
    if summary.failed:
        raise typer.Exit(1)


def _load_scorer(model: str, **options: Any) -> Any:
    from ragged_ops.scoring import Scorer

    if not stderr.is_terminal:
        from transformers.utils.logging import disable_progress_bar

        disable_progress_bar()
    return Scorer.from_pretrained(model, **options)


@dataclass
class Summary:
    """Totals over the records written so far."""

    scored: int = 0
    failed: int = 0
    tokens: int = 0
    logprob: float = 0.0
    errors: list[str] = field(default_factory=list)
    started: float = field(default_factory=time.perf_counter)

    def add(self, record: dict[str, Any]) -> None:
        if scores := record["scores"]:
            self.scored += 1
            self.tokens += scores["num_tokens"]
            self.logprob += scores["logprob"]
        else:
            self.failed += 1
            self.errors = [*self.errors, record["error"]][:ERRORS_SHOWN]

    def report(self, backend: str) -> str:
        seconds = time.perf_counter() - self.started
        mean = f"; mean log-prob {self.logprob / self.tokens:.3f}" if self.tokens else ""
        done = f"scored {self.scored:,} of {self.scored + self.failed:,} records ({self.tokens:,} tokens)"
        lines = [f"{done} in {seconds:.1f} s on the {backend} backend{mean}", *self.errors]
        if self.failed > len(self.errors):
            lines.append(f'and {self.failed - len(self.errors):,} more, each with its "error" in the output')
        return "\n".join(lines)
