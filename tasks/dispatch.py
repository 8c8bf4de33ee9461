"""Runs one step as a child run on a work pool, and waits for it.

The store, not the child's state, says whether the step is done: Prefect can show a finished run as crashed.
"""

import contextlib
import itertools
import time
from typing import Any
from uuid import UUID

import httpx
from prefect import Task, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.objects import TaskRunResult, WorkPoolStatus
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run, task_run
from prefect.states import Cancelled, Cancelling, Pending

from tunelathe.errors import InputError, TransientError, TunelatheError
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.handover import hand_over
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.step import Step
from tunelathe.progress import OnProgress, Progress
from tunelathe.site.model import describe_pools
from tunelathe.store.store import Manifest
from tunelathe.tasks.names import STEP_FLOW, STORE_VARIABLE, error_of
from tunelathe.tasks.page import PROGRESS, progress_in, read_artifacts

_POLL_SECONDS = 1


def dispatch(run: Run, step: Step, request: Request, progress: OnProgress) -> Manifest:
    if run.stopping.is_set():
        raise TunelatheError("The run was stopped.")
    if manifest := request.stored(run.store):  # an attempt that was given up for dead got there after all
        return manifest
    with get_client(sync_client=True) as client:
        try:
            child = _live_child(client, run, step, hand_over(request, run.store))
        except httpx.HTTPError as error:
            raise TransientError(f"Prefect did not take the step '{step.name}': {type(error).__name__}.") from error
        get_run_logger().info("Waiting for child run %s on the pool %s", child.id, step.place.pool)
        child = _wait(client, run, step, child, progress)
    assert child.state is not None
    if (child.state.is_completed() or not request.rerun) and (manifest := run.store.manifest(request.key)):
        return manifest
    raise error_of(child.state, f"The step '{step.name}' on the pool {step.place.pool}")


def cancel(client: SyncPrefectClient, run_id: UUID, why: str) -> None:
    state = client.read_flow_run(run_id).state
    if state is not None and not state.is_final():
        # One that no worker has taken has nobody to finish cancelling it.
        client.set_flow_run_state(run_id, (Cancelled if state.is_scheduled() else Cancelling)(message=why))


def _live_child(client: SyncPrefectClient, run: Run, step: Step, request: str) -> FlowRun:
    """The step's child run. Attempts are numbered, so a retried parent finds a live one and skips dead ones."""
    deployment = _deployment(client, run, step)
    link = Task(name=f"{step.name} on {step.place.pool}", fn=lambda: None)
    for attempt in itertools.count():
        name = f"{flow_run.id}:{run.record.begun[step.name]}:{attempt}"
        # Prefect nests a child under its parent, and cancels it with it, by way of a task run.
        edge: Any = {"wait_for": [TaskRunResult(id=UUID(task_run.id))]}
        parent = client.create_task_run(
            link, UUID(flow_run.id), name, name=link.name, state=Pending(), task_inputs=edge
        )
        child = client.create_flow_run_from_deployment(
            deployment,
            parameters={"request": request},
            name=f"{run.record.name} {step.stage} {step.name}",
            idempotency_key=name,
            parent_task_run_id=parent.id,
        )
        if child.state is None or not (child.state.is_final() or child.state.is_cancelling()):
            break
    return child


def _deployment(client: SyncPrefectClient, run: Run, step: Step) -> UUID:
    try:
        deployment = client.read_deployment_by_name(f"{STEP_FLOW}/{step.place.pool}")
    except ObjectNotFound:
        raise InputError(
            f"The pool {step.place.pool} is not deployed on this server. Run `tunelathe deploy`."
        ) from None
    if (theirs := deployment.job_variables.get("env", {}).get(STORE_VARIABLE)) != run.store.url:
        raise InputError(
            f"The pool {step.place.pool} is deployed with the store {theirs}. Use that one, not {run.store.url}."
        )
    return deployment.id


def _wait(client: SyncPrefectClient, run: Run, step: Step, child: FlowRun, progress: OnProgress) -> FlowRun:
    pool, patience = step.place.pool, run.site.dispatch.worker_wait_seconds
    assert pool is not None
    last_alive = time.monotonic()
    while not run.stopping.wait(_POLL_SECONDS):
        try:
            child = client.read_flow_run(child.id)
            if child.state is not None and child.state.is_final():
                return child
            waiting = child.state is None or child.state.is_scheduled() or child.state.is_pending()
            if not waiting or client.read_work_pool(pool).status == WorkPoolStatus.READY:
                last_alive = time.monotonic()
            if waiting:
                progress(Progress(f"waiting for a worker of {pool}"))
            elif artifact := read_artifacts(client, child.id).get(PROGRESS):
                progress(progress_in(artifact))
        except httpx.HTTPError:  # the server is away, and the child carries on without it
            last_alive = time.monotonic()
        if time.monotonic() - last_alive > patience:
            client.set_flow_run_state(child.id, Cancelled(message="Its pool has no live worker."), force=True)
            raise TunelatheError(
                f"The step '{step.name}' waited {patience:g} s, and the pool {pool} has no live worker. Start one with "
                f"`prefect worker start --pool {pool}`, or check the site file. {describe_pools(run.site)}"
            )
    if run.cancelled:
        with contextlib.suppress(httpx.HTTPError):
            cancel(client, child.id, "Its parent was cancelled.")
    raise TunelatheError("The run was stopped.")
