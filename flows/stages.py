"""Takes a run through the steps of one stage: those on pools side by side, those on this machine one after another."""

import concurrent.futures
import contextvars
import time
from typing import cast
from uuid import UUID

from prefect import get_client
from prefect.runtime import flow_run

from tunelathe.errors import DamagedStoreError
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.step import Step
from tunelathe.tasks.step import StageTask, perform, stage_task
from tunelathe.work.base import Stage


def run_stage(run: Run, task: StageTask) -> None:
    with concurrent.futures.ThreadPoolExecutor(len(run.steps)) as threads:
        try:
            _schedule(run, task, threads)
        except BaseException as error:
            run.stop(cancel=isinstance(error, Exception | KeyboardInterrupt) or _is_being_cancelled())
            raise


def _schedule(run: Run, task: StageTask, threads: concurrent.futures.Executor) -> None:
    """Steps on this machine stay in the main thread, where signals reach them."""
    away: dict[concurrent.futures.Future[None], Step] = {}
    stage = cast(Stage, task.name)
    while True:
        run.reuse(stage, away.values())
        ready = [step for step in run.ready(stage) if step not in away.values()]
        if not (ready or away):
            return
        for step in _startable(ready, list(away.values())):
            if step.place.pool is None:
                _attempt(run, task, step)
                break
            away[threads.submit(contextvars.copy_context().run, _attempt, run, task, step)] = step
        else:
            for future in concurrent.futures.wait(away, return_when=concurrent.futures.FIRST_COMPLETED).done:
                del away[future]
                future.result()


def _startable(ready: list[Step], under_way: list[Step]) -> list[Step]:
    """Those for pools come first. A step that times something waits until nothing else is left, and runs alone."""
    if any(step.work.alone for step in under_way):
        return []
    sharing = sorted((step for step in ready if not step.work.alone), key=lambda step: step.place.pool is None)
    return sharing if sharing or under_way else ready[:1]


def _attempt(run: Run, task: StageTask, step: Step) -> None:
    start = time.monotonic()
    if step.stage != task.name:  # an earlier step, whose files were found damaged
        task = stage_task(step.stage)(perform)
    try:
        task(run, step.name)
    except Exception as error:
        if run.stopping.is_set() or (isinstance(error, DamagedStoreError) and run.forget_damaged(step)):
            return
        run.fail(step, error, time.monotonic() - start)
        if step.engine is None and not step.optional:
            raise


def _is_being_cancelled() -> bool:
    """A parent that is merely killed, as by an eviction, leaves its children at work for its next try to find."""
    with get_client(sync_client=True) as client:
        state = client.read_flow_run(UUID(flow_run.id)).state
    return state is not None and (state.is_cancelling() or state.is_cancelled())
