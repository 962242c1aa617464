"""Completions and their summary as styled text."""

from rich.text import Text

from ragged_ops.scoring.view.completions import BIN, COLOURS, EDGES, Completion, Summary, level

BAR_WIDTH = 40


def _style(by: str, level: int) -> str:
    return f"#000000 on {COLOURS[by][level]}"


def _line(figures: dict[str, str]) -> str:
    return "  ".join(f"{name} {value}" for name, value in figures.items())


def draw_completion(completion: Completion, by: str) -> Text:
    text = Text.assemble((completion.place, "bold"), *(f"  {label}" for label in completion.labels))
    if completion.error:
        return text.append(f"\n{completion.error}\n", "red")
    figures = completion.totals.figures()
    figures.pop("mean log-prob", None)  # the perplexity says the same, and the line is short
    text.append(f"  {_line(figures)}\n", "dim")
    for piece in completion.pieces:
        text.append(piece.context, "dim")
        text.append(piece.text, _style(by, piece.level(by)))
    return text if text.plain.endswith("\n") else text.append("\n")


def draw_summary(summary: Summary, by: str) -> Text:
    """The figures, and the share of the tokens in each colour."""
    text, totals = Text.assemble((_line(summary.figures()), "bold")), summary.totals
    if not totals.tokens:
        return text
    sign = "-" if by == "logprob" else ""
    bounds = ["0", *(f"{sign}{edge:g}" for edge in (*EDGES, float("inf")))]
    text.append(f"\ntokens by {'log-prob' if sign else 'entropy'}, in nats", "dim")
    for index, colour in enumerate(COLOURS[by]):
        share = sum(count for bin, count in totals.bins[by].items() if level(bin * BIN) == index) / totals.tokens
        text.append("\n").append(f" {bounds[index]:>4} to {bounds[index + 1]:<4} ", _style(by, index))
        text.append(f" {share:6.1%} ").append("█" * round(share * BAR_WIDTH), colour)
    return text
