"""One run in progress: which steps are done, which can start, and the record that says so."""

import contextlib
import functools
import threading
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any, Self

from tunelathe.environment import now
from tunelathe.errors import RunCancelledError, TransientError, TunelatheError, describe
from tunelathe.pipeline import records
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.explain import why_it_runs
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, StepRecord
from tunelathe.pipeline.trainings import as_chosen
from tunelathe.progress import Progress
from tunelathe.recipe.model import Recipe
from tunelathe.site.model import Site
from tunelathe.store.leases import Lease, apart_from_gc
from tunelathe.store.store import Manifest, Store
from tunelathe.work.base import is_reached
from tunelathe.work.step import Step, StepId

_MOST_REPAIRS = 4


class Observer:
    """Is told what happens in a run, possibly from several threads. This one ignores it all."""

    def activity(self, text: str | None) -> None:
        """Something that is not a step is under way, or no longer is."""

    def step_started(self, stage: str, name: str) -> None: ...

    def step_progress(self, name: str, event: Progress) -> None: ...

    def step_finished(self, record: StepRecord) -> None: ...


class Run:
    """A run's state. Making one writes its record and takes its lease; leaving it as a context closes both."""

    def __init__(
        self, site: Site, store: Store, record: RunRecord, observer: Observer, steps: list[Step] | None = None
    ) -> None:
        self.site = site
        self.store = store
        self.record = record
        self.observer = observer
        self.pins = Pins.model_validate(record.pins)
        self.steps = {step.id: step for step in steps or self._lay_out()}
        self.stopping = threading.Event()
        self.cancelled = False
        self.is_paused = False
        self.require_wanted: Callable[[], None] = self.raise_if_stopped
        """Is called just before a promotion, and raises if that must not happen."""
        self.errors: list[BaseException] = []
        self._latest = records.latest_keys(store, record.name)
        self._why: dict[StepId, str] = {}
        """Why each step that has started had to run."""
        self._undone: set[StepId] = set()
        """Steps whose inputs a repair took away. Whatever comes of one that was under way no longer counts."""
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

    @property
    def id(self) -> str:
        return self.record.run

    @functools.cached_property
    def recipe(self) -> Recipe:
        return Recipe.model_validate(self.record.recipe)

    def _lay_out(self) -> list[Step]:
        """The steps as the choices so far have them. The record then describes the training that is shipped."""
        record = self.record
        self.recipe, self.pins = as_chosen(self.recipe, self.pins, record.chosen)
        record.recipe, record.pins = self.recipe.model_dump(mode="json"), self.pins.model_dump(mode="json")
        record.engines = [placed.engine.title for placed in self.pins.engines]
        return steps_of(self.recipe, self.pins, record.until, record.chosen)

    def ready(self) -> list[Step]:
        """The untried steps that have all their inputs."""
        with self._lock:
            done, lost = self.record.done, {step.id for step in self.record.steps if step.status == "failed"}
            steps = list(self.steps.values())
        for step in steps:
            if step.sources & lost and not step.chooses:
                lost.add(step.id)
        settled = done.keys() | lost
        return [step for step in steps if step.id not in settled and step.sources <= settled]

    def pools_needed(self) -> list[str]:
        done = self.record.done
        return [step.place.pool for step in self.steps.values() if step.place.pool and step.id not in done]

    def request(self, step: Step) -> Request:
        with self._lock:
            done = self.record.done
        inputs, diagnostics = (
            {name: done[at].outputs[output] for name, (at, output) in outputs.items() if at in done or not step.chooses}
            for outputs in (step.reads, step.diagnostics)
        )
        machine, access = step.place.machine, self.pins.access
        request = Request(step.work, inputs | step.given, False, machine, access, diagnostics, self.id)
        if self.record.rerun is None or not is_reached(self.record.rerun, step.stage):
            return request
        # A search's winner is not trained twice.
        return replace(request, rerun=not (step.after and request.key in {each.key for each in done.values()}))

    def reuse(self, running: Collection[StepId] = ()) -> list[Step]:
        """Take from the store whatever it has, and return the ready steps that are left to run."""
        missed: dict[StepId, Step] = {}

        def unchecked() -> list[Step]:
            return [step for step in self.ready() if step.id not in running and step.id not in missed]

        if unchecked():
            with apart_from_gc(self.store), self._lock:
                while steps := unchecked():
                    for step in steps:
                        if manifest := self.request(step).stored(self.store):
                            self.add(self._step_record(step, manifest), save=False)
                        else:
                            missed[step.id] = step
                            self._undone.discard(step.id)
                self.save()
        return [step for step in self.steps.values() if step.id in missed]

    def start(self, step: Step) -> tuple[Request, str]:
        """Record that a step begins, and return its request and why it has to run."""
        with self._lock:
            request = self.request(step)
            self._why[step.id] = why = why_it_runs(self.store, self._latest.keys.get(step.name), request)
            self.record.begun[step.name] = request.key
            self.save()
        self.observer.step_started(step.stage, step.name)
        return request, why

    def succeed(self, step: Step, manifest: Manifest) -> None:
        with self._lock:
            if step.id not in self._undone:
                self.add(self._step_record(step, manifest))

    def fail(self, step: Step, error: BaseException, seconds: float) -> bool:
        """Record a failure, and say whether it counts."""
        with self._lock:
            if step.id in self._undone:
                return False
            if isinstance(error, TunelatheError):
                error.step_name = step.name
            if not step.optional or isinstance(error, TransientError):
                self.errors.append(error)
            facts = {"key": self.record.begun.get(step.name, ""), "error": describe(error)}
            self.add(StepRecord.of(step.id, stage=step.stage, **facts, **self._attempt(step, "failed", seconds)))
        return True

    def forget_damaged(self, reader: Step) -> bool:
        """Undo the steps whose files `reader` found damaged, and all that followed, so that they are done again."""
        with self._lock:
            if reader.id in self._undone:  # another reader found the same damage
                return True
            request = self.request(reader)
            folders = {*request.inputs.values(), *request.diagnostics.values()}
            makers = [step for step in self.record.steps if folders.intersection(step.outputs.values())]
            lost = {step.id for step in makers if not self.store.finished(step.key)}
            if not lost or self._repairs == _MOST_REPAIRS:
                return False
            self._repairs += 1
            for each in lost:
                self.record.notices.append(f"Stored files of '{each.name}' were damaged, and were made again.")
            for step in self.steps.values():
                if step.sources & lost:
                    lost.add(step.id)
            self._undone |= lost
            self.record.steps = [step for step in self.record.steps if step.id not in lost]
            self._why = {step: why for step, why in self._why.items() if step not in lost}
        return True

    def add(self, step: StepRecord, *, save: bool = True) -> None:
        with self._lock:
            self.record.steps.append(step)
            if step.role == "choice":
                self.steps = {each.id: each for each in self._lay_out()}
            self.observer.step_finished(step)
            if save:
                self.save()

    def stop(self, *, cancel: bool) -> None:
        """Stop waiting for the steps that are on pools. Unless they are cancelled, they carry on."""
        self.cancelled = cancel
        self.stopping.set()

    def raise_if_stopped(self) -> None:
        if self.stopping.is_set():
            raise TunelatheError("The run was stopped.")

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
            records.settle_promotion(self.store, self.record)
        if error is None:
            self.record.status = "refused" if self.record.gate and not self.record.gate.passed else "completed"
        elif isinstance(error, Exception) and not isinstance(error, RunCancelledError):
            self.record.note_failure(error)
        else:
            self.record.status = "interrupted" if self.is_paused else "cancelled"
        self.record.finished = now()
        self.save()
        keys = {step.name: step.key for step in self.record.done.values()}
        self.store.write(records.latest_keys_file(self.record.name), records.LatestKeys(keys=self._latest.keys | keys))

    def _step_record(self, step: Step, manifest: Manifest) -> StepRecord:
        """The record of a finished step. One that another run finished while this one waited counts as cached."""
        facts: dict[str, Any] = manifest.model_dump(include={"key", "metrics", "notices", "outputs"})
        facts |= {"status": "cached", "seconds": 0.0}
        twin = any(other.key == manifest.key for other in self.record.steps)
        if manifest.run == self.id and (step.id in self._why or not twin):
            facts |= self._attempt(step, "ran", manifest.seconds)
        return StepRecord.of(step.id, stage=step.stage, **facts)

    def _attempt(self, step: Step, status: str, seconds: float) -> dict[str, Any]:
        return {"status": status, "seconds": seconds, "why": self._why.get(step.id), "pool": step.place.pool}

    def save(self) -> None:
        with self._lock:
            self.store.write(records.record_file(self.record), self.record)
