"""Tells whether a candidate is a version that was rolled back, made again from nearly the same data and settings."""

import functools
import math
from collections.abc import Set
from dataclasses import dataclass
from typing import Any

from tunelathe.data.example import Job
from tunelathe.errors import DroppedError
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, made_by, trained_rows
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Train
from tunelathe.store.registry import Change, Log
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.step import BASE_WEIGHTS, TRAINING_ROWS

NEAR_ROWS = 0.05
"""The share of the training rows that may differ."""
_NEAR_SETTING = 0.1
_ONLY_WATCHES = frozenset({"eval_steps"})
_SHAPES_TOKENS = frozenset({"mix", "train_on", "max_length", "too_long"})


@dataclass
class _Training:
    """How a run's model was made."""

    store: Store
    record: RunRecord

    @functools.cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.record.recipe)

    @functools.cached_property
    def rows(self) -> set[int]:
        return self._hashes("training")

    @functools.cached_property
    def all_rows(self) -> set[int]:
        """With the held-out ones, since a row that only changed its job is no new data."""
        return self.rows | self._hashes("held_out")

    @property
    def tokenizing(self) -> object:
        data = self.recipe.data
        drawn = [(source.samples, source.weight) for source in data.train if source.samples or source.weight]
        return self.recipe.model.chat_template, data.model_dump(include=set(_SHAPES_TOKENS)), drawn

    def differing_rows(self, other: "_Training") -> set[int]:
        return (self.rows - other.all_rows) | (other.rows - self.all_rows)

    def has_settings_of(self, other: "_Training") -> bool:
        """Whether both have one base model and nearly the same `train`, as it was written: defaults change."""
        compared = [(self.recipe.train, other.recipe.train)]
        if self.recipe.search and self.recipe.search == other.recipe.search:  # whose winner one row may change
            compared.append((self._first_searched, other._first_searched))
        ignored = (set(self.record.unset_train_keys) & set(other.record.unset_train_keys)) | _ONLY_WATCHES
        is_near = any(_are_near(ours.identity(), theirs.identity(), ignored) for ours, theirs in compared)
        return is_near and self.record.digest(BASE_WEIGHTS) == other.record.digest(BASE_WEIGHTS)

    @property
    def _first_searched(self) -> Train:
        return Pins.model_validate(self.record.pins).candidates[0].train

    def _hashes(self, job: Job) -> set[int]:
        try:
            return {hash(repr(example)) for example in trained_rows(self.store, self.record).examples(job)}
        except DroppedError:  # its rows were erased
            return set()


class Rollbacks:
    """A name's rollbacks, as they bear on one run."""

    def __init__(self, store: Store, log: Log, record: RunRecord) -> None:
        self._store = store
        self._log = log
        self._ours = _Training(store, record)
        self._trainings: dict[int, _Training | None] = {}

    def undone_by(self, candidate: Version) -> Change | None:
        """The last rollback away from this version, or from one made like it: GPUs never write the same bytes."""
        rollbacks = (change for change in reversed(self._log.changes) if change.action == "rollback")
        return next((change for change in rollbacks if self._undoes(candidate, change)), None)

    def _undoes(self, candidate: Version, rollback: Change) -> bool:
        assert rollback.replaced and rollback.alias
        other = self._log.versions[rollback.replaced]
        if candidate.digest == other.digest:
            return True
        if _engine_of(candidate) != _engine_of(other):
            return False
        if candidate.folders["model"] == other.folders.get("model") or candidate.training == other.training:
            return True
        if not self._repeats(self._ours, rollback):
            return False
        current = self._log.aliases[rollback.alias]
        is_overruled = current != rollback.version and self._repeats(self._training_of(current), rollback)
        return not is_overruled  # only a person can have promoted one like it since

    def _repeats(self, ours: _Training | None, rollback: Change) -> bool:
        theirs = self._training_of(rollback.replaced or 0)
        if not (ours and theirs and ours.has_settings_of(theirs)):
            return False
        if ours.record.digest(TRAINING_ROWS) == theirs.record.digest(TRAINING_ROWS):
            return True
        if ours.tokenizing != theirs.tokenizing:
            return False
        differing = ours.differing_rows(theirs)
        if len(differing) > max(1, NEAR_ROWS * len(theirs.rows)):
            return False
        # A few bad rows can spoil a version. Taking most of them out again is a repair, however small it is.
        restored = self._training_of(rollback.version)
        suspects = theirs.differing_rows(restored) if restored and restored.has_settings_of(theirs) else set()
        return len(suspects & differing) <= len(suspects) / 2

    def _training_of(self, number: int) -> _Training | None:
        if number not in self._trainings:
            record = made_by(self._store, self._log.versions[number])
            self._trainings[number] = _Training(self._store, record) if record else None
        return self._trainings[number]


def _are_near(ours: dict[str, Any], theirs: dict[str, Any], ignored: Set[str] = frozenset()) -> bool:
    keys = (ours.keys() | theirs.keys()) - ignored
    return all(_is_near(key, ours.get(key), theirs.get(key)) for key in keys)


def _is_near(key: str, one: Any, other: Any) -> bool:
    if isinstance(one, dict) and isinstance(other, dict):
        return _are_near(one, other)
    if key != "seed" and {type(one), type(other)} <= {int, float}:
        return math.isclose(one, other, rel_tol=_NEAR_SETTING)
    return bool(one == other)


def _engine_of(version: Version) -> object:
    """An engine's settings, less those that change no reply."""
    engine = version.engine_settings
    return engine and engine.identity() | {"drafts": None}
