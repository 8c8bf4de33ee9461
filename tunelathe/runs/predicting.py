"""`predict`: checks where the output goes, makes the steps that reply to a file, and writes the result."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.carry import Added, carry
from tunelathe.data.predictions import REPLIES, stream_rows
from tunelathe.data.questions import source_of
from tunelathe.data.writers import check_suffix
from tunelathe.destinations import local_path, output_file, writing_output
from tunelathe.errors import InputError
from tunelathe.pipeline.run import Observer, Run
from tunelathe.runs.evaluation import Evaluator, account
from tunelathe.store.scratch import scratch_folder
from tunelathe.work.certificate import Certificate
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Predict, ReadRows
from tunelathe.work.step import DATA_FILES

_COLUMNS = ("reply", "tool_calls", "cut_off", "truncated", "confidence", "deferred")
"""What is added, in this order. A column that no row needs is left out."""


def checked_output(data: str | os.PathLike[str], output: str | os.PathLike[str]) -> Path:
    """The file to write, once it is known that it may be written."""
    target = local_path(output)
    check_suffix(target)
    if target.resolve() == Path(data).expanduser().resolve():
        raise InputError(f"{output} is the file that is read. Give the output another name.")
    return output_file(target, "predict")


def begin_predicting(evaluator: Evaluator, observer: Observer) -> Run:
    (model,) = evaluator.models
    steps = [*evaluator.reading(with_answers=False), *model.respondent.fetching(), evaluator.asking(model, Predict)]
    return evaluator.begin("predict", steps, observer)


def write_predictions(evaluator: Evaluator, run: Run, output: Path) -> dict[str, Any]:
    """Write the table that was read, from the store's copy of it, with the replies."""
    replied = run.record.done[evaluator.models[0].respondent.step_id("replies")]
    (reading,) = (step.work for step in run.steps.values() if isinstance(step.work, ReadRows))
    certificate = (evaluator.models[0].defaults or Defaults()).certificate
    with scratch_folder() as scratch:
        files = run.store.blobs.get_folder(run.record.digest(DATA_FILES), scratch / "files")
        replies = run.store.blobs.get_folder(replied.outputs["replies"], scratch / "replies") / REPLIES
        source, paths = source_of(reading, files)
        with writing_output(output, "predict") as partial:
            carry(paths, source, _added(replies, replied.metrics["rows"], certificate), partial, output.suffix.lower())
    return {"rows": replied.metrics["rows"], "output": str(output)} | account(run)


def _added(replies: Path, count: int, certificate: Certificate | None) -> Added:
    needed = {"reply"} | {name for row in stream_rows(replies) for name, cell in _cells(row).items() if cell}
    needed |= {"confidence", "deferred"} if certificate else set()

    def rows() -> Iterator[dict[str, Any]]:
        for row in stream_rows(replies):
            cells = _cells(row) | (_judged(row, certificate) if certificate else {})
            yield {name: cell for name, cell in cells.items() if name in needed}

    names = [name for name in _COLUMNS if name in needed]
    return Added(names, rows, count, absent=[name for name in _COLUMNS if name not in needed])


def _cells(replied: dict[str, Any]) -> dict[str, Any]:
    """The added cells of one row, from its line of the step's replies."""
    calls = {"tool_calls": replied["tool_calls"]} if "tool_calls" in replied else {}
    marks = {"cut_off": "is_cut" in replied, "truncated": "is_truncated" in replied}
    return {"reply": replied["reply"], **calls} | (dict.fromkeys(marks) if replied["reply"] is None else marks)


def _judged(replied: dict[str, Any], certificate: Certificate) -> dict[str, Any]:
    confidence = certificate.confidence(replied.get("evidence"), is_whole="is_cut" not in replied)
    return {"confidence": confidence and round(confidence, 4), "deferred": certificate.defers(confidence)}
