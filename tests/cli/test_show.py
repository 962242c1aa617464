import json
import math
import os
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from rich.console import Console
from rich.text import Text
from typer.testing import CliRunner

from ragged_ops.cli import app
from ragged_ops.scoring.view import drawing
from ragged_ops.scoring.view.completions import MEASURES
from tests.tiny_models import tiny_model, tiny_tokenizer

HOSTILE = '</p><script>"[bold red]&amp;:bee:{{ 7*7 }}\x1b[2J'


def scores(texts, logprobs, entropies=None, context="Bees make"):
    return {
        "token_ids": list(range(len(texts))),
        "token_texts": texts,
        "token_logprobs": logprobs,
        "token_entropies": entropies or [1.0] * len(texts),
        "contexts": [{"index": 0, "text": context}],
    }


BEES = {"reward": 0.5, "scores": scores([" sweet", " tractors", "."], [-1.5, -9.0, -0.3], [4.0, 0.1, 0.7])}


@pytest.fixture
def show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(records, *arguments):
        Path("scores.jsonl").write_text("\n".join(map(json.dumps, records)))
        return CliRunner().invoke(app, ["show", "scores.jsonl", *arguments], catch_exceptions=False)

    return run


class Page(HTMLParser):
    """Its elements as `(tag, attributes, text)`."""

    def __init__(self):
        super().__init__()
        self.elements = []
        self.feed(Path("page.html").read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attrs):
        self.elements.append([tag, dict(attrs), ""])

    def handle_data(self, data):
        if self.elements:
            self.elements[-1][2] += data

    def tokens(self):
        return [
            (text.rstrip("\n"), each["class"]) for tag, each, text in self.elements if tag == "span" and "title" in each
        ]


def test_it_shows_what_score_wrote(tmp_path):
    tiny_model("llama").save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)
    record, output = '{"prompt": "c", "chosen": "abd", "rejected": "e"}', str(tmp_path / "scores.parquet")
    CliRunner().invoke(app, ["score", "-", "-m", str(tmp_path), "-o", output], input=record)
    printed = CliRunner().invoke(app, ["show", output]).stdout
    assert "row 1, rejected" in printed
    assert "completions 2  tokens 3" in printed


@pytest.mark.parametrize(("by", "levels"), [("logprob", [2, 6, 0]), ("entropy", [4, 0, 1])])
def test_tokens_are_coloured_in_a_terminal_without_torch(show, by, levels):
    show([BEES])
    command = [sys.executable, "-X", "importtime", "-m", "ragged_ops", "show", "scores.jsonl", "--by", by]
    terminal = {
        "FORCE_COLOR": "1",
        "COLORTERM": "truecolor",
        "TERM": "xterm",
        "PYTHONPATH": str(Path(__file__).parents[2]),
    }
    environment = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | terminal
    result = subprocess.run(command, env=environment, capture_output=True, encoding="utf-8", check=True)
    text = Text.from_ansi(result.stdout)
    styles = [text.get_style_at_offset(Console(), text.plain.index(word)) for word in ("sweet", "tractors", ".\n")]
    assert [style.bgcolor.triplet.hex for style in styles] == [MEASURES[by].colours[level] for level in levels]
    assert "Bees make sweet tractors." in text.plain
    assert " torch\n" not in result.stderr


def test_the_summary_weighs_tokens_and_covers_what_is_not_drawn(show):
    printed = show([BEES, {"scores": scores(["honey"], [-1.2], [0.4])}], "--limit", "1").stdout
    assert "records 2  completions 2  tokens 4\n" in printed
    assert f"mean log-prob -3.000 ± 0.900  perplexity {math.exp(3):.2f}  mean entropy 1.300 ± 0.450" in printed
    assert "line 1  reward 0.5  tokens 3  log-prob -10.80" in printed
    assert "honey" not in printed


def test_the_page_has_the_tokens_and_a_histogram_and_needs_nothing_else(show):
    show([BEES, {"scores": scores(["", "", "日", "!"], [-0.4, -0.4, -0.4, None])}], "--html", "page.html")
    page = Page()
    assert page.tokens() == [
        (" sweet", "l2 e4"),
        (" tractors", "l6 e0"),
        (".", "l0 e1"),
        ("日", "l2 e4"),
        ("!", "l6 e2"),
    ]
    bars = [int(each["title"].split()[0]) for tag, each, _ in page.elements if tag == "div" and "title" in each]
    assert {index: count for index, count in enumerate(bars[:25]) if count} == {0: 4, 3: 1, 18: 1, 24: 1}
    assert not any(tag == "script" or {"src", "href"} & set(each) for tag, each, _ in page.elements)


