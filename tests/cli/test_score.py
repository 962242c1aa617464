import json
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from ragged_ops.cli import app
from tests.tiny_models import assert_own_scores, tiny_model, tiny_tokenizer

GOOD = '{"prompt_ids": [1, 5], "completion_ids": [6, 7]}'
TURN_A_LINE = (
    "{% for m in messages %}{{ m.role }}:\n{{ m.content }}\n{% endfor %}"
    "{% if add_generation_prompt %}assistant:\n{% endif %}"
)
EXAMPLES = Path(__file__).parents[2] / "examples" / "generations.jsonl"


@pytest.fixture(scope="module")
def model():
    return tiny_model("llama")


@pytest.fixture(scope="module")
def saved(model, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    model.save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def score(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(content, *arguments, model=saved):
        Path("in.jsonl").write_bytes(content.encode() if isinstance(content, str) else content)
        command = ["score", "in.jsonl", "--model", str(model), *map(str, arguments)]
        return CliRunner().invoke(app, command, catch_exceptions=False)

    return run


def parsed(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.split("\n") if line]


def test_a_bad_record_keeps_its_place_and_its_content(score):
    lines = [GOOD, "", "{oops", "[1]", '{"prompt_ids": [1], "completion_ids": [96], "id": 7}', GOOD]
    result = score("\n".join(lines).encode() + b'\n{"text": "caf\xe9"}')
    first, broken, array, outside, last, latin = parsed(result.stdout)
    assert result.exit_code == 1
    assert first["scores"]["logprob"] == pytest.approx(last["scores"]["logprob"])
    assert first["scores"]["num_tokens"] == 2
    assert (broken["scores"], broken["input"], array["input"], outside["id"]) == (None, "{oops", [1], 7)
    assert broken["error"].startswith("line 3: not valid JSON")
    assert array["error"].startswith("line 4: expected an object")
    assert outside["error"].startswith("line 5: token id 96 is outside")
    assert latin["error"] == "line 7: not UTF-8 text"
    assert "scored 2 of 6 records" in result.stderr
    assert outside["error"] in result.stderr


def test_a_bom_and_crlf_change_nothing(score):
    assert score(f"\ufeff{GOOD}\r\n\r\n{GOOD}\r\n").stdout == score(f"{GOOD}\n{GOOD}").stdout != ""


def test_output_is_strict_json_and_keeps_other_fields(score):
    result = score(r'{"text": "cd", "reward": NaN, "note": "\ud800 é\u2028", "scores": [1, -Infinity]}')
    (record,) = parsed(result.stdout)
    assert (record["reward"], record["note"], record["input_scores"]) == (None, "\ud800 é\u2028", [1, None])


def test_an_empty_file_gives_an_empty_output(score):
    result = score("")
    assert (result.exit_code, result.stdout) == (0, "")


def test_an_existing_output_is_replaced_only_on_request(score):
    Path("out.jsonl").write_text("precious")
    assert "--overwrite" in score(GOOD, "-o", "out.jsonl").stderr
    assert score(GOOD, "-o", "out.jsonl", "--overwrite", model="./absent").exit_code == 2
    assert Path("out.jsonl").read_text() == "precious"
    assert score(GOOD, "-o", "out.jsonl", "--overwrite").stdout == ""
    assert Path("out.jsonl").read_text() == score(GOOD).stdout


def test_the_input_is_never_overwritten(score):
    Path("link.jsonl").symlink_to("in.jsonl")
    assert "is the input" in score(GOOD, "-o", "link.jsonl", "--overwrite").stderr
    assert Path("in.jsonl").read_text() == GOOD


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--backend", "fast"], "valid backends"),
        (["--temperature", "0"], "temperature must be positive"),
        (["--temperature", "nan"], "temperature must be positive"),
        (["--dtype", "int8"], "valid dtypes"),
        (["--device", "abacus"], "cannot use the device"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--model", "./absent"], "no such directory"),
        (["--model", "."], "cannot load the model"),
        (["-o", "absent/out.jsonl"], "does not exist"),
    ],
)
def test_a_mistake_is_named(score, arguments, cause):
    result = score(GOOD, *arguments)
    assert (result.exit_code, result.stdout) == (2, "")
    assert cause in result.stderr


def test_flags_win_over_the_config_and_the_model_over_its_sizes(score, model, caplog):
    Path("ops.yaml").write_text("logprob: {vocab_size: 7, model_dim: 32, temperature: 0.5, backend: reference}")
    result = score(GOOD, "--config", "ops.yaml")
    assert_own_scores(model, parsed(result.stdout)[0]["scores"], [1, 5, 6, 7], 2, temperature=0.5)
    assert "on the reference backend" in result.stderr
    assert caplog.messages == ["the model overrides the config's logprob section: vocab_size is 96, not 7."]
    result = score(GOOD, "--config", "ops.yaml", "--temperature", "2", "--backend", "torch")
    assert_own_scores(model, parsed(result.stdout)[0]["scores"], [1, 5, 6, 7], 2, temperature=2)
    assert "on the torch backend" in result.stderr


def test_a_model_saved_without_a_tokenizer_scores_ids(score, tmp_path):
    tiny_model("gpt2").save_pretrained(tmp_path / "bare")
    ids, text = parsed(score(GOOD + '\n{"text": "cd"}', model="bare").stdout)
    assert ids["scores"]["num_tokens"] == 2
    assert "no tokenizer" in text["error"]


def test_a_checkpoint_without_a_head_is_refused(score, model, tmp_path):
    model.model.save_pretrained(tmp_path / "headless")
    assert "lm_head.weight" in score(GOOD, model="headless").stderr


def expected_tokens(tokenizer, record):
    """The ids and the prompt's length, by the calls that a user of Transformers would make."""
    if "prompt_ids" in record:
        return record["prompt_ids"] + record["completion_ids"], len(record["prompt_ids"])
    if "text" in record:
        return tokenizer.encode(record["text"]), 1
    if isinstance(record.get("prompt"), str):
        return tokenizer.encode(record["prompt"] + record["completion"]), len(tokenizer.encode(record["prompt"]))
    turns = record.get("messages") or record["prompt"] + record["completion"]
    prompt = tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True)["input_ids"]
    return tokenizer.apply_chat_template(turns)["input_ids"], len(prompt)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_real_models_give_what_their_own_logits_give(score, name, tmp_path, caplog):
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template:  # distilgpt2 has none, so it gets one in a copy
        name, tokenizer.chat_template = tmp_path / "copy", TURN_A_LINE
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)
    records = parsed(EXAMPLES.read_text())
    result = score(EXAMPLES.read_text(), model=name)
    assert result.exit_code == 0
    assert "slower" not in caplog.text
    for record, output in zip(records, parsed(result.stdout), strict=True):
        assert_own_scores(model, output.pop("scores"), *expected_tokens(tokenizer, record), tolerance=1e-3)
        assert output == record
