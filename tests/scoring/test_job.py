"""One output holds one model and one reading of its input."""

import json
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from peft import LoraConfig, get_peft_model

from ragged_ops.scoring import Job, Scorer, Totals
from ragged_ops.scoring.files.reading import read_records
from ragged_ops.scoring.layouts.presets import PRESETS, Preset
from ragged_ops.scoring.layouts.values import found
from ragged_ops.scoring.running import identity
from tests.tiny_models import id_records, tiny_model, tiny_tokenizer

RECORDS = id_records(*[(6, 3, 9)] * 6)
OUTPUTS = pytest.mark.parametrize("output", [Path("out.jsonl"), Path("out.parquet")], ids=str)


@pytest.fixture(autouse=True)
def _input(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in RECORDS))


def logprobs(records):
    return [record["scores"] and record["scores"]["logprob"] for record in records]


def written(output):
    return logprobs(entry.record for entry in read_records(output))


def adapted(alpha=8):
    model = tiny_model("llama")
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(target_modules=["q_proj"], lora_alpha=alpha, init_lora_weights=False))


def stop_after(count):
    seen = []

    def on_record(record):
        seen.append(record)
        if len(seen) == count:
            raise KeyboardInterrupt

    return on_record


def test_a_job_writes_what_the_scorer_gives_and_its_summary():
    scorer = Scorer(tiny_model("llama"))
    totals = Job("in.jsonl", "out.jsonl", summary="summary.json").run(scorer)
    assert written(Path("out.jsonl")) == logprobs(scorer.score(RECORDS))
    assert (totals.records, totals.tokens) == (12, 72)
    assert json.loads(Path("summary.json").read_text()) == totals.figures()


@pytest.mark.parametrize(
    ("summary", "cause"),
    [("in.jsonl", "is the input"), ("out.jsonl", "a file of the output"), ("mine", "exists"), ("no/s", "directory")],
)
def test_a_summary_destroys_nothing(summary, cause):
    Path("mine").touch()
    with pytest.raises(ValueError, match=cause):
        Job("in.jsonl", "out.jsonl", summary=summary)


def test_resume_refuses_another_alpha_buffer_or_end_token():
    def scorer(alpha=8, gain=1.0, end=None):
        model, tokenizer = adapted(alpha), tiny_tokenizer()
        model.register_buffer("gain", torch.tensor(gain))
        tokenizer.eos_token = end or tokenizer.eos_token
        return Scorer(model, tokenizer)

    Job("in.jsonl", "out.jsonl").run(same := scorer())
    job = Job("in.jsonl", "out.jsonl", resume=True)
    for change, part in (({"alpha": 16}, "adapters"), ({"gain": 2.0}, "buffers"), ({"end": "<s>"}, "special tokens")):
        with pytest.raises(ValueError, match=f"the model's {part} changed"):
            job.run(scorer(**change))
    with same.model.disable_adapter(), pytest.raises(ValueError, match="adapters changed"):
        job.run(same)
    assert (job.run(scorer()).records, job.kept) == (12, 12)


@OUTPUTS
def test_records_that_ran_out_of_memory_are_scored_on_resume(output):
    model = tiny_model("llama")
    scorer = Scorer(model, max_batch_tokens=20)

    def run_out(module, arguments):
        if arguments[0][0, :6].tolist() in (RECORDS[2]["prompt_ids"], RECORDS[8]["prompt_ids"]):
            raise torch.OutOfMemoryError("out of memory")

    with model.get_input_embeddings().register_forward_pre_hook(run_out):
        failed = Job("in.jsonl", output).run(scorer).failed
    assert 0 < failed < 12
    job = Job("in.jsonl", output, resume=True)
    if output.suffix == ".parquet":
        pq.write_table((table := pq.read_table(output))[::-1], output)
        with pytest.raises(ValueError, match="is not the input's record 1"):
            job.run(scorer)
        pq.write_table(table, output)
    assert (job.run(scorer).failed, job.kept) == (0, 12 - failed)
    assert written(output) == pytest.approx(logprobs(scorer.score(RECORDS)), abs=1e-4)
    assert sorted(map(str, Path().glob("out*"))) == [str(output), f"{output}.job.json"]


