"""The step that reads and shapes every source, and stores each row with its job. It knows no model."""

import functools
import itertools
from collections.abc import Iterator
from pathlib import Path

from tunelathe.data.example import Example, Job, LoggedRow, PassedOverError, Rejection
from tunelathe.data.fetch import fetched_source
from tunelathe.data.log_files import is_feedback, is_log
from tunelathe.data.lookalikes import settle_columns
from tunelathe.data.mix import hash_prompt
from tunelathe.data.own_split import find_own_split
from tunelathe.data.predictions import write_rows
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.data.rows import shaped_rows
from tunelathe.data.seen import PromptKey, SeenPrompts, example_key
from tunelathe.data.shapes import Shaper
from tunelathe.data.stored_rows import SOURCES, StoredSource, stored_json
from tunelathe.data.taught import TaughtAnswers, TaughtShaper, read_answers
from tunelathe.data.unanswered import PromptShaper
from tunelathe.data.values import shown_json
from tunelathe.data.widening import EARLIER_WIDENING, WIDENING, Widening
from tunelathe.files import files_under
from tunelathe.progress import OnProgress, Progress
from tunelathe.recipe.data import DataSources, SplitName, source_name
from tunelathe.recipe.train import Objective
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Split


def split_rows(work: Split, inputs: Inputs, context: Context, limit: int | None = None) -> Result:
    """Store the rows of the input `files`, at most `limit` of each source.

    A teacher's answers are the input that has its source's name. Without it, a placeholder stands for each.
    """
    folder = context.folder("rows")
    outputs = {"rows": folder}
    widening = Widening(inputs.get(WIDENING)) if work.data.widens else None
    splitter = _Splitter(work, inputs, limit, widening, context.progress)
    accounts = splitter.store(folder, widening)
    if widening:
        knows_answers = all(name in inputs for name in work.data.teachers)
        may_widen = not any(account.has_own_split or account.rows == limit for account in accounts)
        if may_widen and widening.widen(knows_answers=knows_answers):
            # The rows that move need their other columns, which only the sources still have.
            accounts = splitter.store(folder, None)
        outputs[WIDENING] = widening.save(context.folder(WIDENING))
        outputs |= {EARLIER_WIDENING: inputs[WIDENING]} if WIDENING in inputs else {}
    return Result(outputs, {"rows": sum(account.rows for account in accounts)})


class _Overlap:
    """Finds the held-out rows whose prompt a training row has."""

    def __init__(self) -> None:
        self._trained = SeenPrompts()
        self._keys: list[PromptKey] = []
        self._places: list[tuple[StoredSource, int]] = []

    def add(self, example: Example, account: StoredSource) -> None:
        """`example` is the last row that the account has counted."""
        if example.job == "training":
            self._trained.add(example)
        else:
            self._keys.append(example_key(example))
            self._places.append((account, account.rows - 1))

    def note_in_accounts(self) -> None:
        for account, number in itertools.compress(self._places, self._trained.has(self._keys)):
            account.seen_rows.append(number)


