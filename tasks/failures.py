"""Carries an error through Prefect: into the state that ends a flow run, and out of it again.

Automations send a state's message on, so it holds only the error's outline. The run's page has the whole of it.
"""

import contextlib
import logging
from typing import Any
from uuid import UUID

import httpx
from prefect import get_client, get_run_logger
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas import FlowRun, State
from prefect.client.schemas.actions import ArtifactCreate
from prefect.exceptions import CancelledRun, FailedRun
from prefect.runtime import flow_run
from prefect.states import Cancelled, Failed

from tunelathe.errors import RunCancelledError, TransientError, TunelatheError, describe
from tunelathe.privacy import outline
from tunelathe.report.markdown import escape
from tunelathe.tasks.names import FAILED_STATES
from tunelathe.tasks.page import read_artifacts

_ERROR = "error"


def failed(name: str, message: str) -> State[Any]:
    """A failed state whose message says it all, so that Prefect's traceback is not logged."""
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    return Failed(name=name, message=message)


def cancelled(message: str) -> State[Any]:
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    return Cancelled(message=message)


def failed_state(error: Exception) -> State[Any]:
    """The state that ends this flow run for an error."""
    if isinstance(error, RunCancelledError):
        get_run_logger().warning("%s", error)
        return cancelled(str(error))
    whole = describe(error)
    message = outline(error)
    if message != whole:
        get_run_logger().error("%s", whole, exc_info=None if isinstance(error, TunelatheError) else error)
        artifact = ArtifactCreate(
            key=_ERROR,
            type="markdown",
            data=escape(whole),
            metadata_={"whole": whole, "outline": message},
            flow_run_id=UUID(flow_run.id),
        )
        with contextlib.suppress(httpx.HTTPError), get_client(sync_client=True) as client:
            client.create_artifact(artifact)
    name = next((name for name, kind in FAILED_STATES.items() if isinstance(error, kind)), "Failed")
    return failed(name, message)


def error_of(client: SyncPrefectClient, ended: FlowRun, what: str) -> TunelatheError:
    """Why a flow run that did not complete ended."""
    state = ended.state
    assert state is not None
    if state.is_crashed():
        return TransientError(f"{what} crashed: {state.message or 'its process died'}")
    if state.is_cancelled():
        return RunCancelledError(f"{what} was cancelled.")
    whole = _whole_error(client, ended.id, state.message)
    error = FAILED_STATES.get(state.name or "", TunelatheError)(whole or state.message or f"{what} failed.")
    error.may_quote_rows = whole is not None
    return error


def _whole_error(client: SyncPrefectClient, ended: UUID, message: str | None) -> str | None:
    """The error that a state's message outlines. An earlier try at the run may have left another."""
    with contextlib.suppress(httpx.HTTPError):
        artifact = read_artifacts(client, ended).get(_ERROR)
        texts = artifact.metadata_ or {} if artifact else {}
        return texts["whole"] if texts and texts["outline"] == message else None
    return None


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun | CancelledRun))
