"""What the store remembers of runs. Settings are kept as plain JSON, so that old records always open."""

import functools
import itertools
import json
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, model_validator

from tunelathe.data.predictions import PREDICTIONS
from tunelathe.environment import now
from tunelathe.errors import InputError, describe, suggestion
from tunelathe.files import canonical_json, sha256
from tunelathe.metrics.prediction import Prediction
from tunelathe.model_kinds import ModelKind, kind_of
from tunelathe.pipeline.execute import log_file
from tunelathe.pipeline.format_1 import TrainedRows, upgraded_record
from tunelathe.pipeline.verdict import Verdict
from tunelathe.privacy import outline
from tunelathe.recipe.load import recipe_names_in
from tunelathe.recipe.model import Recipe
from tunelathe.store.leases import live_holder
from tunelathe.store.registry import find_in_history, read_log
from tunelathe.store.store import Record, Store
from tunelathe.store.version import Version
from tunelathe.work.step import DATA_FILES, GATE, SPLIT, TOKENIZE, Output, Role, StepId, Subject

RunStatus = Literal["running", "completed", "refused", "failed", "cancelled", "interrupted"]
EVALUATIONS = "evaluations"
"""Where `evaluate`, `compare` and `predict` keep their records, apart from the history of runs."""
_RECORDS_AT_ONCE = 64
_RECENT_RUNS = 10
LATEST = "latest"


class StepRecord(BaseModel):
    stage: str
    name: str
    subject: Subject
    role: Role
    variant: str = ""
    key: str
    status: Literal["ran", "cached", "failed"]
    seconds: float
    pool: str | None = None
    why: str | None = None
    """What changed since this recipe last ran the step."""
    metrics: dict[str, Any] = {}
    outputs: dict[str, str] = {}
    notices: list[str] = []
    error: str | None = None

    @property
    def id(self) -> StepId:
        return StepId(self.subject, self.role, self.variant)

    @classmethod
    def of(cls, step: StepId, **facts: Any) -> "StepRecord":
        return cls(name=step.name, **vars(step), **facts)


class Promotion(BaseModel):
    """A verdict that holds if the registry has the change with this id."""

    change: str
    gate: Verdict