def test_text_stays_text(show):
    records = [{"id": HOSTILE, "scores": scores([HOSTILE], [-1], context=HOSTILE)}, {"scores": None, "error": HOSTILE}]
    spelt = HOSTILE.replace("\x1b", r"\x1b")
    printed = show(records).stdout
    assert (printed.count(spelt), printed.count("\x1b")) == (4, 0)
    show(records, "--html", "page.html")
    assert "".join(text for _, _, text in Page().elements).count(spelt) == 4
    assert "script" not in [tag for tag, _, _ in Page().elements]


def test_odd_records_keep_their_places(show):
    bare = {"token_ids": [7], "token_logprobs": [-1], "token_entropies": [2]}
    odd = [[bare, None], scores([], []), scores(["a"], [-1, -2]), scores(["a"], [math.nan]), 3, {"logprob": -1}]
    records = [*({"scores": each, "error": "too long"} for each in odd), [1]]
    printed = show(records).stdout
    for expected in ("⟨7⟩", "completion 2\ntoo long", "differ in length", "no log-prob", "tokens 1  failed 6"):
        assert expected in printed
    assert show(records, "--html", "page.html").exit_code == 0
    assert "completions 0" in show([], "--html", "empty.html").stdout


def test_mistakes_are_named_and_destroy_nothing(show):
    Path("page.html").write_text("precious")
    assert "--overwrite" in show([BEES], "--html", "page.html").stderr
    assert "output of `ragged-ops score`" in show([{"text": "a"}], "--html", "page.html", "--overwrite").stderr
    assert Path("page.html").read_text() == "precious"
    assert "is the input" in show([BEES], "--html", "scores.jsonl", "--overwrite").stderr
    assert show([BEES], "--html", "page.html", "--overwrite").exit_code == 0
    assert len(Page().tokens()) == 3


def compared(logprob, reference, kl):
    return scores(["x"], [logprob]) | {"token_reference_logprobs": [reference], "token_kl": [kl]}


def test_a_pair_is_named_judged_and_coloured_by_kl(show):
    sides = compared(-3.0, -5.0, 0.2), compared(-1.0, -1.5, 0.004) | {"boundary_merged": True}
    pair = {"chosen": "x", "rejected": "x", "scores": sides}
    printed = show([pair], "--by", "kl").stdout
    assert "line 1, chosen" in printed
    assert [line.split("  ")[0] for line in printed.splitlines() if "[boundary_merged]" in line] == ["line 1, rejected"]
    assert "accuracy 100.0%  mean margin of log-ratios 1.500" in printed
    assert "moved most, by mean KL: line 1, chosen (0.2); line 1, rejected (0.004)" in printed
    show([pair], "--by", "kl", "--html", "page.html")
    page = Path("page.html").read_text()
    assert all(part in page for part in ('id="kl" checked', 'class="l4 e2 k3"', 'class="flag">boundary_merged<'))
    assert "score it with --reference" in show([BEES], "--by", "kl").stderr


def test_a_failed_records_error_is_printed_once(show):
    printed = show([{"scores": [None, BEES["scores"], None], "error": "too long"}]).stdout
    assert (printed.count("too long"), "failed 1" in printed) == (1, True)


def places(result):
    return [line.split("  ")[0] for line in result.stdout.splitlines() if line.startswith("line ")]


def pair(chosen, rejected, **fields):
    return {"chosen": "", "rejected": "", "scores": [scores(["a"], [chosen]), scores(["b"], [rejected])]} | fields


def test_the_worst_records_come_first(show):
    values = [(-1, 3), (-7, 1), (-4, 5)]
    records = [{"scores": None}, *({"scores": scores(["a"], [logprob], [entropy])} for logprob, entropy in values)]
    assert places(show(records, "--sort", "logprob")) == ["line 3", "line 4", "line 2", "line 1"]
    assert places(show(records, "--sort", "entropy", "--limit", "2")) == ["line 4", "line 2"]
    assert "records 4" in show(records, "--sort", "entropy", "--limit", "0").stdout
    assert "nothing was sorted" in show(records, "--sort", "margin").stderr
    assert "score it with --reference" in show(records, "--sort", "kl").stderr


