"""Tells Prefect of promotions, rollbacks, the gate's refusals and drift, as events that automations can act on.

Each is posted and acknowledged. Prefect's `emit_event` only queues one, and cannot say that it was lost.
"""

import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import httpx
from prefect.client.orchestration import SyncPrefectClient
from prefect.events import Event

from tunelathe.errors import TunelatheError
from tunelathe.flows.client import connect
from tunelathe.pipeline.run import Run
from tunelathe.report.message import Message
from tunelathe.store.registry import Change, read_log
from tunelathe.store.store import Store
from tunelathe.tasks.names import MODEL_EVENTS, RUN_LABEL

Connect = Callable[[], AbstractContextManager[SyncPrefectClient]]


def emit_move(store: Store, name: str, alias: str, version: int) -> list[str]:
    """Emit the event for an alias that was moved by hand. Returns a notice if Prefect did not get it."""

    def event() -> Event:
        change = _last_move(store, name, alias, version)
        kind = "rolled-back" if change.action == "rollback" else "promoted"
        payload = {"name": name, "store": store.url, "by": "hand"} | _facts(change)
        return Event(event=MODEL_EVENTS[kind], resource=_model(name), payload=payload)

    return _post(event, connect)


def emit_verdict(run: Run, message: Message, deployment: str | None = None, connect: Connect = connect) -> list[str]:
    """Emit the event for a run that the gate promoted or refused. Returns a notice if Prefect did not get it."""
    record = run.record
    assert record.gate is not None
    gate = record.gate.sendable()

    def event() -> Event:
        payload: dict[str, Any] = {"name": record.name, "store": run.store.url, "by": "gate", "run": record.run}
        payload["gate"] = gate.model_dump()
        if gate.promoted and gate.alias and gate.version:
            payload |= _facts(_last_move(run.store, record.name, gate.alias, gate.version))
        related = {"flow-run": record.flow_run, "deployment": deployment}
        return Event(
            id=uuid.uuid5(uuid.NAMESPACE_URL, f"{run.store.url}/{run.id}"),  # a retried run repeats it
            event=MODEL_EVENTS[message.outcome],
            resource=_model(record.name) | {RUN_LABEL: run.id},
            related=[
                {"prefect.resource.id": f"prefect.{role}.{each}", "prefect.resource.role": role}
                for role, each in related.items()
                if each
            ],
            payload=payload | {"subject": message.subject, "body": message.body},
        )

    return _post(event, connect)


def emit_from_server(name: str, kind: str, payload: dict[str, Any]) -> list[str]:
    """Emit an event of the drift alarm. Returns a notice if Prefect did not get it."""
    facts = {"name": name, "by": "server"} | payload
    return _post(lambda: Event(event=MODEL_EVENTS[kind], resource=_model(name), payload=facts), connect)


def _model(name: str) -> dict[str, str]:
    return {"prefect.resource.id": f"tunelathe.model.{name}", "prefect.resource.name": name}


def _last_move(store: Store, name: str, alias: str, version: int) -> Change:
    return next(c for c in reversed(read_log(store, name).changes) if (c.alias, c.version) == (alias, version))


def _facts(change: Change) -> dict[str, Any]:
    return change.model_dump(include={"alias", "version", "replaced", "who", "why"})


def _post(event: Callable[[], Event], connect: Connect) -> list[str]:
    try:
        with connect() as client:
            client.request("POST", "/events", json=[event().model_dump(mode="json")]).raise_for_status()
    except (TunelatheError, OSError, httpx.HTTPError) as error:
        cause = str(error) if isinstance(error, TunelatheError) else f"{type(error).__name__}. Check the server."
        return [f"Prefect got no event for this, so its automations will not act on it. {cause}"]
    return []
