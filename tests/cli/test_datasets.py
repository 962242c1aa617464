"""`score` on whole datasets, with a second model, and on a job that an earlier release began."""

import bz2
import gzip
import json
import lzma
import math
from pathlib import Path

import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from datasets import Dataset, DatasetDict
from peft import LoraConfig, get_peft_model
from tokenizers import decoders
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from ragged_ops.cli import app
from ragged_ops.scoring.files.source import Source
from ragged_ops.scoring.running import identity, runner
from tests.tiny_models import own_scores, tiny_model, tiny_tokenizer

RECORDS = [{"text": f"text {letter}"} for letter in "cdefghijklmn"]
LINES = [json.dumps(record).encode() + b"\n" for record in RECORDS]
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
PACKERS["zst"] = lambda data: pa.compress(data, "zstd", asbytes=True)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, family in (("base", "llama"), ("other", "qwen3")):
        tiny_model(family).save_pretrained(folder / name)
        tokenizer = tiny_tokenizer()
        tokenizer.backend_tokenizer.decoder = decoders.Fuse()
        tokenizer.save_pretrained(folder / name)
    config = LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(folder / "base"), config).save_pretrained(folder / "adapter")
    return folder


@pytest.fixture(autouse=True)
def _scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_bytes(b"".join(LINES))


@pytest.fixture
def score(models):
    def run(*arguments, model="base"):
        return CliRunner().invoke(app, ["score", "-m", *map(str, (models / model, *arguments))], catch_exceptions=False)

    return run


def records_in(*names, format=None):
    source = Source([Path(name) for name in names], format)
    records = [entry.record for entry in source.entries()]
    assert source.survey()[0] == len(records)
    return records


def scores_in(result):
    return [json.loads(line)["scores"] for line in result.stdout.splitlines()]


@pytest.mark.parametrize("ending", PACKERS)
def test_a_compressed_file_is_read_to_its_last_part_or_refused(ending):
    path = Path(f"in.jsonl.{ending}")
    path.write_bytes(b"".join(map(PACKERS[ending], LINES)))
    assert records_in(path) == RECORDS
    path.write_bytes(path.read_bytes()[:-6])
    with pytest.raises(ValueError, match="damaged or cut short"):
        records_in(path)


def test_what_datasets_and_pyarrow_save():
    Dataset.from_list(RECORDS).save_to_disk("saved", num_shards=3)
    Path("saved/cache-1.arrow").write_text("left by a map")
    DatasetDict(train=Dataset.from_list(RECORDS), test=Dataset.from_list(RECORDS[:1])).save_to_disk("splits")
    feather.write_feather(pa.Table.from_pylist(RECORDS), "in.feather", chunksize=5)
    assert records_in("saved") == records_in("splits/train") == records_in("in.feather") == RECORDS
    with pytest.raises(ValueError, match="holds the splits train, test"):
        records_in("splits")


def test_a_folders_shards_are_read_in_counting_order_and_what_is_left_out_is_named(caplog):
    Path("data/.cache").mkdir(parents=True)
    for number, line in enumerate(LINES):
        Path(f"data/part-{number}.jsonl.gz").write_bytes(gzip.compress(line))
    for name in ("README.md", "_SUCCESS", ".cache/old.jsonl", "notes.txt"):
        Path("data", name).write_text("no records")
    assert records_in("data") == RECORDS
    assert caplog.messages == ["1 of the files in data are not read, such as notes.txt. To read those, name them."]


def test_plain_text_is_lines_or_one_document_unless_it_is_json():
    Path("a.txt").write_bytes(b"\xef\xbb\xbf one \r\n\r\n{two}\r\n")
    Path("in.jsonl").rename("b.txt")
    assert records_in("a.txt", "b.txt") == [{"text": " one "}, {"text": "{two}"}, *RECORDS]
    assert records_in("a.txt", format="document") == [{"file": "a.txt", "text": " one \r\n\r\n{two}\r\n"}]
    assert records_in("b.txt", format="txt")[0] == {"text": '{"text": "text c"}'}


def test_shards_resume_keep_their_types_and_name_their_faults(score):
    Path("data").mkdir()
    for name, texts in (("a", ["cd", "ef"]), ("b", [None, "gh"])):
        pq.write_table(
            pa.table({"text": texts, "n": pa.array([1, 2], pa.int8()), name: [1, 2]}), f"data/{name}.parquet"
        )
    assert "data/b.parquet, row 1:" in score("data", "-o", "out.parquet").stderr
    assert pq.read_schema("out.parquet").field("n").type == pa.int8()
    assert pq.read_table("out.parquet")["b"].to_pylist() == [None, None, 1, 2]
    assert "kept 4 of an earlier run" in score("data", "-o", "out.parquet", "--resume").stderr
    assert "content changed" in score("data/b.parquet", "data/a.parquet", "-o", "out.parquet", "--resume").stderr
    assert "part of the input" in score("data", "-o", "data/out.jsonl").stderr
    assert "is the input" in score("in.jsonl", "data/b.parquet", "-o", "data/b.parquet", "--overwrite").stderr


