"""What every stage's task does with a step, and which failures are worth another try."""

from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State

from tunelathe.errors import TransientError
from tunelathe.pipeline.execute import execute
from tunelathe.pipeline.run import Run
from tunelathe.tasks.dispatch import dispatch

StageTask = Task[[Run, str], None]
BACKOFF_SECONDS = [2.0, 10.0, 30.0, 60.0]

P = ParamSpec("P")
R = TypeVar("R")


def _is_transient(_task: object, _task_run: object, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def patient_task(name: str, run_name: str) -> Callable[[Callable[P, R]], Task[P, R]]:
    """A task that outlasts outages. Prefect neither caches nor keeps its result: the store alone says what is done."""
    return task(
        name=name,
        task_run_name=run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(BACKOFF_SECONDS),
        retry_delay_seconds=BACKOFF_SECONDS,
        retry_condition_fn=_is_transient,
    )


def stage_task(stage: str) -> Callable[[Callable[[Run, str], None]], StageTask]:
    return patient_task(stage, f"{stage} {{name}}")


def perform(run: Run, name: str) -> None:
    step, logger = run.steps[name], get_run_logger()
    logger.info("Running because: %s", run.start(step))
    if step.place.pool is not None:
        manifest = dispatch(run, step)
    else:
        manifest = execute(
            run.request(step),
            run.store,
            progress=lambda done, total, note: run.observer.step_progress(name, done, total, note),
            log=lambda line: logger.info("%s", line),
        )
    run.succeed(step, manifest)
