import csv
import gzip
import io
import json
import os
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ragged_ops.scoring.files import arrow, parquet
from ragged_ops.scoring.files import csv as csv_format
from ragged_ops.scoring.files import json as json_format
from ragged_ops.scoring.files.reading import read_records
from ragged_ops.scoring.files.source import shards_in
from ragged_ops.scoring.layouts.fields import Fields

COLUMNS = Fields().columns
RECORDS = [
    {"id": "1", "prompt": 'Say "hi",\nplease; now', "completion": " café\u2028"},
    {"id": "2", "prompt": "Agent\t", "completion": "042"},
]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)
OBJECTS = st.lists(st.fixed_dictionaries({"x": VALUES, "y": VALUES}), max_size=4)


def table(**dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([RECORDS[0], *(record.values() for record in RECORDS)])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def run(name, content, columns=COLUMNS):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return list(read_records(tmp_path / name, columns=columns))

    return run


SAME_RECORDS = {
    "bom-crlf-blank.jsonl": "\ufeff\r\n" + JSONL.replace("\n", "\r\n \r\n"),
    "joined.jsonl": "\ufeff" + JSONL.replace("\n", "\n\ufeff", 1),
    "any.name": JSONL.strip(),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "lines.json": JSONL,
    "array.json": json.dumps(RECORDS),
    "indented.json": "\ufeff\n" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n"),
    "array.jsonl": json.dumps(RECORDS),
    "from-jq.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "plain.csv": table(),
    "UPPER.CSV.GZ": gzip.compress(table().encode()),
    "quoted.csv": "\ufeff" + table(quoting=csv.QUOTE_ALL),
    "semicolons.csv": "sep=;\r\n" + table(delimiter=";", lineterminator="\r\n;;\r\n\r\n"),
    "title.csv": 'Prompt,,\n"Run 3", 5" disks\n\n' + table(),
    "trailing.csv": table(lineterminator=",,\n"),
    "header-again.csv": table() + "\ufeffid,prompt,completion\r\n",
    "powershell.jsonl": JSONL.replace("\n", "\r\n").encode("utf-16"),
    "powershell.txt": JSONL.encode("utf-16"),
    "big-endian.json.gz": gzip.compress(("\ufeff" + json.dumps(RECORDS, indent=2)).encode("utf-16-be")),
    "excel.tsv": table(delimiter="\t").encode("utf-16"),
    "plain.tsv": table(delimiter="\t"),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_however_it_was_saved_the_records_are_the_same(read, name):
    entries = read(name, SAME_RECORDS[name])
    assert [(entry.record, entry.error) for entry in entries] == [(record, None) for record in RECORDS]


def test_a_place_is_where_an_editor_shows_it(read):
    assert [entry.place for entry in read("a.jsonl", "\n" + JSONL)] == ["line 2", "line 3"]
    assert [entry.place for entry in read("a.csv", "Title\n" + table())] == ["line 3", "line 5"]
    assert read("a.json", json.dumps(RECORDS, indent=1))[1].place == "record 2 (line 7)"


def test_a_header_is_known_by_the_columns_that_are_asked_for(read):
    assert read("a.csv", "Title\nQ;A\nx, y;z\n", columns=["q", "a"])[0].record == {"Q": "x, y", "A": "z"}


def test_a_row_that_holds_a_fields_name_is_not_the_header(read):
    rows = read("a.csv", "id,text,kind\n1,hello,x\n2,input,output\n3,more,z\n")
    assert [entry.record["text"] for entry in rows] == ["hello", "input", "more"]
    with pytest.raises(ValueError, match="no header names a field"):
        read("a.csv", "question,answer\nA PNG holds?,image\nA TXT holds?,text\nThe sky?,blue\n")
    assert len(read("a.csv", "Run 3, final\nprompt,completion\na,b\n")) == 1


@pytest.mark.parametrize(
    "content",
    ["word,text\nhello,hi\ninput,output\nbye,so\n", ",text,kind,by\n0,hi,,x\n1,input,output,y\n2,so,z,z\n"],
)
def test_a_row_of_fields_names_does_not_hide_the_rows_above_it(read, content):
    assert len(read("a.csv", content)) == 3


def test_lines_above_the_header_are_named_once(read, caplog):
    read("plain.csv", "sep=,\n\n" + table())
    for _ in range(2):
        assert len(read("a.csv", "q,a\n1,2\ninput,output\n3,4\n")) == 1
    (message,) = caplog.messages
    assert "a.csv: line 3 is taken for the header" in message
    assert "'q,a'" in message


@pytest.mark.parametrize("content", [" prompt , completion \na, b", "prompt, completion\na, b\nc,d"])
def test_spaces_in_the_header_alone_leave_a_cells_own(read, content):
    assert list(read("a.csv", content)[0].record.values()) == ["a", " b"]


def test_a_line_inside_a_cell_is_not_the_header(read):
    assert read("a.csv", 'text\n"a table:\nprompt,completion\n"\n')[0].record == {
        "text": "a table:\nprompt,completion\n"
    }


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "q,a\n1,2\n", "no header names a field.*'q,a'.*--field"),
        ("a.csv", "text,text\n1,2\n", "2 columns are named 'text'"),
        ("a.csv", 'text\na\n"open\nb\n', "line 3: a cell that starts with a quote"),
        ("a.tsv", 'text\n"Hi" she said\n', "line 2: a cell that starts with a quote"),
        ("a.csv", 'prompt, completion\na, b\nc, "d,e"\nf,"g,h"\n', "a space follows each ','"),
        ("a.csv", "text\ncafé".encode("cp1252"), "line 2: not UTF-8"),
        ("a.csv", "text\na".encode("utf-16-le"), "line 1: it holds a NUL"),
        ("a.csv", "text\na".encode("utf-16")[:-1], "utf-16.*truncated"),
        ("a.json", '[{"a": 1},\n{"a" 2}]', "line 2: not valid JSON"),
        ("a.json", '[{"a": 1}', "line 1: not valid JSON.*premature EOF"),
        ("a.json", '[{"a": ' + "[" * 100_000 + "]" * 100_000 + "}]", "nested at most 64"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-9], "cut short"),
        ("a.parquet", JSONL, "not a readable Parquet file"),
        ("a.xlsx", "PK", "valid formats"),
    ],
    ids=range(14),
)
def test_a_fault_of_the_file_is_named(read, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}: .*{cause}"):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "text,id\na,b,1\nc,2", "3 cells under a header of 2"),
        ("a.csv", "text,id\na\nc,2", "1 cells under a header of 2"),
        ("a.jsonl", '[1, 2]\n{"text": "c"}', "expected an object"),
        ("a.jsonl", '{"text": "a", "text": "b"}\n{"text": "c"}', "'text' is given twice"),
        ("a.jsonl", '{"a": ' + "[" * 64 + "]" * 64 + '}\n{"text": "c"}', "nested at most 64"),
        ("a.jsonl", '{"a": ' + "[" * 100_000 + '\n{"text": "c"}', "nested at most 64"),
        ("a.json", b'[{"text": "\xe9"}, {"text": "c"}]', "not UTF-8"),
    ],
    ids=range(7),
)
def test_a_fault_of_one_record_spares_the_next(read, name, content, cause):
    bad, good = read(name, content)
    assert cause in str(bad.error)
    assert bad.record["input"]
    assert (good.error, good.record["text"]) == (None, "c")


