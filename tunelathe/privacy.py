"""The rule for what may leave the store unasked, in an export, a message or MLflow.

Figures, settings and the names of files may. Of the rows, only a version's defaults may, and the labels and JSON keys
that many different rows share. An error that may quote a row leaves as its outline.
"""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from tunelathe.errors import TunelatheError, describe

FEWEST_SHARING_ROWS = 5
"""How many rows with different prompts must have a label or a key before it is none's own."""

_ROW = re.compile(r"[\w./-]+\.(?:jsonl?|ndjson|[ct]sv|xlsx|parquet|arrow|txt|md|py|gz), line \d+", re.I)


@contextmanager
def handling_rows() -> Iterator[None]:
    """Mark the errors of code that has rows at hand, whether or not each one quotes any."""
    try:
        yield
    except TunelatheError as error:
        error.may_quote_rows = True
        raise


def outline(error: BaseException) -> str:
    """What may be sent of an error. One that is not ours could hold anything, unless it is the system's."""
    if isinstance(error, TunelatheError) and error.may_quote_rows:
        row = _ROW.search(str(error))
        what = f"An error at {row[0]}" if row else "An error"
    elif isinstance(error, TunelatheError) or (isinstance(error, OSError) and error.errno):
        return describe(error)
    else:
        what = type(error).__name__
    step = f" in the step '{error.step_name}'" if isinstance(error, TunelatheError) and error.step_name else ""
    return f"{what}{step}. Its text may quote a row, so it is not sent. `tunelathe show RUN` has it."
