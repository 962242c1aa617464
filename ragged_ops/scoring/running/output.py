"""Where scored records go, and how a job that was stopped goes on.

Records are appended to a journal, a line each, so whatever stops a job leaves whole lines and at most part of one
more. A JSONL output is its own journal. A Parquet output is made from its journal at the end.
If records that are already there must be scored again, a second output is written, and takes the first one's place.
"""

import json
import logging
import os
import shutil
import stat
import sys
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from ragged_ops.scoring.files.reading import COMPRESSED_NAME, STANDARD_INPUT, format_of, read_records
from ragged_ops.scoring.files.source import Source
from ragged_ops.scoring.records import FORWARD_FAILED, Entry, Record, finite, scores_of, strict_json, to_json
from ragged_ops.scoring.running.identity import changes, job_file, load_job, release, save_job

Score = Callable[[Iterable[Entry]], Iterator[Record]]
Written = Generator[tuple[Record, bool], None, None]
"""Each record of the output once it is safe there, and whether an earlier run scored it."""


def choose_output(path: Path | None, source: Source, overwrite: bool, resume: bool) -> "FileOutput | None":
    """None for a stream. Refuses an output that would destroy something. Nothing is changed yet."""
    if overwrite and resume:
        raise ValueError("--resume keeps the output and --overwrite replaces it: choose one")
    if path:
        refuse_the_folders(path, source)
    if path and (path.is_file() or not path.exists()) and path.parent not in (Path("/dev"), Path("/dev/fd")):
        return FileOutput(path, source, overwrite, resume)
    if resume:
        raise ValueError("--resume needs a file to go on with: name it with --output")
    refuse_the_input(path or 1, *source.paths)
    return None


def write_stream(path: Path | None, records: Iterator[Record]) -> Written:
    """To standard output, a pipe or a device."""
    with path.open("ab", buffering=0) if path else nullcontext(sys.stdout.buffer) as file:
        for record in records:
            _append(file, _line(strict_json(record)), path or "standard output")
            yield record, False