def test_pairs_are_sorted_and_chosen_whole(show):
    records = [pair(-1, -3), pair(-2, -2), pair(-5, -1), {"scores": None}]
    result = show(records, "--sort", "margin", "--flag", "wrong", "--flag", "tied")
    assert places(result) == ["line 3, chosen", "line 3, rejected", "line 2, chosen", "line 2, rejected"]
    assert all(part in result.stdout for part in ("margin -4.00  [wrong]", "margin +0.00  [tied]", "pairs 3"))
    assert places(show(records, "--flag", "failed")) == ["line 4"]
    assert "no record has the flag 'worng'" in show(records, "--flag", "worng").stderr


def test_retokenized_is_explained_once(show):
    records = [{"scores": BEES["scores"] | {"retokenized": True}}] * 3
    printed = show(records, "--html", "page.html").stdout
    for text in (printed, show(records).stdout, Path("page.html").read_text()):
        assert (text.count("retokenized"), text.count("encoded from text")) == (2, 1)


def test_the_summary_has_answers_and_groups(show):
    rows = [("A", "x"), ("B", "x"), ("B", "y")]
    records = [pair(-1, -2, right=right, source=source) for right, source in rows]
    options = ["--field", "answer=right", "--group-by", "source", "--summary", "summary.json"]
    printed = show(records, *options, "--html", "page.html").stdout
    groups = json.loads(Path("summary.json").read_text())["groups"]
    assert [(each["value"], each["answer_accuracy"]["value"]) for each in groups] == [("x", 0.5), ("y", 0)]
    assert all("answer accuracy 50.0% ± 50.0%" in text for text in (printed, Path("page.html").read_text()))
    assert "--overwrite" in show(records, *options).stderr
    assert "is the input" in show(records, "--summary", "scores.jsonl", "--overwrite").stderr
    assert "only --field answer" in show(records, "--field", "prompt=a").stderr


def test_score_and_show_give_the_same_figures(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny_model("llama").save_pretrained("model")
    tiny_tokenizer().save_pretrained("model")
    rows = [{"prompt": "so", "choices": ["cd", "e", "fg"], "gold": gold, "step": 1} for gold in (0, "e", "C", "no")]
    options = ["--field", "answer=gold", "--group-by", "step", "--summary"]
    command = ["score", "-", "-m", "model", "-o", "out.parquet", "--field", "completion=choices[]", *options, "a.json"]
    assert CliRunner().invoke(app, command, input="\n".join(map(json.dumps, rows))).exit_code == 0
    assert CliRunner().invoke(app, ["show", "out.parquet", *options, "b.json"]).exit_code == 0
    scored, shown = (
        json.loads(Path(name).read_text(), parse_float=lambda text: round(float(text), 6))
        for name in ("a.json", "b.json")
    )
    assert scored == shown
    assert scored["answer_accuracy"] == {"value": 0.333333, "standard_error": 0.333333, "records": 3}


@pytest.mark.parametrize(
    "records",
    [
        [BEES] * 500,
        [{"scores": scores(["a"] * 5000, [-1] * 5000)}],
        [{"scores": scores(["<" * 100_000], [-1], context="<" * 100_000)}],
        [{"scores": scores([""] * 50_000, [-1] * 50_000)}],
        [{"scores": None, "error": "<" * 100_000}] * 20,
        [BEES | {"step": step} for step in range(900)],
    ],
    ids=["records", "tokens", "text", "textless", "errors", "groups"],
)
def test_the_page_is_bounded_for_any_file(show, monkeypatch, records):
    monkeypatch.setattr(drawing, "MAX_BYTES", 50_000)
    assert f"records {len(records)}" in show(records, "--html", "page.html", "--group-by", "step").stdout
    page = Path("page.html").read_text()
    assert len(page) < 70_000
    assert page.endswith("</html>")
    assert ("The page is full" in page) == (len(page.encode()) > 50_000)
