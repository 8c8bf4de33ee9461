"""`predict`: checks where the output goes, makes the steps that reply to a file, and writes the result."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.predictions import COLUMNS, REPLIES, stream_rows
from tunelathe.data.writers import check_writable, write_table
from tunelathe.destinations import local_path, output_file
from tunelathe.errors import InputError
from tunelathe.pipeline.run import Observer, Run
from tunelathe.release.evaluation import ROW_COLUMNS, Evaluator, account
from tunelathe.store.scratch import scratch_folder
from tunelathe.work.kinds import Predict


def checked_output(data: str | os.PathLike[str], output: str | os.PathLike[str]) -> Path:
    """The file to write, once it is known that it may be written."""
    target = local_path(output)
    check_writable(target)
    if target.resolve() == Path(data).expanduser().resolve():
        raise InputError(f"{output} is the file that is read. Give the output another name.")
    return output_file(target, "predict")


def begin_predicting(evaluator: Evaluator, observer: Observer) -> Run:
    (model,) = evaluator.models
    steps = [*evaluator.reading(with_answers=False), *model.respondent.fetching(), evaluator.asking(model, Predict)]
    return evaluator.begin("predict", steps, observer)


def write_predictions(evaluator: Evaluator, run: Run, output: Path) -> dict[str, Any]:
    replied = run.record.done[evaluator.models[0].respondent.step_id("replies")]
    with scratch_folder() as scratch:
        columns = run.store.blobs.get_folder(run.record.digest(ROW_COLUMNS), scratch / "columns") / COLUMNS
        replies = run.store.blobs.get_folder(replied.outputs["replies"], scratch / "replies") / REPLIES
        write_table(output, lambda: _joined(columns, replies))
    return {"rows": replied.metrics["rows"], "output": str(output)} | account(run)


def _joined(columns: Path, replies: Path) -> Iterator[dict[str, Any]]:
    """Each row with its reply. A column that is in the way gets `earlier_` before its name."""
    for row, replied in zip(stream_rows(columns), stream_rows(replies), strict=True):
        added = {name: replied[name] for name in ("reply", "tool_calls") if name in replied}
        names = {name: name for name in row}
        for name in added.keys() & row.keys():
            while names[name] in row:
                names[name] = f"earlier_{names[name]}"
        yield {names[name]: value for name, value in row.items()} | added
