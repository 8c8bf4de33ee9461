"""The Prefect tasks of a run: the one that begins it, one for each stage, and the gate's."""

import logging
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from prefect import Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas import State
from prefect.context import FlowRunContext
from prefect.exceptions import TerminationSignal
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed
from prefect.utilities.annotations import quote

from tunelathe.errors import InputError, TransientError, TunelatheError
from tunelathe.gate.decision import decide, evidence_of, steps_read
from tunelathe.pipeline.deployed import read_deployed, requested_recipe
from tunelathe.pipeline.execute import execute
from tunelathe.pipeline.records import RunRecord, run_file
from tunelathe.pipeline.run import Observer, Run
from tunelathe.progress import Progress, as_lines
from tunelathe.recipe.model import UNNAMED
from tunelathe.report.table import finding_mark
from tunelathe.runs import driver
from tunelathe.site.model import Site
from tunelathe.store.store import Store, open_store
from tunelathe.tasks.dispatch import dispatch
from tunelathe.tasks.names import DEPLOYED_VARIABLE, REFUSED_STATE, STORE_VARIABLE
from tunelathe.tasks.orders import Halted, current_order
from tunelathe.work.step import Step, StepId

BACKOFF_SECONDS = [2.0, 10.0, 30.0, 60.0]

P = ParamSpec("P")
R = TypeVar("R")


@dataclass(frozen=True)
class Ended:
    """A run that had already come to its end when it was retried."""

    store: Store
    record: RunRecord


def _is_transient(_task: object, _task_run: object, state: State[Any]) -> bool:
    return isinstance(state.data, TransientError)


def retrying_task(name: str, run_name: str, description: str | None = None) -> Callable[[Callable[P, R]], Task[P, R]]:
    """A task that outlasts outages. Prefect neither caches nor keeps its result: the store alone says what is done."""
    return task(
        name=name,
        description=description,
        task_run_name=run_name,
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(BACKOFF_SECONDS),
        retry_delay_seconds=BACKOFF_SECONDS,
        retry_condition_fn=_is_transient,
    )


@retrying_task("begin", "check and pin")
def begin(recipe: str, data: str, model: str, overrides: dict[str, Any]) -> Run | Ended:
    """Begin a deployed run, or pick up the one that an earlier try of the same flow run began."""
    if DEPLOYED_VARIABLE not in os.environ:
        raise InputError("This flow is started by `tunelathe run`, or by a deployment that `tunelathe deploy` made.")
    store = open_store(os.environ[STORE_VARIABLE])
    deployed = read_deployed(store, os.environ[DEPLOYED_VARIABLE])
    site = Site.model_validate(deployed.site)
    context = FlowRunContext.get()
    assert context is not None and context.flow_run is not None
    run_id = f"{context.flow_run.expected_start_time:%Y%m%d-%H%M%S}-{context.flow_run.id.hex[-8:]}"
    earlier = store.read(RunRecord, run_file(run_id))
    if earlier and earlier.status in ("completed", "refused"):
        return Ended(store, earlier)
    if earlier and not earlier.rejected:
        return driver.resume(earlier, site, store)
    name = deployed.recipes.get(recipe, {}).get("name", UNNAMED)
    record = RunRecord(run=run_id, name=name, flow_run=flow_run.id, flow_run_name=flow_run.name)
    with driver.recording_rejection(store, record):
        requested, access = requested_recipe(deployed, recipe, data, model, overrides)
    named = {key: value for key, value in (("data.train", data), ("model", model)) if value.strip()}
    record.note_overrides(named | overrides)
    return driver.begin(record, requested, site, store, access, Observer())


def _perform(run: Run, step: Step, name: str) -> State[Any] | None:
    logger = get_run_logger()
    request, why = run.start(step)
    logger.info("Running %s because: %s", name, why)
    log = as_lines(lambda line: logger.info("%s: %s", name, line))

    def progress(event: Progress) -> None:
        run.observer.step_progress(name, event)
        log(event)

    try:
        manifest = dispatch(run, step, request, progress) if step.place.pool else execute(request, run.store, progress)
    except (TerminationSignal, TunelatheError) as error:
        is_ordered = current_order() if isinstance(error, TerminationSignal) else run.stopping.is_set()
        if not is_ordered:
            raise
        return Cancelled(message="Its run was stopped.")
    run.succeed(step, manifest)
    return None


def _stage(name: str, description: str) -> Task[[Run, Step, str], State[Any] | None]:
    return retrying_task(name, f"{name} {{name}}", description)(_perform)


fetch = _stage("fetch", "Bring the pinned data files, or the pinned base model, into the store.")
tokenize = _stage("tokenize", "Split off the held-out rows, and render every row with the model's chat template.")
finetune = _stage("finetune", "Train the base model on the tokens, or try and choose among a search's candidates.")
convert = _stage("convert", "Merge the tuned weights into a Hugging Face folder, or make an engine's checkpoint.")
build = _stage("build", "Build one inference engine.")
benchmark = _stage("benchmark", "Generate or score replies, or measure the fidelity or speed of a model or an engine.")


@retrying_task("gate", "gate and promote")
def gate(run: Run) -> State[Any] | None:
    """Judge the result by the recipe's rules and against production, and promote it if it passes."""
    try:
        decide(run)
    except Halted:
        return Cancelled(message="Its run was stopped.")
    verdict = run.record.gate
    for rule in verdict.rules if verdict else ():
        level = logging.INFO if rule.passed else logging.WARNING
        get_run_logger().log(level, "%s: %s", finding_mark(rule), rule.text)
    return Failed(name=REFUSED_STATE, message="Nothing was promoted.") if verdict and not verdict.passed else None


class TaskRunner:
    """Does a run's work as Prefect tasks, and tells Prefect which ones each of them reads from."""

    def __init__(self, run: Run, stages: list[Task[..., Any]], judge: Task[..., Any]) -> None:
        self._run, self._stages, self._judge = run, {each.name: each for each in stages}, judge
        self._states: dict[StepId, State[Any]] = {}

    def perform(self, step: Step) -> None:
        self._states[step.id] = self._call(self._stages[step.stage], step.sources, quote(step), step.name)

    def judge(self) -> None:
        self._call(self._judge, steps_read(evidence_of(self._run)))

    def is_being_cancelled(self) -> bool:
        """A process that only gives way leaves its children to the next."""
        return current_order() in ("cancel", "pause", "delete")

    def _call(self, task: Task[..., Any], sources: Iterable[StepId], *arguments: object) -> State[Any]:
        upstream = [self._states[source] for source in sources if source in self._states]
        # Unquoted, the run draws an edge from the task that began it. That is for steps whose inputs were all stored.
        state: State[Any] = task(
            quote(self._run) if upstream else self._run, *arguments, wait_for=upstream, return_state=True
        )
        if state.is_cancelled():
            raise Halted
        if state.name != REFUSED_STATE:
            state.result()
        return state
