"""One run in progress: which steps are done, which can start, and the record that says so."""

import contextlib
import secrets
import threading
from collections.abc import Iterable
from datetime import UTC, datetime
from typing import Self

from tunelathe.environment import now
from tunelathe.errors import TransientError, TunelatheError, describe
from tunelathe.pipeline.checks import checked_pins
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.explain import why_it_runs
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.observer import Observer
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import (
    LatestKeys,
    RunRecord,
    StepRecord,
    latest_keys,
    latest_keys_file,
    run_file,
    settle_promotion,
)
from tunelathe.pipeline.step import Step
from tunelathe.recipe.model import Recipe
from tunelathe.site.access import Access
from tunelathe.site.model import Site
from tunelathe.store.leases import Lease, apart_from_gc
from tunelathe.store.store import Manifest, Store
from tunelathe.work.base import Stage, comes_by

_MOST_REPAIRS = 4


def new_run_id() -> str:
    moment = datetime.now(UTC)
    # The fraction of the second comes first in the last part, so that ids sort by time.
    return f"{moment:%Y%m%d-%H%M%S}-{moment.microsecond * 256 // 10**6:02x}{secrets.token_hex(2)}"


class Run:
    """Making one writes its record and takes its lease. Leaving it as a context closes both."""

    def __init__(self, site: Site, store: Store, record: RunRecord, observer: Observer) -> None:
        self.site = site
        self.store = store
        self.record = record
        self.observer = observer
        self.recipe, self.pins = Recipe.model_validate(record.recipe), Pins.model_validate(record.pins)
        self.steps = {step.name: step for step in steps_of(self.recipe, self.pins, record.until)}
        self.stopping = threading.Event()
        self.cancelled = False
        self.errors: list[BaseException] = []
        self._latest = latest_keys(store, record.name)
        self._why: dict[str, str] = {}
        self._repairs = 0
        self._lock = threading.RLock()
        self._lease = Lease(store, f"run.{record.run}")
        store.mark_format()
        self._lease.take()
        try:
            self.save()
        except BaseException:
            self._lease.release()
            raise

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
        """Nothing is written until the recipe has passed its checks."""
        notices: list[str] = []
        pins = checked_pins(recipe, site, store, access or site.access(), notices, until)
        record = RunRecord(
            run=run_id or new_run_id(),
            name=recipe.name,
            started=now(),
            until=until,
            rerun=rerun,
            recipe=recipe.model_copy(update={"train": recipe.train.resolved()}).model_dump(mode="json"),
            pins=pins.model_dump(mode="json"),
            engines=[placed.engine.title for placed in pins.engines],
            notices=notices,
        )
        return cls(site, store, record, observer)

    @classmethod
    def resume(cls, run_id: str, site: Site, store: Store) -> Self | None:
        """Another try at a run that was begun before, with the pins that it had then."""
        record = store.read(RunRecord, run_file(run_id))
        if record is None:
            return None
        record.steps = [step for step in record.steps if step.status != "failed"]
        settle_promotion(store, record)
        record.status, record.finished, record.error = "running", None, None
        return cls(site, store, record, Observer())

    @property
    def id(self) -> str:
        return self.record.run

    def ready(self, last: Stage | None = None) -> list[Step]:
        """The steps, up to that stage, that have not been tried and have all their inputs."""
        with self._lock:
            tried = {step.name: step.status for step in self.record.steps}
        return [
            step
            for step in self.steps.values()
            if comes_by(step.stage, last) and step.name not in tried
            if all(tried.get(output.step) in ("ran", "cached") for output in step.reads.values())
        ]

    def request(self, step: Step) -> Request:
        with self._lock:
            inputs, aids = (
                {name: self.record.step(output.step).outputs[output.name] for name, output in outputs.items()}
                for outputs in (step.reads, step.aids)
            )
        rerun = self.record.rerun is not None and comes_by(self.record.rerun, step.stage)
        return Request(step.work, inputs | step.given, rerun, step.place.machine, self.pins.access, aids, self.id)

    def reuse(self, last: Stage | None = None, under_way: Iterable[Step] = ()) -> bool:
        """Take from the store whatever can be had up to that stage, and say whether that left nothing to run."""
        missed = {step.name for step in under_way}
        if any(step.name not in missed for step in self.ready(last)):
            with apart_from_gc(self.store):
                while ready := [step for step in self.ready(last) if step.name not in missed]:
                    for step in ready:
                        if manifest := self.request(step).stored(self.store):
                            self.add(self._step_record(step, manifest), save=False)
                        else:
                            missed.add(step.name)
                self.save()
        return not missed

    def start(self, step: Step) -> str:
        """Returns why the step has to run."""
        request = self.request(step)
        with self._lock:
            self._why[step.name] = why_it_runs(self.store, self._latest.keys.get(step.name), request)
            self.record.begun[step.name] = request.key
            self.save()
        self.observer.step_started(step.stage, step.name)
        return self._why[step.name]

    def succeed(self, step: Step, manifest: Manifest) -> None:
        self.add(self._step_record(step, manifest))

    def fail(self, step: Step, error: BaseException, seconds: float) -> None:
        if not step.optional or isinstance(error, TransientError):
            self.errors.append(error)
        facts = {"key": self.record.begun.get(step.name, ""), "why": self._why.get(step.name), "pool": step.place.pool}
        failure = {"stage": step.stage, "name": step.name, "status": "failed", "seconds": seconds}
        self.add(StepRecord.model_validate(facts | failure | {"error": describe(error)}))

    def forget_damaged(self, reader: Step) -> bool:
        """Undo the steps whose files `reader` found damaged, and all that followed, so that they are done again."""
        with self._lock:
            sources = {output.step for output in (reader.reads | reader.aids).values()}
            lost = {
                step.name for step in self.record.steps if step.name in sources and not self.store.finished(step.key)
            }
            if not lost or self._repairs == _MOST_REPAIRS:
                return False
            self._repairs += 1
            self.record.notices += [f"Stored files of '{name}' were damaged, and were made again." for name in lost]
            for step in self.steps.values():
                if any(output.step in lost for output in step.reads.values()):
                    lost.add(step.name)
            self.record.steps = [step for step in self.record.steps if step.name not in lost]
            self._why = {name: why for name, why in self._why.items() if name not in lost}
        return True

    def add(self, step: StepRecord, *, save: bool = True) -> None:
        with self._lock:
            self.record.steps.append(step)
            self.observer.step_finished(step)
            if save:
                self.save()

    def stop(self, *, cancel: bool) -> None:
        """Stop waiting for the steps that are on pools. Unless they are cancelled, they carry on."""
        self.cancelled = cancel
        self.stopping.set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        """Close the record. A failed engine did not stop the others, but it fails the run now."""
        failure = error or next(iter(self.errors), None)
        if self.record.finished is None:
            self.errors[:0] = [error] if error else []
            try:
                self._finish(failure)
            except (TunelatheError, OSError):
                if failure is None:  # otherwise the first fault is the one to report
                    raise
            finally:
                self._lease.release()
        if failure is not None and error is None:
            raise failure

    def _finish(self, error: BaseException | None) -> None:
        with contextlib.suppress(TunelatheError, OSError):  # whoever reads the record settles it then
            settle_promotion(self.store, self.record)
        if error is None:
            self.record.status = "refused" if self.record.gate and not self.record.gate["passed"] else "completed"
        elif isinstance(error, Exception):
            self.record.status, self.record.error = "failed", describe(error)
        else:
            self.record.status = "cancelled"
        self.record.finished = now()
        self.save()
        keys = {step.name: step.key for step in self.record.steps if step.status != "failed"}
        self.store.write(latest_keys_file(self.record.name), LatestKeys(keys=self._latest.keys | keys))

    def _step_record(self, step: Step, manifest: Manifest) -> StepRecord:
        """A step that another run finished while this one waited counts as cached."""
        values = manifest.model_dump(include={"key", "metrics", "outputs", "notices"})
        values |= {"stage": step.stage, "name": step.name, "status": "cached", "seconds": 0.0}
        twin = any(other.key == manifest.key for other in self.record.steps)
        if manifest.run == self.id and (step.name in self._why or not twin):
            why = self._why.get(step.name)
            values |= {"status": "ran", "seconds": manifest.seconds, "why": why, "pool": step.place.pool}
        return StepRecord.model_validate(values)

    def save(self) -> None:
        with self._lock:
            self.store.write(run_file(self.id), self.record)
