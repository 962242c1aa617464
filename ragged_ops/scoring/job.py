"""Files of records in, a file of scores out: the job that `ragged-ops score` runs."""

import json
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ragged_ops.scoring.files.source import Source
from ragged_ops.scoring.layouts.fields import Fields
from ragged_ops.scoring.layouts.prompts import REQUEST_COLUMNS
from ragged_ops.scoring.records import Record
from ragged_ops.scoring.running import identity, ranks
from ragged_ops.scoring.running.output import choose_output, refuse_the_folders, require_a_place, write_stream
from ragged_ops.scoring.totals import Totals

if TYPE_CHECKING:
    from ragged_ops.scoring.running.scorer import Scorer


class Job:
    """Scores files into an output that can be resumed. The arguments are the flags of `ragged-ops score`.

    Making a job changes nothing. It refuses all that can be refused without a model, so make it before you load one.
    With no `output`, the records go to standard output.
    """

    total: int | None
    """The number of records in the input, or None for a stream."""
    kept: int
    """How many records of the output were scored by an earlier run."""

    def __init__(
        self,
        files: str | Path | Sequence[str | Path],
        output: str | Path | None = None,
        *,
        overwrite: bool = False,
        resume: bool = False,
        format: str | None = None,
        preset: str | None = None,
        fields: Mapping[str, str] | None = None,
        prompt_template: str | None = None,
        chat: bool = False,
        requests: str | Path | None = None,
        group_by: str | None = None,
        summary: str | Path | None = None,
    ) -> None:
        paths = dict(fields or {})
        self._new_totals = partial(Totals, answer=paths.pop("answer", None), group_by=group_by)
        asked = Source([Path(requests)], columns=REQUEST_COLUMNS) if requests else None
        self._layout = Fields(
            preset, paths, prompt_template=prompt_template, chat=chat, requests=asked.entries() if asked else None
        )
        named = [files] if isinstance(files, str | Path) else files
        self._source = Source(list(map(Path, named)), format, self._layout.columns)
        self._path = output = Path(output) if output else None
        self._summary = summary = Path(summary) if summary else None
        inputs = [*self._source.paths, *(asked.paths if asked else ())]
        if output:
            require_a_place(output, *inputs, may_replace=True)  # `check` knows whether it may be replaced
        self._file = choose_output(output, self._source, overwrite, resume)
        if summary:
            refuse_the_folders(summary, self._source)
            if output and summary.resolve() in (output.resolve(), identity.job_file(output).resolve()):
                raise ValueError(f"the summary {summary} is a file of the output; choose another name")
            is_its_own = resume and output is not None and identity.job_file(output).exists()
            require_a_place(summary, *inputs, may_replace=overwrite or is_its_own)
        (self.total, content), self.kept = self._source.survey(), 0
        self._known: Record = {"input": {"content": content}, "options": self._layout.settings}
        if self._file:
            self._file.check(self._known)

    def run(self, scorer: "Scorer", on_record: Callable[[Record], object] | None = None) -> Totals:
        """Write the output, and return the totals of all of it. `on_record` sees each record once it is written."""
        score = partial(self._layout.apply, partial(scorer.outcomes, watch=scorer.runner.watch(scorer.tokenizer)))
        totals, entries, self.kept = self._new_totals(), self._source.entries(), 0
        if self._file:  # either is a generator, so nothing is written yet
            written = self._file.write(self._describe(scorer), entries, score)
        else:
            written = write_stream(self._path, score(entries))
        with ranks.distributing(scorer), closing(written):
            for record, is_kept in written:
                totals.add(record)
                self.kept += is_kept
                if on_record:
                    on_record(record)
        if self._summary:
            self._summary.write_text(json.dumps(totals.figures(), indent=2) + "\n")
        return totals

    def _describe(self, scorer: "Scorer") -> Record:
        name, own = scorer.runner.backbone.model.name_or_path, scorer.describe()
        labels = {"release": identity.release(), "model_name": name, "input": self._known["input"]}
        return labels | own | {"options": self._known["options"] | own["options"]}
