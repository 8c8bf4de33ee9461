"""Starts a deployed run through Prefect's API, and follows it. Neither needs access to the store."""

import time
import uuid
from typing import Any

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun
from prefect.client.schemas.filters import FlowFilter, FlowFilterName
from prefect.client.schemas.objects import WorkPoolStatus

from tunelathe.errors import InputError, RunCancelledError, TunelatheError, suggestion
from tunelathe.flows.client import read_all
from tunelathe.pipeline.records import StepRecord
from tunelathe.pipeline.run import Observer
from tunelathe.tasks.cloud import poll_seconds
from tunelathe.tasks.failures import error_of
from tunelathe.tasks.names import REFUSED_STATE, RETRAIN_FLOW, deployed_store
from tunelathe.tasks.orders import read_if_there
from tunelathe.tasks.page import SUMMARY, TRAINING, progress_in, read_artifacts, summary_in


def start(client: SyncPrefectClient, name: str, parameters: dict[str, Any], key: str | None) -> FlowRun:
    found = read_all(client.read_deployments, flow_filter=FlowFilter(name=FlowFilterName(any_=[RETRAIN_FLOW])))
    deployments = {deployment.name: deployment.id for deployment in found if not deployment.schedules}
    name = name.removeprefix(f"{RETRAIN_FLOW}/")
    if name not in deployments:
        hint = suggestion(name, deployments) if deployments else "Run `tunelathe deploy` first."
        raise InputError(f"This server has no deployment '{name}'. {hint}")
    # Always with a key, so that the client's own retries cannot start a second run.
    flow_run = client.create_flow_run_from_deployment(
        deployments[name], parameters=parameters, idempotency_key=key or uuid.uuid4().hex
    )
    if flow_run.deployment_id != deployments[name]:
        raise InputError(f"The key '{key}' was already used with another deployment. Choose a new one.")
    return flow_run


def store_of(client: SyncPrefectClient, flow_run: FlowRun) -> str | None:
    """The store that a started run's deployment uses."""
    assert flow_run.deployment_id is not None
    return deployed_store(client.read_deployment(flow_run.deployment_id))


def follow(
    client: SyncPrefectClient, flow_run: FlowRun, observer: Observer
) -> tuple[dict[str, Any] | None, TunelatheError | None]:
    """The run's summary, if it came far enough to have one, and why it failed, if it did."""
    replay = _Replay(observer)
    while True:
        try:
            found = read_if_there(client, flow_run.id)
            if found is None:
                return None, RunCancelledError("The run was deleted.")
            flow_run = found
            state = flow_run.state
            assert state is not None
            waiting = None if replay.summary else _waiting_for(client, flow_run, state.is_scheduled())
            observer.activity("The run is paused" if state.is_paused() else waiting)
            replay.catch_up(read_artifacts(client, flow_run.id))
            if state.is_final():
                break
        except httpx.HTTPError:
            observer.activity("Waiting for Prefect to come back")
        time.sleep(poll_seconds())
    has_finished = state.is_completed() or state.name == REFUSED_STATE
    error = None if has_finished else error_of(client, flow_run, "The run")
    if replay.summary and replay.summary["status"] == "running":  # its last page was never sent
        ending = "refused" if state.name == REFUSED_STATE else "completed"
        replay.summary |= {"status": "failed", "error": str(error)} if error else {"status": ending}
    return replay.summary, error


def _waiting_for(client: SyncPrefectClient, flow_run: FlowRun, scheduled: bool) -> str:
    pool = flow_run.work_pool_name
    status = client.read_work_pool(pool).status if scheduled and pool else WorkPoolStatus.READY
    if status == WorkPoolStatus.PAUSED:
        return f"Waiting: the pool {pool} is paused"
    if status != WorkPoolStatus.READY:
        return f"Waiting for a worker: the pool {pool} has none"
    return "Starting"


class _Replay:
    """Tells an observer what the run's page shows that it has not been told yet."""

    def __init__(self, observer: Observer) -> None:
        self.summary: dict[str, Any] | None = None
        self._observer = observer
        self._started: set[str] = set()
        self._finished: set[str] = set()

    def catch_up(self, artifacts: dict[str, Any]) -> None:
        if SUMMARY not in artifacts:
            return
        self.summary = summary_in(artifacts[SUMMARY].data)
        for step in self.summary["steps"]:
            if step["name"] not in self._finished:
                self._finished.add(step["name"])
                self._observer.step_finished(StepRecord.model_validate(step))
        for name, stage in self.summary.pop("running").items():
            if name not in self._started | self._finished:
                self._started.add(name)
                self._observer.step_started(stage, name)
            if stage == "finetune" and (training := artifacts.get(TRAINING)):
                self._observer.step_progress(name, progress_in(training))