class RunRecord(Record):
    run: str
    name: str
    is_evaluation: bool = False
    """Whether it only asks models that exist. It then has no recipe."""
    status: RunStatus = "running"
    started: str = Field(default_factory=now)
    finished: str | None = None
    flow_run: str | None = None
    flow_run_name: str | None = None
    rejected: bool = False
    """Whether its input was refused before any step began. It then has no pins, and may have no recipe."""
    until: str | None = None
    rerun: str | None = None
    recipe: dict[str, Any] = {}
    recipe_file: str | None = None
    overrides: list[str] = []
    """What its caller changed of the recipe, each as `--set` takes it."""
    is_named: bool = False
    """Whether its recipe gave the name, rather than taking the default."""
    unset_train_keys: list[str] = []
    """Those that its recipe left to their defaults, which `recipe` has written out."""
    started_in: str | None = None
    """The working folder of the command that started it."""
    pins: dict[str, Any] = {}
    engines: list[str] = []
    steps: list[StepRecord] = []
    begun: dict[str, str] = {}
    """The key of each step that has started, so that `gc` keeps its checkpoints and its result."""
    gate: Verdict | None = None
    promotion: Promotion | None = None
    """Written just before promoting, since the run may be killed before it can say that it did."""
    notices: list[str] = []
    error: str | None = None
    outline: str | None = None
    """What may be sent of the error."""
    erased: list[str] = []
    """The digests of the outputs that `forget` took from it."""
    learned_forgotten_rows: bool = False

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, values: Any) -> Any:
        return upgraded_record(values) if isinstance(values, dict) else values

    @property
    def kind(self) -> ModelKind:
        return kind_of(self.recipe.get("train", {}).get("objective", "sft"))

    @property
    def share_left_out(self) -> float | None:
        """The share of the held-out rows that tokenizing left out, if that is known."""
        rows = self.metrics(TOKENIZE)
        lost: int | None = rows.get("eval_rows_left_out")
        return lost and lost / (lost + rows["eval_rows"])

    def note_recipe(self, recipe: Recipe) -> None:
        self.name = recipe.name
        self.recipe = recipe.model_dump(mode="json")
        self.recipe_file = recipe.file
        self.is_named = recipe.is_named
        written = recipe.train.model_dump(exclude_unset=True, exclude_none=True)
        self.unset_train_keys = [] if recipe.search else [key for key in self.recipe["train"] if key not in written]

    def note_overrides(self, overrides: Mapping[str, Any]) -> None:
        self.overrides = [f"{key}={json.dumps(value, default=str)}" for key, value in overrides.items()]

    def note_failure(self, error: BaseException) -> None:
        self.status = "failed"
        self.error = describe(error)
        self.outline = outline(error)

    @property
    def done(self) -> dict[StepId, StepRecord]:
        """The steps that ran or were cached."""
        return {step.id: step for step in self.steps if step.status != "failed"}

    @property
    def chosen(self) -> dict[StepId, str]:
        return {step.id: step.metrics["chosen"] for step in self.done.values() if step.role == "choice"}

    def digest(self, output: Output) -> str:
        return self.done[output.step].outputs[output.name]

    def metrics(self, step: StepId) -> dict[str, Any]:
        return self.done[step].metrics if step in self.done else {}

    def named(self, name: str) -> StepRecord:
        """The step that a user has named."""
        steps = {step.name: step for step in self.done.values()}
        if name not in steps:
            hint = suggestion(name, steps) if steps else "It finished none."
            raise InputError(f"Run {self.run} has no finished step called '{name}'. {hint}")
        return steps[name]


class LatestKeys(Record):
    """The key that each step of one recipe last had. It only explains reruns, so losing a race over it is harmless."""

    keys: dict[str, str] = {}


def latest_keys(store: Store, name: str) -> LatestKeys:
    return store.read_if_whole(LatestKeys, latest_keys_file(name)) or LatestKeys()


def latest_keys_file(name: str) -> str:
    return f"recipes/{name}.json"


def run_file(run_id: str) -> str:
    return f"runs/{run_id}.json"


def record_file(record: RunRecord) -> str:
    return f"{EVALUATIONS}/{record.run}.json" if record.is_evaluation else run_file(record.run)


def run_ids(store: Store) -> list[str]:
    """The ids of all runs, newest first: an id begins with the time."""
    return [name.removesuffix(".json") for name in reversed(store.storage.names("runs"))]


def recent_runs(store: Store, limit: int) -> list[RunRecord]:
    records = store.read_all(RunRecord, map(run_file, run_ids(store)[:limit]))
    return [_as_it_stands(store, record) for record in records.values()]


def find_run(store: Store, reference: str) -> RunRecord:
    """The run that a user means: `latest`, `latest:NAME`, an end of an id, a flow run, or a version that it made."""
    if "@" in reference:
        if (maker := find_in_history(store, reference)[1].run) is None:
            raise InputError(f"{reference} was imported, so no run made it. See it with `tunelathe show {reference}`.")
        reference = maker
    ids = run_ids(store)
    matches = [run_id for run_id in ids if run_id.startswith(reference) or run_id.endswith(reference)]
    if len(matches) > 1:
        raise InputError(f"'{reference}' fits {len(matches)} runs. Give more of the id; `tunelathe runs` lists them.")
    word, _, name = reference.partition(":")
    if word == LATEST:
        record = _latest(store, ids, name)
    else:
        record = store.read(RunRecord, run_file(matches[0])) if matches else _by_flow_run(store, ids, reference)
    if record is None:
        what = "of this folder's recipe" if reference == LATEST and recipe_names_in(Path.cwd()) else f"'{reference}'"
        raise InputError(f"There is no run {what} in {store.url}. `tunelathe runs` lists them.")
    return _as_it_stands(store, record)


