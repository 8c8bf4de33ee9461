"""Keeps a flow run's page up to date, from a thread, so that a slow or absent server never holds up the work."""

import contextvars
import threading
from typing import Any, Self
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate, ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.client.schemas.objects import Artifact

from tunelathe.pipeline.markdown import escape

_SECONDS_BETWEEN_UPDATES = 2
_CLOSING_SECONDS = 60


def read_artifacts(client: SyncPrefectClient, flow_run: UUID) -> dict[str, Artifact]:
    found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[flow_run])))
    return {artifact.key: artifact for artifact in found if artifact.key}


class Page:
    """Only the latest value of each artifact is sent."""

    def __init__(self, flow_run: UUID) -> None:
        self._flow_run = flow_run
        self._wanted: dict[str, ArtifactCreate] = {}
        self._closing = threading.Event()
        self._thread = threading.Thread(target=contextvars.copy_context().run, args=(self._send_all,), daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    def put(self, key: str, kind: str, data: Any, description: str, note: str = "") -> None:
        self._wanted[key] = ArtifactCreate(
            key=key, type=kind, data=data, description=description, metadata_={"note": note}, flow_run_id=self._flow_run
        )

    def put_progress(self, key: str, title: str, done: float, total: float, note: str) -> None:
        self.put(key, "progress", round(100 * done / total, 1), escape(f"{title}: {note}"), note)

    def _send_all(self) -> None:
        sent: dict[str, ArtifactCreate] = {}
        with get_client(sync_client=True) as client:
            while True:
                closing = self._closing.wait(_SECONDS_BETWEEN_UPDATES)
                changed = {key: wanted for key, wanted in self._wanted.copy().items() if sent.get(key) is not wanted}
                try:
                    self._send(client, changed)
                    sent |= changed
                except httpx.HTTPError:
                    pass  # sent again next time
                if closing:
                    return

    def _send(self, client: SyncPrefectClient, changed: dict[str, ArtifactCreate]) -> None:
        # Looked up rather than remembered, so that a retried run updates the page it had.
        existing = read_artifacts(client, self._flow_run) if changed else {}
        for key, artifact in changed.items():
            if key in existing:
                values = artifact.model_dump(include={"data", "description", "metadata_"})
                client.update_artifact(existing[key].id, ArtifactUpdate(**values))
            else:
                client.create_artifact(artifact)
