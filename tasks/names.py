"""The names by which tunelathe's flows, deployments and states are known to Prefect. Outside scripts use them."""

RETRAIN_FLOW = "tunelathe-retrain"
STEP_FLOW = "tunelathe-step"
TAG = "tunelathe"
REFUSED_STATE = "Refused"
DATA_EVENT = "tunelathe.data.arrived"

STORE_VARIABLE = "TUNELATHE_STORE"
DEPLOYED_VARIABLE = "TUNELATHE_DEPLOYED"
