"""The names that Prefect knows our flows and states by, and the errors that failed states stand for."""

import logging
from typing import Any

from prefect.client.schemas import State
from prefect.client.schemas.responses import DeploymentResponse
from prefect.exceptions import FailedRun
from prefect.states import Failed

from tunelathe.errors import DamagedStoreError, InputError, TransientError, TunelatheError

RETRAIN_FLOW = "tunelathe-retrain"
STEP_FLOW = "tunelathe-step"
TAG = "tunelathe"
REFUSED_STATE = "Refused"
DATA_EVENT = "tunelathe.data.arrived"
MODEL_EVENTS = {what: f"tunelathe.model.{what}" for what in ("promoted", "refused", "rolled-back")}
RUN_LABEL = "tunelathe.run"

STORE_VARIABLE = "TUNELATHE_STORE"
DEPLOYED_VARIABLE = "TUNELATHE_DEPLOYED"


_CLASSES: dict[str, type[TunelatheError]] = {
    "Unavailable": TransientError,
    "BadInput": InputError,
    "Damaged": DamagedStoreError,
    "Failed": TunelatheError,
}
FAILED_NAMES = tuple(_CLASSES)


def deployed_store(deployment: DeploymentResponse) -> str | None:
    """The store that a deployment's runs use."""
    variables: dict[str, str] = deployment.job_variables.get("env", {})
    return variables.get(STORE_VARIABLE)


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and isinstance(record.exc_info[1], FailedRun))


def failed_state(error: TunelatheError) -> State[Any]:
    """The state that ends a flow run for an error. Its message says it all, so Prefect's traceback is not logged."""
    logging.getLogger("prefect.flow_runs").addFilter(_is_news)
    name = next(name for name, kind in _CLASSES.items() if isinstance(error, kind))
    return Failed(name=name, message=str(error))


def error_of(state: State[Any], what: str) -> TunelatheError:
    """Why a flow run that did not complete ended."""
    if state.is_crashed():
        return TransientError(f"{what} crashed: {state.message or 'its process died'}")
    if state.is_cancelled():
        return TunelatheError(f"{what} was cancelled.")
    return _CLASSES.get(state.name or "", TunelatheError)(state.message or f"{what} failed.")