class FileOutput:
    """A JSONL or Parquet file, with its job file."""

    def __init__(self, path: Path, source: Source, overwrite: bool, resume: bool) -> None:
        if COMPRESSED_NAME.search(path.name) or format_of(path) in ("csv", "tsv", "arrow"):
            raise ValueError(f"cannot write {path}: scores are written as .jsonl or .parquet")
        self.path, self._overwrite, self._resume = path, overwrite, resume
        self._is_parquet = format_of(path) == "parquet"
        self._journal = path.with_name(f"{path.name}.partial.jsonl") if self._is_parquet else path
        self._source = source
        self._dump = to_json if self._is_parquet else strict_json  # Parquet can hold -inf
        if self._is_parquet:
            import ragged_ops.scoring.files.arrow  # noqa: F401  (to fail now, if pyarrow is missing)
        for each in (path, self._journal, job_file(path)):
            refuse_the_input(each, *source.paths)
        self._second = path.resolve().with_name(f"{path.name}.rescored.{'parquet' if self._is_parquet else 'jsonl'}")

    def check(self, job: Record) -> None:
        """Refuse to replace an output unasked, or to resume it if these sections of the job have changed."""
        for each in (self.path, self._journal):
            if each.exists() and not (self._overwrite or self._resume):
                raise ValueError(f"{each} already exists; pass --resume to go on with it, or --overwrite to replace it")
        if not self._has_work_to_keep():
            return
        saved = load_job(self.path)
        causes = changes(saved, job) if saved else [f"{job_file(self.path)} is missing or damaged"]
        if causes:
            raise ValueError(f"cannot resume {self.path}: {'; '.join(causes)}. {_START_AGAIN}")

    def write(self, job: Record, entries: Iterator[Entry], score: Score) -> Written:
        """Score and add the entries that the output lacks."""
        self.check(job)
        resumes, is_stream = self._has_work_to_keep(), job["input"]["content"] is None
        is_finished = resumes and not self._journal.exists()  # a Parquet output has its name only once it is whole
        if is_finished and is_stream:
            raise ValueError(f"{self.path} is finished, from a stream that cannot be compared with this one")
        mode = "rb" if is_finished else "ab" if self._overwrite or self._resume else "xb"
        with (self.path if is_finished else self._journal).open(mode, buffering=0) as file:
            _lock(file, self.path)
            if resumes and (load_job(self.path) or {}).get("release") != release():
                logging.getLogger("ragged_ops.scoring").warning(_ANOTHER_RELEASE, self.path)
                # It may have left out a field. A file's digest vouches for the input, but a stream has none.
                yield from self._replace(job, self._with_kept(entries, lambda _: False, exactly=is_stream), score)
            elif resumes and not all(_is_final(record) for record, _ in self._old()):
                yield from self._replace(job, self._with_kept(entries, _is_final, exactly=True), score)
            elif is_finished:
                yield from ((record, True) for record, _ in self._old())
            else:
                size = 0
                for _, record, length in self._matched(entries, exactly=True) if resumes else ():
                    size += length
                    yield record, True
                if size > os.fstat(file.fileno()).st_size:  # the last line lacks its end
                    _append(file, b"\n", self._journal, _RESUME)
                file.truncate(size)
                if not resumes:
                    self._start(job)
                yield from self._add(file, entries, score)

    def _has_work_to_keep(self) -> bool:
        return self._resume and any(each.exists() and each.stat().st_size for each in (self.path, self._journal))

    def _start(self, job: Record) -> None:
        """Old records go first, so that they never stand beside the new job file."""
        if self._is_parquet:
            self.path.unlink(missing_ok=True)
        if job_file(self._second).exists():  # an earlier job left it
            for each in (self._second, Path(f"{self._second}.partial.jsonl"), job_file(self._second)):
                each.unlink(missing_ok=True)
        with _naming(job_file(self.path), _RESUME):
            save_job(self.path, job)

    def _add(self, journal: IO[bytes], entries: Iterator[Entry], score: Score) -> Written:
        for is_kept, run in groupby(entries, lambda entry: entry.kept is not None):
            for record in (entry.kept or {} for entry in run) if is_kept else score(run):
                _append(journal, _line(self._dump(record)), self._journal, _RESUME)
                yield record, is_kept
        with _naming(self.path, _RESUME):
            os.fsync(journal.fileno())  # some file systems report a full disk only now
            if self._is_parquet:
                self._convert()

    def _replace(self, job: Record, entries: Iterator[Entry], score: Score) -> Written:
        """The second output is a job like any other, so it resumes too."""
        path, second = self.path.resolve(), self._second
        yield from FileOutput(second, self._source, overwrite=False, resume=True).write(job, entries, score)
        if path.exists():
            shutil.copymode(path, second)
        second.replace(path)
        if self._is_parquet:
            self._journal.unlink(missing_ok=True)
        shutil.move(job_file(second), job_file(self.path))  # last, so that a kill before this only repeats the work

    def _old(self) -> Iterator[tuple[Record, bytes]]:
        """The whole records that are there, with their lines in the journal. A damaged one is empty."""
        if not self._journal.exists():
            yield from ((dict(entry.record), b"") for entry in read_records(self.path))
            return
        with self._journal.open("rb") as file:
            for line in file:
                record = None
                with suppress(ValueError, RecursionError):
                    record = json.loads(line)
                if record is None and (not line.endswith(b"\n") or b"\0\0" in line):  # a power cut can leave zeros
                    return
                yield record if isinstance(record, dict) else {}, line.removesuffix(b"\n") + b"\n"

    def _matched(self, entries: Iterator[Entry], exactly: bool) -> Iterator[tuple[Entry, Record, int]]:
        """Each old record with its entry and its line's size. It must be the input's record at that place."""
        for number, (old, line) in enumerate(self._old(), 1):
            entry = next(entries, None)
            error = old.get("error") if None in scores_of(old) else None
            record = entry.scored(old.get("scores"), error) if entry else {}
            if exactly and line:
                is_same = _line(self._dump(record)) == line
            else:
                written = record if exactly else {name: record.get(name) for name in old}
                is_same = _without_nulls(finite(written)) == _without_nulls(finite(old))
            if entry is None or not old or not is_same:
                raise ValueError(
                    f"cannot resume {self.path}: line {number} of {self._journal if line else self.path} is not the "
                    f"input's record {number}, so one of the two was changed. {_START_AGAIN}"
                )
            yield entry, record, len(line)

    def _with_kept(self, entries: Iterator[Entry], keeps: Callable[[Record], bool], exactly: bool) -> Iterator[Entry]:
        for entry, record, _ in self._matched(entries, exactly):
            yield replace(entry, kept=record) if keeps(record) else entry
        yield from entries

    def _convert(self) -> None:
        from ragged_ops.scoring.files import parquet

        if tables := self._source.tables:
            self._source.refuse_a_change()
        draft = self.path.with_name(f"{self.path.name}.{uuid4().hex[:8]}.partial")
        try:
            with draft.open("wb") as file:
                parquet.write(file, lambda: (record for record, _ in self._old()), tables)
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self.path)
        finally:
            draft.unlink(missing_ok=True)
        self._journal.unlink()


