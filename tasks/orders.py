"""Makes a flow run obey Cancel, Pause and Delete, wherever in its work it is.

Prefect passes on only a cancellation, and reports that as a crash if a training holds its signal back. So a thread
watches the run's state, and raises the same signal, on which a training stores a checkpoint and stops.
"""

import contextlib
import contextvars
import signal
import threading
from collections.abc import Callable
from typing import Any, Literal, Self
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.exceptions import Abort, ObjectNotFound, Pause, TerminationSignal
from prefect.settings import temporary_settings
from prefect.states import Suspended

from tunelathe.errors import TransientError
from tunelathe.tasks.cloud import poll_seconds
from tunelathe.tasks.failures import cancelled
from tunelathe.tasks.names import HALTED_EVENT

Order = Literal["cancel", "pause", "delete", "give way"]
"""The last is for a process whose run has been resumed or retried in another."""
_SAID: dict[Order, str] = {
    "cancel": "It was cancelled, and has stopped.",
    "pause": "It was paused, and has stopped. Resume continues from where it was.",
    "delete": "It was deleted, and has stopped.",
    "give way": "Another process has taken this run over, so this one has stopped.",
}
_LOOK_SECONDS = 5
_watcher: contextvars.ContextVar["_Watcher | None"] = contextvars.ContextVar("watcher", default=None)


class Halted(BaseException):
    """Unwinds a run that is no longer wanted. No handler of errors may take it for a step's failure."""


def obeying(work: Callable[[], State[Any]]) -> State[Any]:
    """Do a flow's work, and end the flow run as it was ordered to if that stops it."""
    watcher = _Watcher()
    token = _watcher.set(watcher)
    try:
        with watcher:
            return work()
    except (TerminationSignal, Halted, Pause):
        order = current_order()
        if order is None:
            raise
        return watcher.end(order)
    finally:
        _watcher.reset(token)


def current_order() -> Order | None:
    """Why this flow run is being stopped. None if a signal only means that it was evicted or killed."""
    watcher = _watcher.get()
    return watcher.explain_stop() if watcher else None


def require_wanted() -> None:
    """Halt unless Prefect confirms that the run is still wanted. From then on it is let finish."""
    if watcher := _watcher.get():
        watcher.confirm()


def read_if_there(client: SyncPrefectClient, flow_run: UUID) -> FlowRun | None:
    """None if it was deleted. A proxy's 404, as while its server restarts, is raised as any other outage is."""
    try:
        return client.read_flow_run(flow_run)
    except ObjectNotFound as error:
        if "flow run not found" in str(error.http_exc).lower():
            return None
        raise error.http_exc from None


class _Watcher:
    def __init__(self) -> None:
        context = FlowRunContext.get()
        assert context and context.flow_run and context.flow_run.state
        self._id: UUID = context.flow_run.id
        self._is_deployed = context.flow_run.deployment_id is not None
        self._own_state = context.flow_run.state.id
        self._order: Order | None = None
        self._seen: State[Any] | None = None
        self._may_interrupt = threading.current_thread() is threading.main_thread()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._watch,), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._may_interrupt = False
        self._ended.set()

    def confirm(self) -> None:
        try:
            with get_client(sync_client=True) as client:
                self._look(client)
        except httpx.HTTPError as error:
            raise TransientError("Prefect is away, so it is not known whether this run is still wanted.") from error
        self._may_interrupt = False
        if self._order:
            raise Halted

    def explain_stop(self) -> Order | None:
        if self._order is None:
            with (
                contextlib.suppress(httpx.HTTPError),
                temporary_settings({"client.max_retries": 0}),
                _client() as client,
            ):
                self._look(client)
        if self._order and threading.current_thread() is threading.main_thread():
            self._may_interrupt = False
            signal.signal(signal.SIGTERM, lambda *_: None)  # a second one must not cut the last writes short
        return self._order

    def end(self, order: Order) -> State[Any]:
        if order != "delete":  # whose logs are gone with it
            get_run_logger().warning("%s", _SAID[order])
        # A heartbeat may have gone out since the state changed, and the reaper would wait for the next.
        emit_event(HALTED_EVENT, {"prefect.resource.id": f"prefect.flow-run.{self._id}"})
        if order == "cancel" or (order == "pause" and not self._is_deployed):  # which no worker could resume
            return cancelled(_SAID["cancel"])
        if order == "pause":
            raise Pause(state=self._seen)
        raise Abort(_SAID[order])

    def _watch(self) -> None:
        with temporary_settings({"client.max_retries": 0}), _client() as client:
            while self._order is None and not self._ended.wait(poll_seconds()):
                with contextlib.suppress(httpx.HTTPError):  # the work goes on while the server is away
                    self._look(client)
        # A deployed run's supervisor sends this signal itself when it sees `Cancelling`.
        is_supervised = self._is_deployed and self._seen is not None and self._seen.is_cancelling()
        if self._order and self._may_interrupt and not is_supervised:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def _look(self, client: SyncPrefectClient) -> None:
        found = read_if_there(client, self._id)
        if found is None:
            self._order = self._order or "delete"
            return
        state = found.state
        if state is None or self._order:
            return
        if state.is_paused() and self._is_deployed and not state.state_details.pause_reschedule:
            # Resuming a plain pause only sets it to Running, and by then this process is gone.
            state = client.set_flow_run_state(self._id, Suspended(), force=True).state or state
        self._seen = state
        self._order = self._order_in(state)

    def _order_in(self, state: State[Any]) -> Order | None:
        """A run that is marked as crashed goes on, since the mark may come of an outage."""
        if state.is_cancelling() or state.is_cancelled():
            return "cancel"
        if state.is_paused():
            return "pause"
        is_started_again = state.is_pending() or (state.is_running() and state.id != self._own_state)
        return "give way" if is_started_again or state.name == "Resuming" else None


def _client() -> SyncPrefectClient:
    """One of its own, which gives up soon."""
    return get_client({"timeout": _LOOK_SECONDS}, sync_client=True)
