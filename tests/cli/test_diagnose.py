import json

import pytest
import torch
from typer.testing import CliRunner

from ragged_ops.cli import app
from tests.tiny_models import generated, tiny_model, tiny_tokenizer


@pytest.fixture(scope="module")
def records():
    return generated(tiny_model("llama"), torch.tensor([[1, 5, 6]] * 3), 8, temperature=0.5)


@pytest.fixture(scope="module")
def diagnose(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    tiny_model("llama").save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)

    def run(records, *arguments):
        command = ["diagnose", "-", "--model", str(directory), *arguments]
        return CliRunner().invoke(app, command, input="\n".join(map(json.dumps, records)), catch_exceptions=False)

    return run


def test_the_report_names_the_cause(diagnose, records):
    result = diagnose(records)
    assert result.exit_code == 0
    for expected in ("24 tokens in 3 records", "[0.9, 1.1]", "worst tokens", "may fit worse", "cause: temperature"):
        assert expected in result.stdout
    assert "cause: none" in diagnose(records, "--temperature", "0.5").stdout


def test_fields_are_mapped_as_for_score(diagnose, records):
    moved = [{"prompt_ids": each["prompt_ids"], "out": each} for each in records]
    paths = ["--field", "completion_ids=out.completion_ids", "--field", "logprobs=out.logprobs"]
    report = json.loads(diagnose(moved, "--json", *paths).stdout)
    assert (report["cause"], report["temperature"], report["tokens"]) == ("temperature", 0.5, 24)


def test_an_impossible_token_gives_strict_json(diagnose, records):
    impossible = records[0] | {"logprobs": [-9999, *records[0]["logprobs"][1:]]}
    report = json.loads(diagnose([impossible], "--json").stdout, parse_constant=pytest.fail)
    assert (report["cause"], report["worst_tokens"][0]["ratio"]) == ("unknown", None)
    assert "inf" in diagnose([impossible]).stdout


def test_bad_records_are_named_and_the_rest_compared(diagnose, records):
    bad = [records[0] | {"logprobs": values} for values in (None, [-1.0], [0.5] * 8, [float("nan")] * 8)]
    result = diagnose([*records, *bad], "--json")
    assert (result.exit_code, json.loads(result.stdout)["temperature"]) == (1, 0.5)
    for expected in (
        "4 of 7 records",
        "line 4: there are no logprobs",
        "line 5: logprobs has 1",
        "line 6: logprobs holds",
    ):
        assert expected in result.stderr


def test_with_nothing_to_compare_it_says_why(diagnose):
    for content, cause in (([], "no records"), ([{"prompt_ids": [1], "completion_ids": [5]}], "--field logprobs=")):
        result = diagnose(content)
        assert (result.exit_code, result.stdout) == (2, "")
        assert cause in result.stderr
