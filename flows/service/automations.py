"""The automations that `deploy` keeps on the server."""

from typing import Any
from uuid import UUID

from prefect.client.orchestration import SyncPrefectClient
from prefect.events.schemas.automations import AutomationCore

from tunelathe.tasks.names import (
    DATA_EVENT,
    FAILED_STATES,
    HALTED_EVENT,
    MODEL_EVENTS,
    REFUSED_STATE,
    RETRAIN_FLOW,
    STEP_FLOW,
    TAG,
)

HEARTBEAT_SECONDS = 30  # the least that Prefect allows
_LEAST_WAIT_SECONDS = 10  # of a proactive trigger
_LAST_STATES = ("Completed", REFUSED_STATE, "Cancelled", "Crashed", "TimedOut", *FAILED_STATES)
_RESCHEDULED_STATES = ("AwaitingRetry", "Scheduled", "Late", "Pending", "Submitting", "InfrastructurePending")
"""An evicted run passes through these, with no heartbeat, until its next pod starts."""
_PAUSED_STATES = ("Paused", "Suspended", "Resuming")


def reaper() -> dict[str, Any]:
    """The automation that marks a run as crashed when its heartbeats stop. Prefect would leave it Running.

    It watches only deployed runs of our flows: any other beats too slowly, and would be reaped while healthy.
    """
    signs = ("heartbeat", *_LAST_STATES, *_RESCHEDULED_STATES, *_PAUSED_STATES)
    return {
        "name": "tunelathe: reap dead runs",
        "trigger": {
            "type": "event",
            "posture": "Proactive",
            "threshold": 1,
            "within": 3 * HEARTBEAT_SECONDS,
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": [
                {"prefect.resource.role": "flow", "prefect.resource.name": [RETRAIN_FLOW, STEP_FLOW]},
                {"prefect.resource.id": f"prefect.tag.{TAG}"},
            ],
            "for_each": ["prefect.resource.id"],
            "after": ["prefect.flow-run.heartbeat"],
            "expect": [HALTED_EVENT, *(f"prefect.flow-run.{name}" for name in signs)],
        },
        "actions": [{"type": "change-flow-run-state", "state": "CRASHED", "message": "its worker stopped answering."}],
    }


def start_limit(pool: str, seconds: float) -> dict[str, Any]:
    """The automation that ends a parent flow whose pod stays pending. Steps have their parent to do that."""
    return {
        "name": f"tunelathe: end runs that cannot start on {pool}",
        "trigger": {
            "type": "event",
            "posture": "Proactive",
            "threshold": 1,
            "within": max(seconds, _LEAST_WAIT_SECONDS),
            "match": {"prefect.resource.id": "prefect.flow-run.*"},
            "match_related": [
                {"prefect.resource.role": "flow", "prefect.resource.name": RETRAIN_FLOW},
                {"prefect.resource.role": "work-pool", "prefect.resource.name": pool},
            ],
            "for_each": ["prefect.resource.id"],
            "after": ["prefect.flow-run.InfrastructurePending"],
            "expect": [f"prefect.flow-run.{name}" for name in ("Running", "heartbeat", *_LAST_STATES)],
        },
        "actions": [
            {
                "type": "change-flow-run-state",
                "state": "CRASHED",
                "message": f"its pod did not start within {seconds:g} s. The run's logs give the scheduler's reason.",
            }
        ],
    }


def data_trigger(name: str, deployment: UUID) -> dict[str, Any]:
    action = {"deployment_id": deployment, "parameters": {"data": "{{ event.payload.data | default('') }}"}}
    return _run_at(f"run {name} on new data", DATA_EVENT, f"tunelathe.deployment.{name}", action)


def drift_trigger(name: str, model: str, deployment: UUID) -> dict[str, Any]:
    """At the alarm itself there is nothing new to learn from, so it waits for the server to say that there is."""
    action = {"deployment_id": deployment}
    return _run_at(f"run {name} after drift", MODEL_EVENTS["resampled"], f"tunelathe.model.{model}", action)


def _run_at(title: str, event: str, resource: str, action: dict[str, Any]) -> dict[str, Any]:
    match = {"prefect.resource.id": resource}
    return {
        "name": f"tunelathe: {title}",
        "trigger": {"type": "event", "posture": "Reactive", "match": match, "expect": [event]},
        "actions": [{"type": "run-deployment", "source": "selected"} | action],
    }


def apply_automation(client: SyncPrefectClient, settings: dict[str, Any]) -> None:
    """Create an automation, or update it if it differs: an update makes the server forget its running countdowns."""
    automation = AutomationCore.model_validate(settings)
    existing = client.read_automations_by_name(automation.name)
    if not existing:
        client.create_automation(automation)
    elif _behaviour(existing[0]) != _behaviour(automation):
        client.update_automation(existing[0].id, automation)


def _behaviour(automation: AutomationCore) -> object:
    return automation.trigger.model_dump(exclude={"id"}), [action.model_dump() for action in automation.actions]
