"""Reads one source of a recipe into examples that have their jobs, and keeps its account."""

from collections.abc import Iterator
from pathlib import Path

from tunelathe.data.example import Example, Job, Rejection
from tunelathe.data.feedback import is_feedback
from tunelathe.data.fetch import fetched_source
from tunelathe.data.lookalikes import settle_columns
from tunelathe.data.mix import hash_prompt
from tunelathe.data.own_split import find_own_split
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.data.rows import shaped_rows
from tunelathe.data.shapes import Shaper
from tunelathe.data.stored_rows import StoredSource
from tunelathe.data.taught import TaughtAnswers, TaughtShaper
from tunelathe.recipe.data import DataSources, SplitName
from tunelathe.recipe.train import Objective


class Reading:
    """One source, with its columns and its own split settled. `files` comes from `gather`, and `limit` caps it."""

    def __init__(
        self,
        files: Path,
        data: DataSources,
        limit: int | None,
        split: SplitName,
        number: int,
        objective: Objective | None,
    ) -> None:
        self._data = data
        self._is_eval = split == "eval"
        source, self.paths = fetched_source(files, split, number, data.sources(split)[number])
        if limit:
            source = source.model_copy(update={"max_samples": min(limit, source.max_samples or limit)})
        names = [name.removesuffix(SAVED_SUFFIX) for name in self.paths]
        self.account = StoredSource(
            split, number, names, source.samples, source.weight, bool(source.teacher), objective
        )
        """It is complete once the rows have been read."""
        self.has_own_system = getattr(data, split)[number].system is not None
        is_only_use = self.has_own_system or (split == "train" and len(data.train) == 1)
        self.source = settle_columns(
            self.paths,
            source,
            objective,
            self.account.notices,
            with_answers=not source.teacher,
            is_only_use=is_only_use,
        )
        self._own_split = find_own_split(self.paths, self.source)

    def rows(self, answers: TaughtAnswers | None, log_system: str | None) -> Iterator[Example | Rejection]:
        """`answers` are its teacher's, and `log_system` takes the place of each logged request's system prompt."""
        account = self.account
        shaper = TaughtShaper(self.source, answers) if account.has_teacher else Shaper(self.source, account.objective)
        rows = shaped_rows(self.paths, self.source.model_copy(update={"system": log_system}), shaper, account.notices)
        if self._own_split:
            takes_held_out = self._is_eval or not self._data.eval
            rows = self._own_split.apply(rows, takes_training=not self._is_eval, takes_held_out=takes_held_out)
        for row in rows:
            account.rows += 1
            if isinstance(row, Example):
                row.prompt_hash = hash_prompt(row)
                row.job = row.job or self._job(row.prompt_hash)
            yield row
        self._complete_account(shaper)

    def _job(self, prompt_hash: int) -> Job:
        """A hash decides, so that equal prompts stay together and new rows move no old one."""
        if self._data.eval:
            return "held_out" if self._is_eval else "training"
        return "held_out" if prompt_hash < self._data.holdout * 2**64 else "training"

    def _complete_account(self, shaper: Shaper) -> None:
        account = self.account
        account.objective = shaper.objective
        account.shapes = list(shaper.shapes)
        split_column = self._own_split and self._own_split.column
        account.unused_columns = [name for name in shaper.unused_columns if name != split_column]
        keys = [f"'{key}' ({name}, line {line})" for key, (name, line) in shaper.unread_keys.items()]
        if keys:
            account.notices.append(f"Inside turns, these are not understood and have no effect: {', '.join(keys)}.")
        if not account.rows and all(map(is_feedback, account.files)):
            account.notices.append(f"A request log in data.{account.split} holds no corrected or approved reply yet.")
