"""`score` with an output file: its formats, stopping and resuming, and several ranks."""

import datetime
import decimal
import errno
import fcntl
import json
import math
import os
import random
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

from ragged_ops.cli import app
from ragged_ops.scoring import Scorer
from ragged_ops.scoring.files import arrow, parquet
from ragged_ops.scoring.files.reading import read_records
from ragged_ops.scoring.running.results import Result
from tests.tiny_models import id_records, tiny_model, tiny_tokenizer

RECORDS = [record | {"id": index, "note": "é\n"} for index, record in enumerate(id_records(*[(6, 3, 9)] * 6))]
RECORDS[3] = {"prompt": "c", "chosen": "d", "rejected": 1, "error": "mine"}
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).replace("\n", "\n{oops\n\n", 1)
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(Path(__file__).parents[2]),
    "OMP_NUM_THREADS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    tiny_model("llama").save_pretrained(directory)
    tiny_tokenizer().save_pretrained(directory)
    return directory


@pytest.fixture
def score(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in.jsonl").write_text(LINES)

    def run(*arguments, file="in.jsonl", output="out.jsonl", stdin=None):
        command = ["score", file, "--model", str(saved), "-o", output, *arguments]
        return CliRunner().invoke(app, command, input=stdin, catch_exceptions=False)

    return run


def rounded(value):
    """Last digits depend on a record's neighbours, and Parquet has null for an absent key."""
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return list(map(rounded, value))
    return pytest.approx(value, rel=1e-4, abs=1e-4) if isinstance(value, float) else value


def assert_same_records(name, other):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items() if item is not None}
        return list(map(plain, value)) if isinstance(value, list) else value

    first, second = ([entry.record for entry in read_records(Path(each))] for each in (name, other))
    assert first
    assert plain(first) == rounded(second)


def test_every_format_gives_the_same_scores(score):
    record = {"prompt": "c", "completion": "042"}
    Path("in.csv").write_text("Run 3\r\n Prompt ;COMPLETION\r\nc;042\r\n")
    pq.write_table(pa.Table.from_pylist([{"q": {"text": "c"}, "completion": "042"}]), "in.parquet")
    assert score(file="-", stdin=json.dumps(record)).exit_code == 0
    assert score(file="in.csv", output="csv.jsonl").exit_code == 0
    assert score("--field", "prompt=q.text", file="in.parquet", output="parquet.jsonl").exit_code == 0
    piped, table, nested = (json.loads(Path(f"{name}.jsonl").read_text()) for name in ("out", "csv", "parquet"))
    assert table == {" Prompt ": "c", "COMPLETION": "042", "scores": piped["scores"]}
    assert nested["scores"] == piped["scores"]


def test_parquet_holds_what_jsonl_does(score):
    assert score().exit_code == score(output="out.parquet").exit_code == 1
    assert_same_records("out.parquet", "out.jsonl")
    assert sorted(path.name for path in Path().glob("out.parquet*")) == ["out.parquet", "out.parquet.job.json"]


def test_the_names_in_score_files_stay_as_documented(score):
    """Files that users already have depend on these."""
    score(output="out.parquet")
    assert json.loads(pq.read_metadata("out.parquet").metadata[b"ragged_ops.json_columns"]) == ["scores"]
    assert set(json.loads(pq.read_table("out.parquet")["scores"][0].as_py())) >= {
        *("logprob", "mean_logprob", "perplexity", "mean_entropy", "num_tokens"),
        *("token_ids", "token_logprobs", "token_entropies"),
    }
    job = json.loads(Path("out.parquet.job.json").read_text())
    assert (job["version"], list(job)) == (1, ["version", "release", "model_name", "input", "model", "options"])


def test_parquet_columns_keep_their_types(score, monkeypatch):
    monkeypatch.setattr(arrow, "BATCH_ROWS", 2)
    columns = {
        "text": pa.array(["c", "d", "c"]).dictionary_encode(),
        "when": [datetime.datetime(2020, 1, 2)] * 3,
        "cost": [decimal.Decimal("1.10")] * 3,
        "raw": [b"\xff"] * 3,
        "small": pa.array([1, 2, 3], pa.int8()),
        "map": pa.array([[("a", -math.inf)]] * 3, pa.map_(pa.string(), pa.float32())),
    }
    pq.write_table(pa.table(columns), "in.parquet")
    assert score(file="in.parquet", output="out.parquet").exit_code == score(file="in.parquet").exit_code == 0
    table = pq.read_table("out.parquet")
    assert table.drop_columns("scores").to_pylist() == pq.read_table("in.parquet").to_pylist()
    assert table.schema.types[:-1] == pq.read_schema("in.parquet").types
    assert table.schema.field("scores").type.field("token_logprobs").type.value_type == pa.float64()
    first = next(read_records(Path("out.jsonl"))).record
    assert [first[name] for name in columns] == ["c", "2020-01-02T00:00:00", "1.10", "/w==", 1, [["a", None]]]


