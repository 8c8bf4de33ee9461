"""The step that reads and shapes every source, and stores each row with its job. It knows no model."""

import functools
from collections.abc import Iterator

from tunelathe.data.example import Example, Rejection
from tunelathe.data.feedback import is_log
from tunelathe.data.predictions import write_rows
from tunelathe.data.reading import Reading
from tunelathe.data.stored_rows import SOURCES, StoredSource, stored_json
from tunelathe.data.taught import read_answers
from tunelathe.data.values import shown_json
from tunelathe.progress import OnProgress, Progress
from tunelathe.recipe.data import source_name
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Split


def split_rows(work: Split, inputs: Inputs, context: Context, limit: int | None = None) -> Result:
    """Store the rows of the input `files`, at most `limit` of each source.

    A teacher's answers are the input that has its source's name. Without it, a placeholder stands for each.
    """
    folder = context.folder("rows")
    splitter = _Splitter(work, inputs, limit, context.progress)
    accounts: list[StoredSource] = []
    try:
        for split in ("eval", "train"):
            for number in range(len(work.data.sources(split))):
                reading = splitter.open(split, number, accounts[-1].objective if accounts else work.objective)
                accounts.append(reading.account)
                write_rows(folder, reading.account.rows_file, map(stored_json, splitter.rows(reading)))
    finally:  # so that the rows before an error can be read
        write_rows(folder, SOURCES, map(vars, accounts))
    return Result({"rows": folder}, {"rows": sum(account.rows for account in accounts)})


class _Splitter:
    """Gives each source what it takes from its teacher and from the other sources."""

    def __init__(self, work: Split, inputs: Inputs, limit: int | None, progress: OnProgress) -> None:
        self._work = work
        self._inputs = inputs
        self._progress = progress
        self.open = functools.partial(Reading, inputs["files"], work.data, limit)

    def rows(self, reading: Reading) -> Iterator[Example | Rejection]:
        account = reading.account
        taught = self._inputs.get(source_name(account.split, account.number))
        for row in reading.rows(read_answers(taught) if taught else None, self._log_system(reading)):
            if isinstance(row, Example):
                is_scored = row.job == "held_out" or self._work.validation
                row.columns = shown_json(row.columns) if is_scored else {}
                if account.split == "eval" and row.messages and row.system is None:
                    account.system = self._shared_system
            if account.rows % 1000 == 0:
                self._progress(Progress(done=account.rows, unit="row"))
            yield row

    def _log_system(self, reading: Reading) -> str | None:
        """The system prompt for a source's logged requests. A teacher was asked with the source as it is written."""
        is_settled = reading.source.teacher or reading.has_own_system
        if is_settled or not any(map(is_log, reading.paths)) or not self._training_systems:
            return reading.source.system
        return self._shared_system

    @property
    def _shared_system(self) -> str | None:
        """The system prompt that every training row has, request logs aside."""
        return self._training_systems[0] if len(self._training_systems) == 1 else None

    @functools.cached_property
    def _training_systems(self) -> list[str | None]:
        """As many of the training rows' system prompts as show whether they share one."""
        found: list[str | None] = []
        for number in range(len(self._work.data.train)):
            reading = self.open("train", number, self._work.objective)
            reading.paths = {name: path for name, path in reading.paths.items() if not is_log(name)}
            for row in reading.rows(None, None):
                if isinstance(row, Example) and row.job == "training" and row.system not in found:
                    found.append(row.system)
                if len(found) > 1 or None in found:
                    return found
        return found