_RESUME = ". What was scored is kept: put that right, then run the same command with --resume"
_START_AGAIN = "Pass --overwrite in place of --resume to start again"
_ANOTHER_RELEASE = (
    "another release began this job, and may have read records in another way. All of them are scored again, and %s "
    "stays as it is until the new output is whole."
)


def _is_final(record: Record) -> bool:
    return None not in scores_of(record) or FORWARD_FAILED not in str(record.get("error"))


def _without_nulls(value: Any) -> Any:
    """Parquet has null for each key that only other records have."""
    if isinstance(value, Mapping):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def require_a_place(path: Path, *inputs: Path, may_replace: bool) -> None:
    if path.is_dir():
        raise ValueError(f"cannot write {path}: it is a directory")
    if not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the directory {path.parent} does not exist")
    refuse_the_input(path, *inputs)
    if path.is_file() and not may_replace:
        raise ValueError(f"{path} already exists; pass --overwrite to replace it")


def refuse_the_folders(path: Path, source: Source) -> None:
    if inside := [each for each in source.folders if path.resolve().is_relative_to(each.resolve())]:
        raise ValueError(f"the output {path} would become part of the input {inside[0]}; write it outside that folder")


def refuse_the_input(output: Path | int, *sources: Path) -> None:
    with suppress(OSError):
        written, read = os.stat(output), (os.stat(0 if source == STANDARD_INPUT else source) for source in sources)
        if stat.S_ISREG(written.st_mode) and any(os.path.samestat(written, each) for each in read):
            name = f"the output {output}" if isinstance(output, Path) else "standard output"
            raise ValueError(f"{name} is the input; choose another name")


def _lock(file: IO[bytes], name: Path) -> None:
    """Until the file is closed or the process ends. Where the system has no such locks, we go without."""
    with suppress(ImportError, OSError):
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ValueError(f"another job is still writing {name}") from None


def _line(text: str) -> bytes:
    # Half of a surrogate pair has no UTF-8, and its backslash escape is the JSON for it.
    return f"{text}\n".encode(errors="backslashreplace")


def _append(file: IO[bytes], line: bytes, name: Path | str, advice: str = "") -> None:
    with _naming(name, advice):
        while line:
            line = line[file.write(line) :]
        file.flush()


@contextmanager
def _naming(name: Path | str, advice: str) -> Iterator[None]:
    """A failed write does not say which file it was."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise OSError(f"cannot write {name}: {error.strerror or error}{advice}") from error