@OUTPUTS
def test_another_releases_output_stays_until_the_new_one_is_whole(output, monkeypatch):
    scorer = Scorer(tiny_model("llama"))
    with monkeypatch.context() as earlier:
        earlier.setattr("ragged_ops.scoring.running.identity.release", lambda: "earlier")
        earlier.setattr("ragged_ops.scoring.running.results.math.fsum", lambda values: -1.0)
        Job("in.jsonl", output).run(scorer)
    old, job = output.read_bytes(), Job("in.jsonl", output, resume=True)
    with pytest.raises(KeyboardInterrupt):
        job.run(scorer, stop_after(5))
    assert output.read_bytes() == old
    assert (job.run(scorer).records, job.kept) == (12, 5)
    assert written(output) == pytest.approx(logprobs(scorer.score(RECORDS)), abs=1e-4)
    assert (job.run(scorer).records, job.kept) == (12, 12)


EDITS = {
    "a new field": lambda text: text.replace('{"prompt_ids"', '{"mine": 1, "prompt_ids"').encode(),
    "another value": lambda text: text.replace('"reward": 0', '"reward": 1').encode(),
    "a null": lambda text: text.replace('"reward": 0', '"reward": null').encode(),
    "a note that is not JSON": lambda text: text.replace("\n", " # check\n", 1).encode(),
    "a last line with no end": lambda text: f'{text[:-2]}, "mine": 1}}'.encode(),
    "UTF-16": lambda text: text.replace('"reward": 0', '"reward": 1').encode("utf-16"),
}


@pytest.mark.parametrize("release", ["the same", "a later"])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_of_the_output_is_not_lost(edit, release, monkeypatch):
    Path("in.jsonl").write_text("".join(json.dumps(record | {"reward": 0}) + "\n" for record in RECORDS[:2]))
    Job("in.jsonl", "out.jsonl").run(scorer := Scorer(tiny_model("llama")))
    Path("out.jsonl").write_bytes(edited := EDITS[edit](Path("out.jsonl").read_text()))
    if release == "a later":
        monkeypatch.setattr("ragged_ops.scoring.running.output.release", lambda: "later")
    with pytest.raises(ValueError, match="one of the two was changed"):
        Job("in.jsonl", "out.jsonl", resume=True).run(scorer)
    assert Path("out.jsonl").read_bytes() == edited


def test_another_releases_parquet_output_resumes_unless_a_value_was_edited(monkeypatch):
    records = [RECORDS[0] | {"reward": 0, "values": [math.nan], "by": {"a": 1}}, RECORDS[1] | {"by": {"b": 0.5}}]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, records)))
    with monkeypatch.context() as earlier:
        earlier.setattr(identity, "release", lambda: "earlier")
        Job("in.jsonl", "out.parquet").run(scorer := Scorer(tiny_model("llama")))
    table, job = pq.read_table("out.parquet"), Job("in.jsonl", "out.parquet", resume=True)
    pq.write_table(table.drop_columns("reward").append_column("reward", [[1, None]]), "out.parquet")
    with pytest.raises(ValueError, match="one of the two was changed"):
        job.run(scorer)
    pq.write_table(table, "out.parquet")
    assert (job.run(scorer).records, job.kept) == (2, 0)


@pytest.mark.parametrize("name", ["scoring/job.py", "models/runner.py", "backends/native/csrc/sample.cpp", "version"])
def test_a_change_anywhere_in_the_package_makes_another_release(name, tmp_path, monkeypatch):
    monkeypatch.setattr(identity, "__file__", str(tmp_path / "scoring/running/identity.py"))
    before = identity.release.__wrapped__()
    if name == "version":
        monkeypatch.setattr("importlib.metadata.version", lambda _: "99")
    else:
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text("changed")
    assert identity.release.__wrapped__() != before


@pytest.mark.parametrize(
    ("record", "fields", "is_pair"),
    [
        ({"responses": ["c", "d"], "chosen_index": 1, "rejected_index": 0}, {}, False),
        ({"responses": ["c", "d"], "chosen": "d", "rejected": "c"}, {}, False),
        ({"new": ["c", "d"], "chosen": "e", "rejected": "f"}, {"completion": "new[]"}, False),
        ({"Chosen": "c", "Rejected": "d"}, {}, True),
        ({"prompt_ids": [1], "chosen_input_ids": [5], "rejected_input_ids": [6]}, {}, True),
    ],
)
def test_only_a_scored_pair_has_an_accuracy(record, fields, is_pair):
    Path("in.jsonl").write_text(json.dumps(({} if "prompt_ids" in record else {"prompt": "e"}) | record))
    figures = Job("in.jsonl", "out.jsonl", fields=fields).run(Scorer(tiny_model("llama"), tiny_tokenizer())).figures()
    assert (figures["completions"], "accuracy" in figures) == (2, is_pair)