def test_an_impossible_token_is_null_in_jsonl_and_resumes(score, monkeypatch):
    real = Result.scores
    monkeypatch.setattr(Result, "scores", lambda *arguments: real(*arguments) | {"logprob": -math.inf})
    for output, expected in (("out.jsonl", None), ("out.parquet", -math.inf)):
        score(output=output)
        assert "kept 13 of an earlier run" in score("--resume", output=output).stderr
        assert next(read_records(Path(output))).record["scores"]["logprob"] == expected


def test_resume_goes_on_from_any_byte(score):
    assert score("--resume", output="whole.jsonl").exit_code == score().exit_code == 1
    whole = Path("whole.jsonl").read_bytes()
    end, inside_a_character = whole.index(b"\n"), whole.index("é".encode()) + 1
    for size in (0, end, end + 1, inside_a_character, len(whole), *random.Random(0).sample(range(len(whole)), 6)):
        Path("out.jsonl").write_bytes(whole[:size] + b"\0\0\n" * (size % 2))
        result = score("--resume", "--max-batch-tokens", "30")
        assert (result.exit_code, "scored 11 of 13 records" in result.stderr) == (1, True)
        assert Path("out.jsonl").read_bytes().startswith(whole[: whole.rfind(b"\n", 0, size) + 1])
        assert_same_records("out.jsonl", "whole.jsonl")


def test_kept_records_are_not_scored_again(score, monkeypatch):
    score()
    Path("out.jsonl").write_text("".join(Path("out.jsonl").read_text().splitlines(True)[:11]))
    seen, real = [], Scorer._prepare
    monkeypatch.setattr(Scorer, "_prepare", lambda self, *given: seen.append(given[0].place) or real(self, *given))
    assert "kept 11 of an earlier run" in score("--resume").stderr
    assert seen == ["line 13", "line 14"]


def test_resume_refuses_whatever_changed(score):
    def refusal(*arguments):
        before = Path("out.jsonl").read_bytes()
        result = score("--resume", *arguments)
        assert (result.exit_code, Path("out.jsonl").read_bytes()) == (2, before)
        return result.stderr

    model = tiny_model("llama")
    model.save_pretrained("copy")
    tiny_tokenizer().save_pretrained("copy")
    score()
    assert score("--resume", "--model", "copy").exit_code == 1
    assert "temperature was 1.0, and is now 0.5" in refusal("--temperature", "0.5")
    assert "max_length was None" in refusal("--max-length", "9")
    assert "fields was {}" in refusal("--field", "text=note")
    assert "choose one" in refusal("--overwrite")
    tiny_tokenizer(template="$A").save_pretrained("copy")
    assert "the model's tokenizer changed" in refusal("--model", "copy")
    model.model.norm.weight.data[3] += 1e-3
    model.save_pretrained("copy")
    assert "the model's weights changed" in refusal("--model", "copy")
    with open("out.jsonl") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another job is still writing" in refusal()
    Path("out.jsonl").write_text(Path("out.jsonl").read_text().partition("\n")[2])
    assert "line 1 of out.jsonl is not the input's record 1" in refusal()
    Path("in.jsonl").write_text(LINES + '{"text": "c"}')
    assert "the input's content changed" in refusal()
    Path("out.jsonl.job.json").unlink()
    assert "out.jsonl.job.json is missing" in refusal()


def test_an_input_that_is_cut_while_the_job_runs_is_an_error(score, monkeypatch):
    lines, real = ['{"text": "cd"}\n'] * 20_000, Result.scores
    Path("in.jsonl").write_text("".join(lines))
    monkeypatch.setattr(
        Result, "scores", lambda *given: Path("in.jsonl").write_text("".join(lines[:50])) and real(*given)
    )
    result = score("--reorder-window", "8")
    assert (result.exit_code, "in.jsonl changed while it was being read" in result.stderr) == (2, True)


def test_requests_are_joined_and_are_part_of_the_job(score):
    reply = {"custom_id": "a", "response": {"body": {"choices": [{"text": "d"}]}}}
    Path("in.jsonl").write_text(json.dumps(reply))
    Path("asked.jsonl").write_text('{"custom_id": "a", "body": {"prompt": "c"}}')
    assert score("--requests", "asked.jsonl").exit_code == 0
    (record,) = (entry.record for entry in read_records(Path("out.jsonl")))
    assert (record.pop("scores")[0]["contexts"][0]["text"], record) == ("c", reply)
    assert "is the input" in score("--requests", "asked.jsonl", "--overwrite", output="asked.jsonl").stderr
    Path("asked.jsonl").write_text('{"custom_id": "a", "body": {"prompt": "e"}}')
    assert "requests was" in score("--requests", "asked.jsonl", "--resume").stderr


