"""The names that Prefect knows our flows and states by, and the errors that failed states stand for."""

from prefect.client.schemas.responses import DeploymentResponse

from tunelathe.errors import DamagedStoreError, InputError, TransientError, TunelatheError

RETRAIN_FLOW = "tunelathe-retrain"
STEP_FLOW = "tunelathe-step"
TAG = "tunelathe"
REFUSED_STATE = "Refused"
DATA_EVENT = "tunelathe.data.arrived"
MODEL_EVENTS = {
    what: f"tunelathe.model.{what}" for what in ("promoted", "refused", "rolled-back", "drifted", "resampled")
}
HALTED_EVENT = "tunelathe.run.halted"
RUN_LABEL = "tunelathe.run"

STORE_VARIABLE = "TUNELATHE_STORE"
DEPLOYED_VARIABLE = "TUNELATHE_DEPLOYED"


FAILED_STATES: dict[str, type[TunelatheError]] = {
    "Unavailable": TransientError,
    "BadInput": InputError,
    "Damaged": DamagedStoreError,
    "Failed": TunelatheError,
}


def deployed_store(deployment: DeploymentResponse) -> str | None:
    """The store that a deployment's runs use."""
    variables: dict[str, str] = deployment.job_variables.get("env", {})
    return variables.get(STORE_VARIABLE)
