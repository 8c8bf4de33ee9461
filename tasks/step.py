"""What every stage's task does with a step, and which failures are worth another try."""

from collections.abc import Callable
from typing import Any

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State

from tunelathe.errors import TransientError
from tunelathe.pipeline.execute import execute
from tunelathe.pipeline.run import Run
from tunelathe.store.store import Manifest

StageTask = Task[[Run, str], None]


def _is_transient(_task: object, _task_run: object, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def stage_task(name: str) -> Callable[[Callable[[Run, str], None]], StageTask]:
    """Prefect neither caches nor keeps results: the store alone says what is done."""
    return task(
        name=name,
        task_run_name=f"{name} {{name}}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=3,
        retry_delay_seconds=[2, 10, 30],
        retry_condition_fn=_is_transient,
    )


def perform(run: Run, name: str) -> Manifest:
    step, logger = run.steps[name], get_run_logger()
    logger.info("Running because: %s", run.start(step))
    manifest = execute(
        run.request(step),
        run.store,
        progress=lambda done, total, note: run.observer.step_progress(step, done, total, note),
        log=lambda line: logger.info("%s", line),
    )
    run.succeed(step, manifest)
    return manifest
