"""Runs a flow in this process, on the server in PREFECT_API_URL or else on an embedded one."""

import contextlib
import os
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager

from tunelathe.environment import home
from tunelathe.errors import InputError, RunCancelledError, TunelatheError
from tunelathe.flows.server import EmbeddedServer
from tunelathe.pipeline.run import Run

_FLUSH_SECONDS = 10
_STOPPED = "The run was stopped in Prefect. The same command continues it."


def launch(run: Run, embedded: EmbeddedServer) -> None:
    # Read once, when Prefect is imported. Its logs still reach the server.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    run.observer.activity("Starting Prefect")
    if os.environ.get("PREFECT_API_URL"):
        from tunelathe.flows.client import connect

        server: contextlib.AbstractContextManager[object] = connect()
    elif pools := run.pools_needed():
        raise InputError(
            f"The site sends steps to the pool {pools[0]}, which takes a Prefect server. "
            "Set PREFECT_API_URL, or leave the site out to run everything here."
        )
    else:
        server = _embedded_server(run, embedded)
    with server:
        from prefect.exceptions import Abort

        from tunelathe.flows.evaluate import evaluate
        from tunelathe.flows.lifecycle import begun_run
        from tunelathe.flows.retrain import retrain

        run.observer.activity(None)
        token = begun_run.set(run)
        try:
            # The run itself keeps the failure, and raises it for its owner.
            if run.record.is_evaluation:
                state = evaluate.with_options(flow_run_name=run.id)(return_state=True)
            else:
                state = retrain.with_options(flow_run_name=run.id)(run.record.name, return_state=True)
            if state.is_cancelled():
                raise RunCancelledError(_STOPPED)
            if run.record.finished is None:
                raise TunelatheError(f"Prefect ended the run as {state.name}: {state.message}")
        except Abort:
            raise RunCancelledError(_STOPPED) from None
        finally:
            begun_run.reset(token)
            _flush()


@contextmanager
def _embedded_server(run: Run, embedded: EmbeddedServer) -> Iterator[None]:
    os.environ.setdefault("PREFECT_HOME", str(home() / "prefect"))
    with embedded:
        server = embedded.start()
        from prefect.settings import temporary_settings

        _import_ahead(run)
        server.wait_until_healthy()
        with temporary_settings({"api.url": server.api_url, "api.auth_string": embedded.password}):
            yield


def _import_ahead(run: Run) -> None:
    """Load the code that the run will need, while the server is starting."""
    done = run.record.done
    for name in (
        "tunelathe.flows.retrain",
        *(step.work.function for step in run.steps.values() if step.id not in done),
    ):
        with contextlib.suppress(ImportError):  # the step that needs it will say so
            pkgutil.resolve_name(name)


def _flush() -> None:
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    APILogWorker.drain_all(timeout=_FLUSH_SECONDS)
    EventsWorker.drain_all(timeout=_FLUSH_SECONDS)
