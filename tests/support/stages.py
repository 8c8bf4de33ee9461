"""Calls a stage's function directly, with no store and no Prefect."""

import pkgutil
import tempfile
from pathlib import Path

from tunelathe.work.base import Context
from tunelathe.work.kinds import Split


def run_stage(work, inputs, parent):
    """Returns the result and the notices."""
    context = Context(Path(tempfile.mkdtemp(dir=parent)))
    return pkgutil.resolve_name(work.function)(work, inputs, context), context.notices


def split_and_tokenize(work, files, tokenizer, parent):
    """Runs a `Tokenize` on fetched files, after the split step that it reads."""
    split = Split(data=work.data, objective=work.objective, validation=work.validation)
    rows = run_stage(split, {"files": files}, parent)[0].outputs
    return run_stage(work, rows | {"tokenizer": tokenizer}, parent)