def test_the_limits_are_exact(read, monkeypatch):
    assert read("a.jsonl", '{"a": ' + "[" * 63 + "]" * 63 + ', "b": []}')[0].error is None
    monkeypatch.setattr(json_format, "CHUNK", 10)
    for module in (json_format, csv_format):
        monkeypatch.setattr(module, "MAX_RECORD_SIZE", 100)
    lines = [json.dumps({"text": "x" * (size - 12)}) for size in (100, 101, 500, 20)]
    assert [bool(entry.error) for entry in read("a.jsonl", "\n".join(lines))] == [False, True, True, False]
    for name, content in (("a.json", f"[{lines[2]}]"), ("a.csv", "text\n" + "x" * 101)):
        with pytest.raises(ValueError, match="a record may have at most"):
            read(name, content)


@given(OBJECTS, st.integers(2, 30), st.sampled_from([None, 1]))
def test_an_array_reads_the_same_wherever_its_chunks_end(records, chunk, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_format, "CHUNK", chunk)
        entries = json_format.read(io.StringIO(json.dumps(records, indent=indent)))
        assert [entry.record for entry in entries] == records


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_memory_does_not_follow_the_file(tmp_path, name):
    line = json.dumps({"text": "x" * 4000})
    start, separator, end = {"a.jsonl": ("", "\n", ""), "a.json": ("[", ",", "]"), "a.csv": ("text\n", "\n", "")}[name]
    (tmp_path / name).write_text(start + separator.join([line] * 2000) + end)
    tracemalloc.start()
    try:
        assert sum(not entry.error for entry in read_records(tmp_path / name, columns=COLUMNS)) == 2000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000  # of 8 MB
    finally:
        tracemalloc.stop()


def test_standard_input_may_be_gzipped(monkeypatch):
    reading, writing = os.pipe()
    os.write(writing, gzip.compress(table().encode()))
    os.close(writing)
    with open(reading) as pipe:
        monkeypatch.setattr("sys.stdin", pipe)
        assert [entry.record for entry in read_records(Path("-"), "csv", COLUMNS)] == RECORDS


def test_parquet_rows_are_records(tmp_path):
    pq.write_table(pa.Table.from_pylist(RECORDS * 200), tmp_path / "a.parquet", row_group_size=150)
    entries = list(read_records(tmp_path / "a.parquet"))
    assert ([entry.record for entry in entries], entries[-1].place) == (RECORDS * 200, "row 400")


def canonical(value):
    """Parquet cannot tell an absent key from null, nor 1 from 1.0 in a column of floats. It can tell true from 1."""
    if isinstance(value, dict):
        return {key: canonical(item) for key, item in value.items() if item is not None}
    return list(map(canonical, value)) if isinstance(value, list) else (isinstance(value, bool), value)


@given(OBJECTS)
def test_any_json_comes_back_from_parquet(records):
    records = [*records, {"z": "\ud800"}]
    file = io.BytesIO()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parquet, "BATCH_ROWS", 2)
        parquet.write(file, lambda: records)
    assert canonical([entry.record for entry in arrow.read(file, "parquet")]) == canonical(records)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_document_is_kept_as_it_is_with_its_files_name(tmp_path, encoding):
    text = "one\r\ntwo\rthree 🐝\n" * 5000
    (tmp_path / "a.txt").write_bytes(f"\ufeff{text}".encode(encoding))
    assert [each.record for each in read_records(tmp_path / "a.txt", "document")] == [{"file": "a.txt", "text": text}]


def test_every_file_of_records_in_a_folder_is_read_or_named(tmp_path, caplog):
    (tmp_path / "_delta_log").mkdir()
    for name in ("a.jsonl", "license.jsonl", "LICENSE", "_c.jsonl", "_SUCCESS", "_delta_log/0.json", "b.log"):
        (tmp_path / name).write_text(JSONL)
    assert [path.name for path in shards_in(tmp_path, None)] == ["a.jsonl", "license.jsonl"]
    assert "such as _c.jsonl, _delta_log/0.json, b.log." in caplog.text