def _latest(store: Store, ids: list[str], name: str) -> RunRecord | None:
    """The newest run of the recipe with that name, or without a name of the one recipe that can be meant.

    That is this folder's, or else the one that was run from here, or else the only one that the store has run lately.
    """
    stored = (store.read(RunRecord, run_file(run_id)) for run_id in ids)
    records = (record for record in stored if record and not record.rejected)
    if name:
        return next((record for record in records if record.name == name), None)
    folder = Path.cwd()
    names = recipe_names_in(folder)
    recent = list(itertools.islice(records, _RECENT_RUNS))
    meant = [record for record in recent if record.name in names]
    meant = meant or [record for record in recent if record.started_in == str(folder)]
    if names and not meant:
        return next((record for record in records if record.name in names), None)
    newest = {record.name: record for record in reversed(meant or recent)}
    if len(newest) > 1:
        choices = ", ".join(f"{LATEST}:{each}" for each in sorted(newest))
        raise InputError(f"'latest' could be a run of several recipes. Give one of these in its place: {choices}.")
    return next(iter(newest.values()), None)


def _by_flow_run(store: Store, ids: list[str], reference: str) -> RunRecord | None:
    """The newest run whose flow run has that id or name in Prefect."""
    with ThreadPoolExecutor(8) as pool:
        for start in range(0, len(ids), _RECORDS_AT_ONCE):
            files = map(run_file, ids[start : start + _RECORDS_AT_ONCE])
            for record in pool.map(functools.partial(store.read_if_whole, RunRecord), files):
                if record and reference in (record.flow_run, record.flow_run_name):
                    return record
    return None


def made_by(store: Store, version: Version) -> RunRecord | None:
    """The record of the run that made a version, unless it was imported or the record is damaged."""
    return store.read_if_whole(RunRecord, run_file(version.run)) if version.run else None


def predictions_of(store: Store, step: StepRecord | None) -> list[Prediction]:
    if step is None or "predictions" not in step.outputs:
        return []
    lines = store.blobs.read_file(step.outputs["predictions"], PREDICTIONS).splitlines()
    return [Prediction.model_validate(json.loads(line)) for line in lines]


def trained_rows(store: Store, record: RunRecord) -> TrainedRows:
    folders = record.done[TOKENIZE].outputs | {"files": record.digest(DATA_FILES)}
    folders |= record.done[SPLIT].outputs if SPLIT in record.done else {}
    return TrainedRows(store, record.recipe, record.done[TOKENIZE].key, folders, record.metrics(TOKENIZE))


def step_log(store: Store, record: RunRecord, name: str) -> list[str]:
    """The stored output of the last try at a step that a user has named, even one that failed or is under way."""
    return (store.storage.read(log_file(record.begun.get(name) or record.named(name).key)) or b"").decode().splitlines()


def gate_step(verdict: Verdict, seconds: float) -> StepRecord:
    key = sha256(canonical_json(verdict.model_dump()))
    return StepRecord.of(GATE, stage="gate", key=key, status="ran", seconds=seconds, why="decided on every run")


def settle_promotion(store: Store, record: RunRecord) -> None:
    """Give a run the verdict of a promotion that landed after its record was last written."""
    if (begun := record.promotion) and any(c.id == begun.change for c in read_log(store, record.name).changes):
        record.gate, record.promotion = begun.gate, None
        record.steps.append(gate_step(begun.gate, 0))


def _as_it_stands(store: Store, record: RunRecord) -> RunRecord:
    """The record, corrected for a run that was killed and so could not say how it ended."""
    if record.status == "running" and not live_holder(store, f"run.{record.run}"):
        record = store.read(RunRecord, run_file(record.run)) or record  # it may just have ended
        if record.status == "running":
            record.status = "interrupted"
    settle_promotion(store, record)
    return record
