"""Reads what earlier releases stored in format 1, so that all other code sees only today's records."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from tunelathe.data.defaults_finder import DefaultsFinder
from tunelathe.data.example import Example, Job
from tunelathe.data.replies import ReplyParser
from tunelathe.data.split import split_rows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.trained_answers import LABELS_FILE, LabelFinder, reply_cap, stored_answers
from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.files import read_json, write_json
from tunelathe.metrics.built_in import METRICS
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Train
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.work.base import Context
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Split
from tunelathe.work.step import BASE, DATA, SHORT_NAMES, TUNED, Role, StepId, Subject

logger = logging.getLogger(__name__)


def upgraded_record(values: dict[str, Any]) -> dict[str, Any]:
    """A run's record, with what the first release left out: its steps' ids, its default rate and its metrics."""
    if not values.get("pins") or "metrics" in values["pins"]:
        return values
    recipe = values["recipe"]
    train = recipe["train"]
    rate = train["learning_rate"] or Train(objective=train["objective"], method=train["method"]).peak_learning_rate
    named = [*recipe["benchmark"]["metrics"], (recipe["gate"] or {}).get("metric")]
    metrics = [name for name in dict.fromkeys(named) if name in METRICS]
    return values | {
        "steps": [step | vars(step_named(step["name"])) for step in values["steps"]],
        "recipe": recipe | {"train": train | {"learning_rate": rate}},
        "unset_train_keys": [] if train["learning_rate"] else ["learning_rate"],
        "pins": values["pins"] | {"metrics": {"quality": {"metrics": metrics}}},
    }


def step_named(name: str) -> StepId:
    for step, short_name in SHORT_NAMES.items():
        if short_name == name:
            return step
    owner, *parts = name.split(":")
    role, _, variant = (parts[-1] if parts else "engine").replace("quality", "scores").partition("-")
    if len(parts) == 2:
        return StepId(Subject("version", owner.removeprefix("v")), cast(Role, role), parts[0])
    subject = {each.name: each for each in (BASE, DATA, TUNED)}.get(owner, Subject("engine", owner))
    return StepId(subject, cast(Role, role), variant)


@dataclass(frozen=True)
class TrainedRows:
    """What a run found in its rows. Whatever an earlier release did not record is found again in its stored files."""

    store: Store
    recipe: dict[str, Any]
    key: str
    folders: Mapping[str, str]
    """The digests of the tokenize step's outputs, of the data's `files`, and of the split step's `rows`."""
    metrics: Mapping[str, Any]

    def defaults(self) -> Defaults:
        defaults = Defaults(**self.metrics.get("defaults") or self._remembered("defaults", self._shared_by_rows))
        if defaults.max_new_tokens is None:
            with contextlib.suppress(DamagedStoreError):  # the version must still open
                defaults.max_new_tokens = self._remembered("reply-caps", self._reply_cap)["tokens"]
        return defaults

    def stop_tokens(self) -> list[str]:
        if "stop_tokens" in self.metrics:
            return list(self.metrics["stop_tokens"])
        with scratch_folder() as scratch:
            return ChatTokenizer(self._fetched("tokenizer", scratch)).stops

    def labels(self) -> dict[str, bool]:
        """The training answers' labels, as `LabelFinder` gives them."""
        if "labels" in self.folders:
            return dict(json.loads(self.store.blobs.read_file(self.folders["labels"], LABELS_FILE)))
        finder = LabelFinder()
        with scratch_folder() as scratch:
            tokenizer = ChatTokenizer(self._fetched("tokenizer", scratch))
            parser = ReplyParser.of(tokenizer)
            for prompt, answer in stored_answers(self._fetched("train", scratch)):
                text = parser.without_stop(tokenizer.decode(answer))
                finder.add(parser.parse_answer(text).content, hash(tuple(prompt)))
                if finder.is_ruled_out:
                    break
        return finder.labels

    def examples(self, job: Job) -> Iterator[Example]:
        """The rows that had a job, less those that tokenizing left out."""
        rejected = json.loads(self.store.blobs.read_file(self.folders["report"], "report.json"))["rejected"]
        left_out = {(row["source"], row["line"]) for row in rejected}
        with scratch_folder() as scratch:
            folder = self._fetched("rows", scratch) if "rows" in self.folders else self._split_again(scratch)
            yield from (row for row in StoredRows(folder).examples(job) if (row.source, row.line) not in left_out)

    def _fetched(self, name: str, scratch: Path) -> Path:
        return self.store.blobs.get_folder(self.folders[name], scratch / name)

    def _remembered(self, what: str, find: Callable[[Path], dict[str, Any]]) -> dict[str, Any]:
        """Something that takes a pass over the rows, which is made once on each machine."""
        file = home() / "cache" / what / self.key
        if not file.exists():
            with scratch_folder() as scratch:
                write_json(file, find(scratch))
        return read_json(file)

    def _reply_cap(self, scratch: Path) -> dict[str, Any]:
        answers = (ids for name in ("train", "eval") for _, ids in stored_answers(self._fetched(name, scratch)))
        return {"tokens": reply_cap(max(map(len, answers), default=0))}

    def _shared_by_rows(self, scratch: Path) -> dict[str, Any]:
        finder = DefaultsFinder()
        for example in self.examples("training"):
            finder.add(example, None)  # that release read no template arguments
        return finder.defaults.model_dump()

    def _split_again(self, scratch: Path) -> Path:
        recipe = Recipe.model_validate(self.recipe)
        work = Split(data=recipe.data, objective=recipe.train.objective)
        try:
            split_rows(work, {"files": self._fetched("files", scratch)}, Context(scratch))
        except InputError as error:
            # The version must still open, so it has the rows before that one.
            logger.warning("Not all training rows of %s could be read again: %s", recipe.name, error)
        return scratch / "rows"