def test_an_added_presets_columns_mark_a_header(monkeypatch):
    quill = Preset(lambda row: found(row, prompt="ask", completion="draft"), lambda row: "ask" in row, "ask draft")
    monkeypatch.setitem(PRESETS, "quill", quill)
    Path("in.csv").write_text("ask,draft\nc,d\n")
    assert Job("in.csv", "out.jsonl").run(Scorer(tiny_model("llama"), tiny_tokenizer())).tokens == 1


@pytest.mark.parametrize("kind", ["map", "json", "map of json", "cell"])
def test_a_summarys_paths_reach_into_any_column_in_the_input_and_the_output(kind):
    meta, path = {"gold": "B", "subject": "bees"}, Path("in.csv" if kind == "cell" else "in.parquet")
    if kind == "cell":
        path.write_text(f'prompt,a,b,meta\nc,d,e,"{meta}"\n')
    else:
        column = {
            "map": pa.array([meta], pa.map_(pa.string(), pa.string())),
            "json": pa.array([json.dumps(meta)], pa.json_()),
            "map of json": pa.MapArray.from_arrays([0, 2], list(meta), pa.array(['"B"', "7"], pa.json_())),
        }[kind]
        pq.write_table(pa.table({"prompt": ["c"], "a": ["d"], "b": ["e"], "meta": column}), path)
    job = Job(path, "out.jsonl", fields={"completion": "a,b", "answer": "meta.gold"}, group_by="meta.subject")
    figures = job.run(Scorer(tiny_model("llama"), tiny_tokenizer())).figures()
    assert figures["answer_accuracy"]["records"] == 1
    assert str(figures["groups"][0]["value"]) == ("7" if kind == "map of json" else "bees")
    again = Totals(answer="meta.gold", group_by="meta.subject")
    again.add(json.loads(Path("out.jsonl").read_text()))
    assert again.figures() == figures


@OUTPUTS
def test_an_output_that_appears_after_the_job_was_made_is_kept(output):
    first, second = Job("in.jsonl", output), Job("in.jsonl", output)
    first.run(scorer := Scorer(tiny_model("llama")))
    with pytest.raises(ValueError, match="already exists"):
        second.run(scorer)


def test_a_blank_side_is_an_error():
    (record,) = Scorer(tiny_model("llama"), tiny_tokenizer()).score([{"prompt": "a", "chosen": "b", "rejected": " "}])
    assert (record["scores"][1], "is empty" in record["error"]) == (None, True)


def test_a_file_that_is_named_like_a_draft_is_kept():
    Path("out.parquet.partial").write_text("mine")
    Job("in.jsonl", "out.parquet").run(Scorer(tiny_model("llama")))
    assert Path("out.parquet.partial").read_text() == "mine"


def test_results_cannot_be_read_from_another_adapter():
    scorer = Scorer(model := adapted())
    with model.disable_adapter():
        results = scorer.score(RECORDS)
    with pytest.raises(RuntimeError, match="the model changed"):
        next(results)


@pytest.mark.parametrize("change", [lambda weight: weight.detach()[3, 5].add_(1), lambda weight: weight.data.mul_(2)])
def test_results_cannot_be_read_from_other_weights(change):
    model = tiny_model("llama")
    results = Scorer(model, reorder_window=2).score(RECORDS)
    next(results)
    change(model.model.layers[0].mlp.up_proj.weight)
    with pytest.raises(RuntimeError, match="the model changed"):
        list(results)


def test_a_record_that_is_yielded_again_and_again_is_scored_as_it_was():
    def reusing():
        record = {"prompt_ids": [], "completion_ids": []}
        for each in RECORDS:
            record["prompt_ids"][:], record["completion_ids"] = each["prompt_ids"], each["completion_ids"]
            yield record

    scorer = Scorer(tiny_model("llama"))
    assert list(scorer.score(reusing())) == list(scorer.score(RECORDS))
