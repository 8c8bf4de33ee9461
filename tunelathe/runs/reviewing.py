"""`review`: writes the rows that a run found likeliest to be mislabelled."""

from pathlib import Path
from typing import Any

from tunelathe.data.carry import write_table
from tunelathe.data.predictions import parse_rows
from tunelathe.destinations import writing_output
from tunelathe.errors import InputError
from tunelathe.evaluation.review import SUSPECTS, Suspect
from tunelathe.pipeline.records import RunRecord
from tunelathe.store.store import Store
from tunelathe.work.step import REVIEW


def write_review(store: Store, record: RunRecord, output: Path) -> dict[str, Any]:
    step = record.done.get(REVIEW)
    if step is None:
        raise InputError(
            f"Run {record.run} has not reviewed its rows. That takes a run on labels or tags that reaches the stage "
            "`benchmark`. Run its recipe again, which repeats no other step."
        )
    if not step.outputs:
        raise InputError(f"The answers of run {record.run} are neither labels nor tags, so they cannot be reviewed.")
    suspects = parse_rows(store.blobs.read_file(step.outputs["suspects"], SUSPECTS))
    with writing_output(output, "review") as partial:
        write_table(partial, output.suffix.lower(), lambda: iter(suspects), list(Suspect.model_fields))
    return {"run": record.run, "reviewed_rows": step.metrics["rows"], "rows": len(suspects), "output": str(output)}
