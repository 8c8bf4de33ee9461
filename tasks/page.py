"""Keeps a flow run's page up to date, from a thread, so that a slow or absent server never holds up the work."""

import contextvars
import json
import math
import threading
from typing import Any, Self
from uuid import UUID

import httpx
from prefect import get_client
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import ArtifactCreate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterFlowRunId
from prefect.client.schemas.objects import Artifact

from tunelathe.pipeline.records import StepRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.pipeline.run import Observer, Run
from tunelathe.progress import Progress
from tunelathe.report.markdown import escape, run_page
from tunelathe.tasks.cloud import largest_artifact_bytes, poll_seconds

PROGRESS, TRAINING, RESULT, SUMMARY = "progress", "training", "result", "summary-json"
_FENCE = "```json\n", "\n```"
_CLOSING_SECONDS = 60
_MOST_LOSSES = 10_000


def read_artifacts(client: SyncPrefectClient, flow_run: UUID) -> dict[str, Artifact]:
    found = client.read_artifacts(artifact_filter=ArtifactFilter(flow_run_id=ArtifactFilterFlowRunId(any_=[flow_run])))
    return {artifact.key: artifact for artifact in found if artifact.key}


class Page:
    """A flow run's artifacts. Only the latest value of each is sent."""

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

    def put(self, key: str, kind: str, data: Any, description: str, **metadata: str) -> None:
        self._wanted[key] = ArtifactCreate(
            key=key, type=kind, data=data, description=description, metadata_=metadata, flow_run_id=self._flow_run
        )

    def put_progress(self, key: str, title: str, event: Progress) -> None:
        if event.total:
            percent = round(100 * event.done / event.total, 1)
            self.put(key, "progress", percent, escape(f"{title}: {event}"), event=json.dumps(vars(event)))

    def _send_all(self) -> None:
        sent: dict[str, ArtifactCreate] = {}
        with get_client(sync_client=True) as client:
            while True:
                closing = self._closing.wait(2 * poll_seconds())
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
                # `update_artifact` would send it all as an event too, and raise where that is over 1.5 MB.
                values = artifact.model_dump(mode="json", include={"data", "description", "metadata_"})
                client.request("PATCH", "/artifacts/{id}", path_params={"id": existing[key].id}, json=values)
            else:
                client.create_artifact(artifact)


def progress_in(artifact: Artifact) -> Progress:
    """The event that a progress artifact shows."""
    metadata: Any = artifact.metadata_
    return Progress(**json.loads(metadata["event"]))


def summary_in(markdown: str) -> dict[str, Any]:
    summary: dict[str, Any] = json.loads(markdown.removeprefix(_FENCE[0]).removesuffix(_FENCE[1]))
    return summary


class PageObserver(Observer):
    """Mirrors a run onto its page: training's progress, a result table, and the summary that `trigger` prints."""

    def __init__(self, run: Run, page: Page) -> None:
        self._run, self._page, self._next = run, page, run.observer
        self._running: dict[str, str] = {}

    def activity(self, text: str | None) -> None:
        self._next.activity(text)

    def step_started(self, stage: str, name: str) -> None:
        self._next.step_started(stage, name)
        self._running[name] = stage
        self.refresh()

    def step_progress(self, name: str, event: Progress) -> None:
        self._next.step_progress(name, event)
        if any(step.role == "adapter" and step.name == name for step in self._run.steps):
            self._page.put_progress(TRAINING, "Fine-tuning", event)

    def step_finished(self, record: StepRecord) -> None:
        if record.role == "adapter" and record.status == "ran":
            self._page.put_progress(
                TRAINING, "Fine-tuning", Progress(f"done at step {len(record.metrics['losses']):,}", 1, 1)
            )
        self._next.step_finished(record)
        self._running.pop(record.name, None)
        self.refresh()

    def refresh(self, report: str | None = None) -> None:
        result = RunResult.of(self._run.record, self._run.store.url)
        summary = _fitted(_thinned(result.to_json()) | {"running": self._running.copy()})
        self._page.put(RESULT, "markdown", run_page(result, report), "Results and steps")
        # One line of JSON cannot close the fence, whatever text is in it.
        self._page.put(SUMMARY, "markdown", json.dumps(summary).join(_FENCE), "The same as JSON")


def _thinned(summary: dict[str, Any]) -> dict[str, Any]:
    """The summary with only some of a long training's losses, since it is sent again after every step."""
    for metrics in (step["metrics"] for step in summary["steps"]):
        every = math.ceil(len(metrics.get("losses") or ()) / _MOST_LOSSES)
        if every > 1 and isinstance(metrics["losses"], list):
            metrics["losses"] = metrics["losses"][::every]
            summary["notices"].append(f"This has one in {every} of the losses. `tunelathe show --json` has them all.")
    return summary


def _fitted(summary: dict[str, Any]) -> dict[str, Any]:
    """The summary, without as many of its steps' metrics as an artifact has no room for. The largest go first."""
    if (excess := _sent_bytes(summary) - largest_artifact_bytes()) <= 0:
        return summary
    metrics = [(step["metrics"], name) for step in summary["steps"] for name in step["metrics"]]
    metrics.sort(key=lambda each: _sent_bytes(each[0][each[1]]))
    while excess > 0 and metrics:
        values, name = metrics.pop()
        excess -= _sent_bytes(values.pop(name))
        summary["notices"].append(f"A step's `{name}` is too large for Prefect Cloud. `tunelathe show --json` has it.")
    return summary


def _sent_bytes(value: Any) -> int:
    """The size of a value's JSON as a string in a request's JSON."""
    return len(json.dumps(json.dumps(value)))
