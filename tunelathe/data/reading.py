"""Settles how each source of a recipe is read, which can depend on its first rows and on the other sources."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tunelathe.data.example import Example, Rejection
from tunelathe.data.fetch import fetched_source
from tunelathe.data.lookalikes import FirstRows, check_prompt, check_system, with_class
from tunelathe.data.mix import is_held_out, prompt_hashes
from tunelathe.data.rows import is_log, looking_at, shaped_rows
from tunelathe.data.shapes import Shaper
from tunelathe.data.splits import OwnSplit, own_split
from tunelathe.data.taught import TaughtAnswers, TaughtShaper, read_answers
from tunelathe.recipe.data import Data, Source, source_name
from tunelathe.recipe.train import Objective

Split = Literal["train", "eval"]


@dataclass
class Reading:
    """One source, ready to be read any number of times."""

    split: Split
    source: Source
    paths: dict[str, Path]
    objective: Objective | None
    own_split: OwnSplit | None
    takes_held_out: bool
    log_system: str | None
    """The system prompt that takes the place of each logged request's."""
    answers: TaughtAnswers | None = None

    def new_shaper(self) -> Shaper:
        return TaughtShaper(self.source, self.answers) if self.source.teacher else Shaper(self.source, self.objective)

    def rows(self, shaper: Shaper, notices: list[str]) -> Iterator[Example | Rejection]:
        rows = shaped_rows(self.paths, self.source.model_copy(update={"system": self.log_system}), shaper, notices)
        if self.own_split is None:
            return rows
        return self.own_split.apply(rows, takes_training=self.split == "train", takes_held_out=self.takes_held_out)


class Readings:
    """`files` comes from `gather`, `limit` caps each source, and `taught` has the teachers' answers."""

    def __init__(
        self, files: Path, data: Data, objective: Objective | None, limit: int | None, taught: Mapping[str, Path] | None
    ) -> None:
        self._files = files
        self._data = data
        self._objective = objective
        self._limit = limit
        self._taught = taught

    def open(self, split: Split, number: int, objective: Objective | None, notices: list[str]) -> Reading:
        reading = self._settled(split, number, objective, notices)
        if reading.source.teacher:  # who was asked with the source as it is written
            reading.answers = read_answers(self._taught[source_name(split, number)]) if self._taught else None
        elif any(map(is_log, reading.paths)) and getattr(self._data, split)[number].system is None:
            reading.log_system = self.shared_system if self._training_systems else reading.log_system
        return reading

    @property
    def shared_system(self) -> str | None:
        """The system prompt that every training row has, request logs aside."""
        return self._training_systems[0] if len(self._training_systems) == 1 else None

    @functools.cached_property
    def _training_systems(self) -> list[str | None]:
        """As many of the training rows' system prompts as show whether they share one."""
        found: list[str | None] = []
        for number in range(len(self._data.train)):
            reading = self._settled("train", number, self._objective, [])
            reading.paths = {name: path for name, path in reading.paths.items() if not is_log(name)}
            for row in reading.rows(reading.new_shaper(), []):
                if isinstance(row, Rejection) or row.system in found:
                    continue
                if not is_held_out(row, prompt_hashes(row)[0], self._data):
                    found.append(row.system)
                if len(found) > 1 or None in found:
                    return found
        return found

    def _settled(self, split: Split, number: int, objective: Objective | None, notices: list[str]) -> Reading:
        data = self._data
        source, paths = fetched_source(self._files, split, number, data.sources(split)[number])
        if self._limit:
            source = source.model_copy(update={"max_samples": min(self._limit, source.max_samples or self._limit)})
        is_only_use = getattr(data, split)[number].system is not None or (split == "train" and len(data.train) == 1)
        with looking_at(paths, source) as rows:
            top = FirstRows(rows, source, with_answers=not source.teacher)
            check_prompt(top)
            check_system(top, has_default=False, is_only_use=is_only_use)
            source = with_class(top, objective, notices)
        with looking_at(paths, source) as rows:
            own = own_split(rows, source)
        return Reading(split, source, paths, objective, own, split == "eval" or not data.eval, source.system)
