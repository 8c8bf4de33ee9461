"""Runs one step on a work pool, as a child run for each of its nodes.

The store, not a child's state, says whether the step is done: Prefect can show a finished run as crashed.
"""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from uuid import UUID

import httpx
from prefect import Task, get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.objects import TaskRunResult
from prefect.exceptions import ObjectNotFound
from prefect.runtime import flow_run, task_run
from prefect.states import Pending

from tunelathe.errors import InputError, TransientError
from tunelathe.files import sha256
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.handover import hand_over
from tunelathe.pipeline.run import Run
from tunelathe.progress import OnProgress, Progress
from tunelathe.store.gang import gathering, turn_to_gather
from tunelathe.store.store import Manifest
from tunelathe.tasks.children import Children, is_lost
from tunelathe.tasks.names import STEP_FLOW, deployed_store
from tunelathe.work.base import Node
from tunelathe.work.step import Step


def dispatch(run: Run, step: Step, request: Request, progress: OnProgress) -> Manifest:
    def wait_for_turn() -> None:
        run.raise_if_stopped()
        progress(Progress(f"waiting for another run's nodes to start on {step.place.pool}"))

    run.raise_if_stopped()
    with get_client(sync_client=True) as client, ExitStack() as starting:
        if step.work.nodes > 1:
            starting.enter_context(turn_to_gather(run.store, str(step.place.pool), wait_for_turn))
        if manifest := request.stored(run.store):  # an attempt that was given up for dead got there after all
            return manifest
        try:
            gang, flow_runs = _live_attempt(client, run, step, request)
        except httpx.HTTPError as error:
            raise TransientError(f"Prefect did not take the step '{step.name}': {type(error).__name__}.") from error
        if step.work.nodes > 1:
            starting.enter_context(gathering(run.store, gang))
        for child in flow_runs:
            get_run_logger().info("Waiting for child run %s on the pool %s", child.id, step.place.pool)
        children = Children(client, run, step, flow_runs)
        children.wait(progress, starting.close)
    if (children.completed or not request.rerun) and (manifest := run.store.manifest(request.key)):
        return manifest
    raise children.error()


def _live_attempt(client: SyncPrefectClient, run: Run, step: Step, request: Request) -> tuple[str, list[FlowRun]]:
    """An attempt's name and child runs. They are numbered, so a retried parent finds a live one and skips the dead."""
    deployment, count = _deployment(client, run, step), step.work.nodes
    for attempt in itertools.count():
        name, children = f"{flow_run.id}:{run.record.begun[step.name]}:{attempt}", []
        gang = sha256(name.encode())[:16]
        for rank in range(count):
            node = Node(gang=gang, rank=rank, count=count) if count > 1 else None
            child = _child(client, run, step, deployment, replace(request, node=node), name)
            if is_lost(child, rank):
                break
            children.append(child)
        else:
            break
    return gang, children


def _child(client: SyncPrefectClient, run: Run, step: Step, deployment: UUID, request: Request, key: str) -> FlowRun:
    """The child run that has this idempotency key, which is started if there is none."""
    suffix = f" node {request.node.rank}" if request.node else ""
    link = Task(name=f"{step.name}{suffix} on {step.place.pool}", fn=lambda: None)
    # Prefect nests a child under its parent, and cancels it with it, by way of a task run.
    edge: Any = {"wait_for": [TaskRunResult(id=UUID(task_run.id))]}
    parent = client.create_task_run(
        link, UUID(flow_run.id), key + suffix, name=link.name, state=Pending(), task_inputs=edge
    )
    return client.create_flow_run_from_deployment(
        deployment,
        parameters={"request": hand_over(request, run.store)},
        name=f"{run.record.name} {step.stage} {step.name}{suffix}",
        idempotency_key=key + suffix,
        parent_task_run_id=parent.id,
    )


def _deployment(client: SyncPrefectClient, run: Run, step: Step) -> UUID:
    try:
        deployment = client.read_deployment_by_name(f"{STEP_FLOW}/{step.place.pool}")
    except ObjectNotFound:
        raise InputError(
            f"The pool {step.place.pool} is not deployed on this server. Run `tunelathe deploy`."
        ) from None
    if (theirs := deployed_store(deployment)) != run.store.url:
        raise InputError(
            f"The pool {step.place.pool} is deployed with the store {theirs}. Use that one, not {run.store.url}."
        )
    return deployment.id
