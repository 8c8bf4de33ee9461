"""Calls a stage's function directly, with no store and no Prefect."""

import pkgutil
import tempfile
from pathlib import Path

from tunelathe.work.base import Context


def run_stage(work, inputs, parent):
    """Returns the result and the notices."""
    context = Context(Path(tempfile.mkdtemp(dir=parent)))
    return pkgutil.resolve_name(work.function)(work, inputs, context), context.notices
