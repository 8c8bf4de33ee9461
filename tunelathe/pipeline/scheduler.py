"""Starts each step of a run as soon as its inputs are ready: those on pools side by side, those here one at a time."""

import contextvars
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol

from tunelathe.errors import DamagedStoreError
from tunelathe.pipeline.run import Run
from tunelathe.work.base import STAGES
from tunelathe.work.step import Step, StepId


class Runner(Protocol):
    """What does a run's work once it is due. Prefect's tasks are one."""

    def perform(self, step: Step) -> None:
        """Do a step, from `Run.start` to `Run.succeed`."""

    def judge(self) -> None:
        """Apply the gate."""

    def is_being_cancelled(self) -> bool:
        """Whether a signal means that the run is cancelled, rather than killed and about to be tried again."""


class Scheduler:
    def __init__(self, run: Run, runner: Runner) -> None:
        self._run, self._runner = run, runner
        self._threads = ThreadPoolExecutor(len(run.steps))
        self._changed = threading.Condition()
        self._running: dict[StepId, Step] = {}
        self._fatal: BaseException | None = None

    def run_all(self) -> None:
        """Return when no step is left. Those on this machine run in the caller's thread, where signals reach them."""
        with self._threads:
            try:
                while step := self._next_here():
                    self._attempt(step)
                    with self._changed:
                        del self._running[step.id]
            except BaseException as error:
                is_cancelled = isinstance(error, Exception | KeyboardInterrupt) or self._runner.is_being_cancelled()
                self._run.stop(cancel=is_cancelled)
                raise

    def _next_here(self) -> Step | None:
        with self._changed:
            while not self._fatal:
                if step := self._dispatch():
                    self._running[step.id] = step
                    return step
                if not self._running:
                    return None
                self._changed.wait()
            raise self._fatal

    def _dispatch(self) -> Step | None:
        """Send every step that may start to its pool, and return the next one for this machine.

        A timed step waits until nothing else is left, and runs alone: any two pools may share a machine.
        """
        if any(step.work.alone for step in self._running.values()):
            return None
        ready = sorted(self._run.reuse(self._running), key=lambda step: STAGES.index(step.stage))
        busy, sharing = {step.place.pool for step in self._running.values() if self._keeps_its_pool(step)}, []
        for step in sorted(ready, key=lambda step: not self._keeps_its_pool(step)):
            if not step.work.alone and (step.place.pool not in busy or self._trains_in_a_pod(step)):
                sharing.append(step)
                busy |= {step.place.pool} if self._keeps_its_pool(step) else set()
        startable = sharing if sharing or self._running else ready[:1]
        for step in startable:
            if step.place.pool:
                self._running[step.id] = step
                self._threads.submit(contextvars.copy_context().run, self._attempt_on_pool, step)
        return next((step for step in startable if not step.place.pool), None)

    def _keeps_its_pool(self, step: Step) -> bool:
        """Whether it trains on a pool with no `concurrency`, where another step could land on the GPU that it fills."""
        pool = self._run.site.pools.get(step.place.pool or "")
        return step.stage == "finetune" and pool is not None and pool.concurrency is None

    def _trains_in_a_pod(self, step: Step) -> bool:
        """Whether it may start beside other trainings, since Kubernetes gives each pod GPUs of its own."""
        return step.stage == "finetune" and self._run.site.pools[str(step.place.pool)].type == "kubernetes"

    def _attempt_on_pool(self, step: Step) -> None:
        """Wait for a step, and then dispatch what follows it, since the main thread may be busy with one of its own."""
        try:
            self._attempt(step)
            with self._changed:
                del self._running[step.id]
                if not (self._fatal or self._run.stopping.is_set()):
                    self._dispatch()
        except BaseException as error:
            self._fatal = self._fatal or error
        with self._changed:
            self._changed.notify()

    def _attempt(self, step: Step) -> None:
        """Do a step. A failure ends the run at once, unless the step is optional, an engine's or a measurement."""
        run, start = self._run, time.monotonic()
        try:
            self._runner.perform(step)
        except Exception as error:
            if run.stopping.is_set() or (isinstance(error, DamagedStoreError) and run.forget_damaged(step)):
                return
            counts = run.fail(step, error, time.monotonic() - start)
            if counts and not (step.optional or step.id.subject.kind == "engine" or step.stage == "benchmark"):
                raise
