"""Waits for the child runs of one step, and gives up on those that cannot start."""

import contextlib
import logging
import time
from collections.abc import Callable
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State, StateType
from prefect.client.schemas.filters import FlowRunFilter, LogFilter, WorkPoolFilter
from prefect.client.schemas.objects import WorkPoolStatus
from prefect.client.schemas.sorting import LogSort
from prefect.states import Cancelled, Cancelling

from tunelathe.errors import TransientError, TunelatheError
from tunelathe.pipeline.run import Run
from tunelathe.progress import OnProgress, Progress
from tunelathe.site.model import describe_pools
from tunelathe.tasks.cloud import poll_seconds
from tunelathe.tasks.failures import error_of
from tunelathe.tasks.orders import read_if_there
from tunelathe.tasks.page import PROGRESS, progress_in, read_artifacts
from tunelathe.work.step import Step


def is_lost(child: FlowRun, rank: int) -> bool:
    """Whether a child's attempt is over. The other nodes complete while the first still stores the result."""
    state = _state(child)
    return state.is_cancelling() or (state.is_final() and not (rank and state.is_completed()))


def _state(child: FlowRun) -> State[object]:
    assert child.state is not None
    return child.state


def _is_waiting(child: FlowRun) -> bool:
    return _state(child).is_scheduled() or _state(child).is_pending()


class Children:
    """One child run for each node. When one fails, those that are running notice and end by themselves."""

    def __init__(self, client: SyncPrefectClient, run: Run, step: Step, flow_runs: list[FlowRun]) -> None:
        self._client, self._run, self._runs = client, run, flow_runs
        self._name, self._pool = step.name, str(step.place.pool)
        self._dropped: set[UUID] = set()
        self._worker_seen = self._moved = time.monotonic()

    @property
    def completed(self) -> bool:
        return _state(self._runs[0]).is_completed()

    def error(self) -> TunelatheError:
        """Why the step failed. One node's lasting fault looks like an outage to the others, so it comes first."""
        failed = [child for child in self._runs if child.id not in self._dropped and not _state(child).is_completed()]
        what = f"The step '{self._name}' on the pool {self._pool}"
        errors = [error_of(self._client, child, what) for child in failed or self._runs]
        return min(errors, key=lambda error: isinstance(error, TransientError))

    def wait(self, progress: OnProgress, on_started: Callable[[], None]) -> None:
        """Return when all have ended. `on_started` is called once none is still to start."""
        while not self._run.stopping.wait(poll_seconds()):
            try:
                self._runs = list(map(self._as_it_stands, self._runs))
                if any(is_lost(child, rank) for rank, child in enumerate(self._runs)):
                    self._drop_waiting("Another of its nodes has ended.")
                if all(_state(child).is_final() or child.id in self._dropped for child in self._runs):
                    return
                if waiting := [child for child in self._runs if _is_waiting(child) and child.id not in self._dropped]:
                    self._wait_for_start(waiting, progress)
                    continue
                on_started()
                if _state(self._runs[0]).is_paused():
                    progress(Progress("paused in Prefect"))
                elif artifact := read_artifacts(self._client, self._runs[0].id).get(PROGRESS):
                    progress(progress_in(artifact))
            except httpx.HTTPError:
                pass  # the server is away, and the children carry on without it
            self._worker_seen = self._moved = time.monotonic()
        for child in self._runs if self._run.cancelled else ():
            with contextlib.suppress(httpx.HTTPError):
                self._cancel(self._as_it_stands(child), "Its parent was stopped.")
        self._run.raise_if_stopped()

    def _as_it_stands(self, child: FlowRun) -> FlowRun:
        """One that was deleted counts as cancelled."""
        found = read_if_there(self._client, child.id)
        return found or child.model_copy(update={"state": Cancelled(message="It was deleted.")})

    def _wait_for_start(self, waiting: list[FlowRun], progress: OnProgress) -> None:
        status = self._client.read_work_pool(self._pool).status
        if status == WorkPoolStatus.PAUSED:  # however many workers it has
            progress(Progress(f"waiting, since the pool {self._pool} is paused"))
            self._worker_seen = self._moved = time.monotonic()
            return
        progress(Progress(f"waiting for a worker of {self._pool}"))
        self._check_worker(has_worker=status == WorkPoolStatus.READY)
        self._check_start(waiting)

    def _check_worker(self, *, has_worker: bool) -> None:
        site, pool = self._run.site, self._pool
        if has_worker:
            self._worker_seen = time.monotonic()
        elif time.monotonic() - self._worker_seen > (patience := site.dispatch.worker_wait_seconds):
            for child in filter(_is_waiting, self._runs):
                self._client.set_flow_run_state(child.id, Cancelled(message="Its pool has no live worker."), force=True)
            raise TunelatheError(
                f"The step '{self._name}' waited {patience:g} s, and the pool {pool} has no live worker. Start one "
                f"with `prefect worker start --pool {pool}`, or check the site file. {describe_pools(site)}"
            )

    def _check_start(self, waiting: list[FlowRun]) -> None:
        """Give up on a pod that stays pending, or on nodes that stay queued while the rest hold their machines."""
        if all(_state(child).is_scheduled() for child in self._runs) or self._pool_is_busy():
            self._moved = time.monotonic()
        elif time.monotonic() - self._moved > (patience := self._run.site.dispatch.start_wait_seconds):
            started = len(self._runs) - len(waiting)
            nodes = f" Only {started} of its {len(self._runs)} nodes did." if started else ""
            reason = self._last_warning(waiting) or "Check that the pool's workers can run that many at once."
            self._drop_waiting("It did not start in time.")
            raise TunelatheError(
                f"The step '{self._name}' did not start on the pool {self._pool} within {patience:g} s, "
                f"which is the site's dispatch.start_wait_seconds.{nodes} {reason}"
            )

    def _pool_is_busy(self) -> bool:
        ours = [child.id for child in self._runs]
        others = FlowRunFilter.model_validate(
            {"id": {"not_any_": ours}, "state": {"type": {"any_": [StateType.RUNNING]}}}
        )
        pool = WorkPoolFilter.model_validate({"name": {"any_": [self._pool]}})
        return bool(self._client.read_flow_runs(flow_run_filter=others, work_pool_filter=pool, limit=1))

    def _last_warning(self, children: list[FlowRun]) -> str | None:
        """What a worker last warned of. The Kubernetes one gives the scheduler's reason, or an image's fault."""
        query = {"flow_run_id": {"any_": [child.id for child in children]}, "level": {"ge_": logging.WARNING}}
        logs = self._client.read_logs(LogFilter.model_validate(query), limit=1, sort=LogSort.TIMESTAMP_DESC)
        return logs[0].message if logs else None

    def _drop_waiting(self, why: str) -> None:
        for child in self._runs:
            if (_is_waiting(child) or _state(child).is_paused()) and child.id not in self._dropped:
                self._cancel(child, why)
                self._dropped.add(child.id)

    def _cancel(self, child: FlowRun, why: str) -> None:
        if not (state := _state(child)).is_final():
            # One that no worker has taken has nobody to finish cancelling it.
            self._client.set_flow_run_state(child.id, (Cancelled if state.is_scheduled() else Cancelling)(message=why))