class _Reading:
    """One source, with its columns and its own split settled. `files` comes from `gather`, and `limit` caps it."""

    def __init__(
        self,
        files: Path,
        data: DataSources,
        limit: int | None,
        widening: Widening | None,
        split: SplitName,
        number: int,
        objective: Objective | None,
    ) -> None:
        self._data = data
        self._widening = widening
        self._is_eval = split == "eval"
        self._has_only_feedback = all(is_feedback(name) for name in files_under(files / "train") if "/" in name)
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
        notices = self.account.notices
        is_rewarded = objective == "grpo"
        self.source = settle_columns(
            self.paths,
            source,
            "sft" if is_rewarded else objective,
            notices,
            with_answers=not (source.teacher or is_rewarded),
            is_only_use=is_only_use,
        )
        self._own_split = find_own_split(self.paths, self.source)
        self.account.has_own_split = bool(self._own_split and not self._own_split.chosen)

    def rows(self, answers: TaughtAnswers | None, log_system: str | None) -> Iterator[Example | Rejection]:
        """`answers` are its teacher's, and `log_system` takes the place of each logged request's system prompt."""
        account = self.account
        shaper = self._shaper(answers)
        rows = shaped_rows(self.paths, self.source.model_copy(update={"system": log_system}), shaper, account.notices)
        if self._own_split:
            takes_held_out = self._is_eval or not self._data.eval
            rows = self._own_split.apply(rows, takes_training=not self._is_eval, takes_held_out=takes_held_out)
        for row in rows:
            account.rows += 1
            yield self._with_job(row) if isinstance(row, Example) else row
        self._complete_account(shaper)

    def _shaper(self, answers: TaughtAnswers | None) -> Shaper:
        if self.account.has_teacher:
            return TaughtShaper(self.source, answers)
        if self.account.objective == "grpo":
            return PromptShaper(self.source)
        return Shaper(self.source, self.account.objective)

    def may_hold_out(self, example: Example) -> bool:
        """Only a random sample of a log judges, unless its feedback is all that there is, or is named in data.eval."""
        return not example.only_teaches or self._is_eval or self._has_only_feedback

    def _with_job(self, example: Example) -> Example | Rejection:
        if isinstance(example.columns, LoggedRow) and example.columns.traffic and not self.account.traffic:
            self.account.traffic = example.columns.traffic.model_dump()
        example.prompt_hash = hash_prompt(example)
        if not self.may_hold_out(example):
            example.job = "training"
        elif example.only_teaches and example.is_taught:
            return PassedOverError("it is no random sample of the traffic").at(example.source, example.line)
        example.job = example.job or self._job(example.prompt_hash)
        return example

    def _job(self, prompt_hash: int) -> Job:
        """A hash decides, so that equal prompts stay together and new rows move no old one."""
        if self._data.eval:
            return "held_out" if self._is_eval else "training"
        if self._widening:
            return "held_out" if self._widening.holds_out(prompt_hash) else "training"
        return "held_out" if prompt_hash < (self._data.holdout or 0) * 2**64 else "training"

    def _complete_account(self, shaper: Shaper) -> None:
        account = self.account
        account.objective = account.objective or shaper.objective
        account.shapes = list(shaper.shapes)
        split_column = self._own_split and self._own_split.column
        account.unused_columns = [name for name in shaper.unused_columns if name != split_column]
        if account.objective == "grpo":  # a reward gets every column
            account.unused_columns = []
        keys = [f"'{key}' ({name}, line {line})" for key, (name, line) in shaper.unread_keys.items()]
        if keys:
            account.notices.append(f"Inside turns, these are not understood and have no effect: {', '.join(keys)}.")
        if not account.rows and all(map(is_feedback, account.files)):
            account.notices.append(
                f"A request log in data.{account.split} holds no corrected or approved reply yet. "
                "To learn a fallback's answers, name its endpoint as the source's `teacher`."
            )


class _Splitter:
    """Gives each source what it takes from its teacher and from the other sources."""

    def __init__(
        self, work: Split, inputs: Inputs, limit: int | None, widening: Widening | None, progress: OnProgress
    ) -> None:
        self._work = work
        self._inputs = inputs
        self._progress = progress
        self.open = functools.partial(_Reading, inputs["files"], work.data, limit, widening)

    def store(self, folder: Path, counting: Widening | None) -> list[StoredSource]:
        """Write all sources' rows and accounts. `counting` is told of each usable row."""
        accounts: list[StoredSource] = []
        overlap = _Overlap()
        try:
            for split in ("eval", "train"):
                for number in range(len(self._work.data.sources(split))):
                    reading = self.open(split, number, accounts[-1].objective if accounts else self._work.objective)
                    accounts.append(reading.account)
                    rows = self._rows(reading, overlap, counting)
                    write_rows(folder, reading.account.rows_file, map(stored_json, rows))
            overlap.note_in_accounts()
        finally:  # so that the rows before an error can be read
            write_rows(folder, SOURCES, map(vars, accounts))
        return accounts

    def _rows(self, reading: _Reading, overlap: _Overlap, counting: Widening | None) -> Iterator[Example | Rejection]:
        account = reading.account
        taught = self._inputs.get(source_name(account.split, account.number))
        for row in reading.rows(read_answers(taught) if taught else None, self._log_system(reading)):
            if isinstance(row, Example):
                is_scored = row.job == "held_out" or self._work.validation or account.objective == "grpo"
                row.columns = shown_json(row.columns) if is_scored else {}
                if account.split == "eval" and row.messages and row.system is None:
                    account.system = self._shared_system
                if not row.is_unanswered:
                    overlap.add(row, account)
                    if counting and reading.may_hold_out(row):
                        counting.add(row)
            if account.rows % 1000 == 0:
                self._progress(Progress(done=account.rows, unit="row"))
            yield row

    def _log_system(self, reading: _Reading) -> str | None:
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