def test_a_stream_resumes_if_it_starts_with_the_same_records(score):
    score(output="whole.jsonl")
    score(file="-", stdin=LINES.rsplit("\n", 4)[0])
    assert "is not the input's record 1" in score("--resume", file="-", stdin=LINES.replace("0", "1")).stderr
    assert "was started from a stream" in score("--resume").stderr
    assert "was started from a file" in score("--resume", file="-", stdin=LINES, output="whole.jsonl").stderr
    score("--resume", file="-", stdin=LINES)
    assert_same_records("out.jsonl", "whole.jsonl")


def test_a_table_on_standard_input_is_told_to_name_its_format(score):
    assert "--format csv" in score(file="-", stdin="prompt,completion\nc,d\n").stderr


def test_no_file_of_the_job_may_be_the_input(score):
    Path("in.jsonl").rename("out.parquet.partial.jsonl")
    assert "is the input" in score("--overwrite", file="out.parquet.partial.jsonl", output="out.parquet").stderr
    assert Path("out.parquet.partial.jsonl").read_text() == LINES


def test_a_broken_file_is_refused_before_the_model_is_loaded_or_the_output_touched(score):
    Path("in.json").write_text('[{"text": "c"},')
    assert "in.json: line 1: not valid JSON" in score("--model", "./absent", file="in.json").stderr
    assert not list(Path().glob("out*"))


def test_a_disk_that_fills_while_parquet_is_written_loses_nothing(score, monkeypatch):
    def fill(file, *_):
        file.write(b"PAR1")
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(parquet, "write", fill)
        assert "cannot write out.parquet: No space left on device" in score(output="out.parquet").stderr
    assert not Path("out.parquet").exists()
    assert "--resume" in score(output="out.parquet").stderr
    assert "kept 13 of an earlier run" in score("--resume", output="out.parquet").stderr
    score()
    assert_same_records("out.parquet", "out.jsonl")


def test_a_file_size_limit_gives_an_error_and_a_file_that_resumes(score):
    import resource

    score(output="whole.jsonl")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        result = score()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (result.exit_code, Path("out.jsonl").stat().st_size) == (2, 3000)
    assert "cannot write out.jsonl: File too large. What was scored is kept" in result.stderr
    score("--resume")
    assert_same_records("out.jsonl", "whole.jsonl")


def test_a_killed_job_resumes(score, saved):
    command = [sys.executable, "-m", "ragged_ops", "score", "-", "-m", saved, "-o", "out.parquet", "--reorder-window=2"]
    journal, lines = Path("out.parquet.partial.jsonl"), LINES + LINES
    with subprocess.Popen(command, stdin=subprocess.PIPE, env=ENVIRONMENT) as job:
        # The pipe takes the blank lines only as the job reads them, which is after it has scored what came before.
        job.stdin.write((LINES + "\n" * 300_000).encode())
        job.stdin.flush()
        job.kill()
    assert job.returncode == -signal.SIGKILL
    assert 10 <= journal.read_bytes().count(b"\n") <= 13
    assert "of an earlier run" in score("--resume", file="-", stdin=lines, output="out.parquet").stderr
    score(file="-", stdin=lines)
    assert_same_records("out.parquet", "out.jsonl")


RANK = """
import os
from ragged_ops.cli import main
from ragged_ops.scoring.running.runner import Runner

def run_pack(self, pack, finish, real=Runner.run_pack):
    with open(f"packs-{os.environ['RANK']}", "a") as file:
        file.write(".")
    return real(self, pack, finish)

Runner.run_pack = run_pack
main()
"""


def test_two_ranks_share_the_work_and_write_what_one_would(score, saved):
    Path("in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in id_records(*[(6, 3, 9)] * 21)))
    Path("rank.py").write_text(RANK)
    options = ["--max-batch-tokens=20", "--reorder-window=30", f"--reference={saved}"]
    score(*options, output="alone.jsonl")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", "rank.py", "score", "in.jsonl", "--model", saved, *options]
    result = subprocess.run(command, env=ENVIRONMENT, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("scored 42 of 42 records") == 1
    assert [Path(f"packs-{rank}").stat().st_size for rank in (0, 1)] == [11, 10]
    Path("out.jsonl").write_text(result.stdout)
    assert_same_records("out.jsonl", "alone.jsonl")