def test_a_stride_gives_each_token_its_context_and_bits_are_counted_by_the_byte(score, monkeypatch):
    monkeypatch.setattr(runner, "MAX_WINDOW_TOKENS", 20)  # so that one document spans several
    Path("long.txt").write_text(text := "the quick brown fox jumps")
    ids, model = tiny_tokenizer().encode(text), tiny_model("llama")
    expected = own_scores(model, ids[:8], 1)[0]
    expected += [value for end in range(11, len(ids) + 1, 3) for value in own_scores(model, ids[end - 8 : end], 5)[0]]
    result = score("long.txt", "--max-length=8", "--stride=3")
    (scores,), bits = scores_in(result), -sum(expected) / math.log(2) / len(text)
    assert scores["token_logprobs"] == pytest.approx(expected, abs=1e-4)
    assert scores["bits_per_byte"] == pytest.approx(bits)
    assert f"bits per byte {bits:.3f}" in result.stderr
    assert "would skip tokens" in score("long.txt", "--max-length=8", "--stride=9").stderr


def test_an_adapter_alone_takes_its_bases_tokenizer_and_is_compared_with_it(score, models):
    result, named = (score("in.jsonl", "--reference", each, model="adapter") for each in ("base", models / "base"))
    assert "moved most, by mean KL: record " in result.stderr
    for ours, other, base in zip(*map(scores_in, (result, named, score("in.jsonl"))), strict=True):
        assert ours["reference_logprob"] == pytest.approx(base["logprob"], abs=1e-4)
        assert ours["mean_kl"] == pytest.approx(other["mean_kl"], abs=1e-5) != pytest.approx(0, abs=1e-3)


def test_another_tokenizer_may_be_named_but_two_that_differ_are_refused(score):
    tokenizer = tiny_tokenizer(template="$A")
    tokenizer.add_tokens(["text"])
    tokenizer.save_pretrained("words")
    assert scores_in(score("in.jsonl", "--tokenizer", "words"))[0]["num_tokens"] == 2
    result = score("in.jsonl", "--reference", "words", "-o", "out.jsonl")
    assert (result.exit_code, Path("out.jsonl").exists()) == (2, False)
    assert "only one of them has 'text'" in result.stderr


def test_pairs_are_judged_on_log_ratios_when_there_is_a_reference(score, models):
    pairs = [{"prompt": "so", "chosen": letter, "rejected": "z" * 2} for letter in "cdefgh"]
    Path("in.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    for options, name in (((), "margin"), (("--reference", models / "other"), "margin of log-ratios")):
        result = score("in.jsonl", *options)
        values = [[each["logprob"] - each.get("reference_logprob", 0) for each in pair] for pair in scores_in(result)]
        margins = [chosen - rejected for chosen, rejected in values]
        expected = f"accuracy {sum(each > 0 for each in margins) / 6:.1%} ±", f"mean {name} {sum(margins) / 6:.3f} ±"
        assert all(each in " ".join(result.stderr.split()) for each in expected)
    swapped = score("in.jsonl", "--field", "completion=rejected,chosen", *options)
    assert all(each in " ".join(swapped.stderr.split()) for each in expected)


def test_the_new_options_are_part_of_a_job(score, models):
    options = ["--top-k=2", "--stride=9", f"--reference={models / 'other'}"]
    assert score("in.jsonl", "-o", "out.jsonl", *options).exit_code == 0
    assert score("in.jsonl", "-o", "out.jsonl", "--resume", *options).exit_code == 0
    for index, cause in enumerate(("top_logprobs was 2", "stride was 9", "reference was a second model")):
        assert cause in score("in.jsonl", "-o", "out.jsonl", "--resume", *options[:index], *options[index + 1 :]).stderr
    result = score("in.jsonl", "-o", "out.jsonl", "--resume", *options, f"--reference={models / 'base'}")
    assert "the reference's weights changed" in result.stderr


def test_a_job_of_the_first_release_resumes(score, caplog):
    """It knew fewer options, could not fuse an adapter on the head, and found no tokenizer beside an adapter."""
    score("in.jsonl", "-o", "out.jsonl", model="adapter")
    score("in.jsonl", "-o", "out.jsonl", "--resume", model="adapter")
    assert "another release" not in caplog.text
    saved, fresh = identity.load_job(Path("out.jsonl")), Path("out.jsonl").read_text()
    del saved["release"], saved["model"]["adapters"]
    saved["model"]["tokenizer"] = identity.describe_model(tiny_model("llama"), None)["tokenizer"]
    saved["options"] = json.loads("""{
        "preset": null, "fields": {}, "max_length": null, "sliding_windows": false, "backend": "auto",
        "backend_options": {}, "dtype": "float32", "batch_invariant": false, "vocab_size": 96, "model_dim": null,
        "norm": null, "eps": 1e-05, "logit_scale": 1.0, "softcap": null, "temperature": 1.0,
        "logits_dtype": "float32", "outputs": ["entropy"], "top_k": 0, "ignore_index": -100
    }""")
    identity.save_job(Path("out.jsonl"), saved)
    Path("out.jsonl").write_text("".join(fresh.splitlines(True)[:5]).replace('"logprob": -', '"logprob": -9'))
    score("in.jsonl", "-o", "out.jsonl", "--resume", model="adapter")
    assert Path("out.jsonl").read_text() == fresh
    assert "another release began this job" in caplog.text
