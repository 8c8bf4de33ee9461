"""What the store remembers of runs. Settings are kept as plain JSON, so that old records always open."""

import contextlib
from typing import Any, Literal

from pydantic import BaseModel

from tunelathe.errors import DamagedStoreError, InputError, suggestion
from tunelathe.files import canonical_json, sha256
from tunelathe.store.leases import live_holder
from tunelathe.store.registry import find_version, read_log
from tunelathe.store.store import Record, Store

RunStatus = Literal["running", "completed", "refused", "failed", "cancelled", "interrupted"]


class StepRecord(BaseModel):
    stage: str
    name: str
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


class Promotion(BaseModel):
    """A verdict that holds if the registry has the change with this id."""

    change: str
    gate: dict[str, Any]


class RunRecord(Record):
    run: str
    name: str
    status: RunStatus = "running"
    started: str
    finished: str | None = None
    flow_run: str | None = None
    until: str | None = None
    rerun: str | None = None
    recipe: dict[str, Any]
    pins: dict[str, Any]
    engines: list[str]
    steps: list[StepRecord] = []
    begun: dict[str, str] = {}
    """The key of each step that has started, so that `gc` keeps its checkpoints and its result."""
    gate: dict[str, Any] | None = None
    promotion: Promotion | None = None
    """Written just before promoting, since the run may be killed before it can say that it did."""
    notices: list[str] = []
    error: str | None = None

    def step(self, name: str) -> StepRecord:
        finished = {step.name: step for step in self.steps if step.status != "failed"}
        if name not in finished:
            hint = suggestion(name, finished) if finished else "It finished none."
            raise InputError(f"Run {self.run} has no finished step called '{name}'. {hint}")
        return finished[name]


class LatestKeys(Record):
    """The key that each step of one recipe last had. It only explains reruns, so losing a race over it is harmless."""

    keys: dict[str, str] = {}


def latest_keys(store: Store, name: str) -> LatestKeys:
    with contextlib.suppress(DamagedStoreError):
        return store.read(LatestKeys, latest_keys_file(name)) or LatestKeys()
    return LatestKeys()


def latest_keys_file(name: str) -> str:
    return f"recipes/{name}.json"


def run_file(run_id: str) -> str:
    return f"runs/{run_id}.json"


def run_ids(store: Store) -> list[str]:
    """Newest first: an id begins with the time."""
    return [name.removesuffix(".json") for name in reversed(store.backend.names("runs"))]


def recent_runs(store: Store, limit: int) -> list[RunRecord]:
    records = store.read_all(RunRecord, map(run_file, run_ids(store)[:limit]))
    return [_as_it_stands(store, record) for record in records.values()]


def find_run(store: Store, reference: str) -> RunRecord:
    """By `latest`, an id, a start or end of one that fits no other, or a version that it made."""
    if "@" in reference:
        if (made_by := find_version(store, reference)[1].run) is None:
            raise InputError(f"{reference} was imported, so no run made it. See it with `tunelathe show {reference}`.")
        reference = made_by
    ids = run_ids(store)
    if reference == "latest":
        matches = ids[:1]
    else:
        matches = [run_id for run_id in ids if run_id.startswith(reference) or run_id.endswith(reference)]
    if len(matches) > 1:
        raise InputError(f"'{reference}' fits {len(matches)} runs. Give more of the id; `tunelathe runs` lists them.")
    record = store.read(RunRecord, run_file(matches[0])) if matches else None
    if record is None:
        raise InputError(f"There is no run '{reference}' in {store.url}. `tunelathe runs` lists them.")
    return _as_it_stands(store, record)


def gate_step(verdict: dict[str, Any], seconds: float) -> StepRecord:
    key = sha256(canonical_json(verdict))
    return StepRecord(stage="gate", name="gate", key=key, status="ran", seconds=seconds, why="decided on every run")


def settle_promotion(store: Store, record: RunRecord) -> None:
    """Give a run the verdict of a promotion that landed after its record was last written."""
    if (begun := record.promotion) and any(c.id == begun.change for c in read_log(store, record.name).changes):
        record.gate, record.promotion = begun.gate, None
        record.steps.append(gate_step(begun.gate, 0))


def _as_it_stands(store: Store, record: RunRecord) -> RunRecord:
    """A run that was killed could not say so."""
    if record.status == "running" and not live_holder(store, f"run.{record.run}"):
        record = store.read(RunRecord, run_file(record.run)) or record  # it may just have ended
        if record.status == "running":
            record.status = "interrupted"
    settle_promotion(store, record)
    return record
