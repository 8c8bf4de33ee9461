"""One run in progress: which steps are done, which can start, and the record that says so."""

import secrets
import threading
from datetime import UTC, datetime
from typing import Self, cast

from tunelathe.errors import TunelatheError, describe
from tunelathe.pipeline.execute import Request, now
from tunelathe.pipeline.explain import explain
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import Pins, pin
from tunelathe.pipeline.records import LatestKeys, RunRecord, StepRecord, run_file
from tunelathe.pipeline.step import Step
from tunelathe.recipe.model import Recipe
from tunelathe.site.access import Access
from tunelathe.site.model import Site
from tunelathe.store.store import Manifest, Store
from tunelathe.work.base import STAGES, Stage


class Observer:
    """Told what happens in a run, possibly from several threads. This one ignores it all."""

    def activity(self, text: str | None) -> None:
        """Something that is not a step is under way, or no longer is."""

    def step_started(self, stage: str, name: str) -> None: ...

    def step_progress(self, name: str, done: float, total: float, note: str) -> None: ...

    def step_finished(self, record: StepRecord) -> None: ...


def new_run_id() -> str:
    moment = datetime.now(UTC)
    # The fraction of the second comes first in the last part, so that ids sort by time.
    return f"{moment:%Y%m%d-%H%M%S}-{moment.microsecond * 256 // 10**6:02x}{secrets.token_hex(2)}"


class Run:
    def __init__(self, site: Site, store: Store, record: RunRecord, observer: Observer) -> None:
        self.site = site
        self.store = store
        self.record = record
        self.observer = observer
        pins = Pins.model_validate(record.pins)
        self._access = pins.access
        steps = steps_of(Recipe.model_validate(record.recipe), pins)
        self.steps = {step.name: step for step in steps if _rank(step.stage) <= _rank(record.until or STAGES[-1])}
        self._latest_file = f"recipes/{record.name}.json"
        self._latest = store.read(LatestKeys, self._latest_file) or LatestKeys()
        self._why: dict[str, str] = {}
        self._errors: list[BaseException] = []
        self._lock = threading.RLock()
        self.stopping = threading.Event()
        self.cancelled = False

    @classmethod
    def begin(
        cls,
        recipe: Recipe,
        site: Site,
        store: Store,
        observer: Observer,
        *,
        until: Stage | None = None,
        rerun: Stage | None = None,
        access: Access | None = None,
        run_id: str | None = None,
    ) -> Self:
        """Nothing is written until the recipe's sources have all been found."""
        notices: list[str] = []
        pins = pin(recipe, site, access or site.access(), notices, until)
        record = RunRecord(
            run=run_id or new_run_id(),
            name=recipe.name,
            started=now(),
            until=until,
            rerun=rerun,
            recipe=recipe.model_dump(mode="json"),
            pins=pins.model_dump(mode="json"),
            engines=[placed.engine.title for placed in pins.engines],
            notices=notices,
        )
        run = cls(site, store, record, observer)
        run._save()
        return run

    @classmethod
    def resume(cls, run_id: str, site: Site, store: Store) -> Self | None:
        """Another try at a run that was begun before, with the pins that it had then."""
        record = store.read(RunRecord, run_file(run_id))
        if record is None:
            return None
        record.steps = [step for step in record.steps if step.status != "failed"]
        record.status, record.finished, record.error = "running", None, None
        run = cls(site, store, record, Observer())
        run._save()
        return run

    @property
    def id(self) -> str:
        return self.record.run

    def ready(self, stage: Stage | None = None) -> list[Step]:
        """The steps that have not been tried and have all their inputs."""
        with self._lock:
            tried = {step.name: step.status for step in self.record.steps}
        return [
            step
            for step in self.steps.values()
            if stage in (None, step.stage) and step.name not in tried
            if all(tried.get(output.step) in ("ran", "cached") for output in step.reads.values())
        ]

    def request(self, step: Step) -> Request:
        with self._lock:
            inputs, aids = (
                {name: self.record.step(output.step).outputs[output.name] for name, output in outputs.items()}
                for outputs in (step.reads, step.aids)
            )
        rerun = self.record.rerun is not None and _rank(step.stage) >= _rank(self.record.rerun)
        return Request(step.work, inputs, rerun, step.place.machine, self._access, aids)

    def reuse(self, step: Step) -> bool:
        """Take the step's result from the store, if it is there."""
        manifest = self.request(step).stored(self.store)
        if manifest:
            self._add(_step_record(step, manifest, status="cached", seconds=0.0), save=False)
        return manifest is not None

    def reuse_all(self) -> bool:
        """Take from the store whatever can be had without running anything, and say whether that was every step."""
        for stage in STAGES:
            while ready := self.ready(stage):
                if not all([self.reuse(step) for step in ready]):  # noqa: C419 - try each, even after a miss
                    return False
        return True

    def start(self, step: Step) -> str:
        """Returns why the step has to run."""
        request = self.request(step)
        last = self.store.manifest(key) if (key := self._latest.keys.get(step.name)) else None
        why = "asked to rerun" if request.rerun else explain(last.identity if last else None, request.identity)
        self._why[step.name] = why
        self.observer.step_started(step.stage, step.name)
        return why

    def succeed(self, step: Step, manifest: Manifest) -> None:
        why = self._why.get(step.name)
        self._add(_step_record(step, manifest, status="ran", seconds=manifest.seconds, why=why, pool=step.place.pool))

    def fail(self, step: Step, error: BaseException, seconds: float) -> None:
        self._errors.append(error)
        key, why = self.request(step).key, self._why.get(step.name)
        self._add(
            StepRecord(
                stage=step.stage,
                name=step.name,
                key=key,
                pool=step.place.pool,
                status="failed",
                seconds=seconds,
                why=why,
                error=describe(error),
            )
        )

    def stop(self, *, cancel: bool) -> None:
        """Stop waiting for the steps that are on pools. Unless they are cancelled, they carry on."""
        self.cancelled = cancel
        self.stopping.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close the record. A failed engine did not stop the others, but it fails the run now."""
        failure = error or next(iter(self._errors), None)
        if self.record.finished is None:
            self._errors[:0] = [error] if error else []
            try:
                self._finish(failure)
            except (TunelatheError, OSError):
                if failure is None:  # otherwise the first fault is the one to report
                    raise
        if failure is not None and error is None:
            raise failure

    def _finish(self, error: BaseException | None) -> None:
        if error is None:
            self.record.status = "completed"
        elif isinstance(error, Exception):
            self.record.status, self.record.error = "failed", describe(error)
        else:
            self.record.status = "cancelled"
        self.record.finished = now()
        self._save()
        keys = {step.name: step.key for step in self.record.steps if step.status != "failed"}
        self.store.write(self._latest_file, LatestKeys(keys=self._latest.keys | keys))

    def _add(self, step: StepRecord, *, save: bool = True) -> None:
        with self._lock:
            self.record.steps.append(step)
            self.observer.step_finished(step)
            if save:
                self._save()

    def _save(self) -> None:
        with self._lock:
            self.store.write(run_file(self.id), self.record)


def _rank(stage: str) -> int:
    return STAGES.index(cast(Stage, stage))


def _step_record(step: Step, manifest: Manifest, **outcome: object) -> StepRecord:
    stored = manifest.model_dump(include={"key", "metrics", "outputs", "notices"})
    return StepRecord.model_validate(stored | {"stage": step.stage, "name": step.name} | outcome)
