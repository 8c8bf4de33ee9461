"""Mirrors a run onto its Prefect page: training progress, a result table, and the summary that `trigger` prints."""

import json
from typing import Any

from tunelathe.pipeline.markdown import run_page
from tunelathe.pipeline.observer import Observer
from tunelathe.pipeline.records import StepRecord
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.summary import summarize
from tunelathe.tasks.artifacts import Page

TRAINING, RESULT, SUMMARY = "training", "result", "summary-json"
_FENCE = "```json\n", "\n```"


def summary_in(markdown: str) -> dict[str, Any]:
    summary: dict[str, Any] = json.loads(markdown.removeprefix(_FENCE[0]).removesuffix(_FENCE[1]))
    return summary


class PageObserver(Observer):
    """Takes the place of the run's observer, and passes everything on to it."""

    def __init__(self, run: Run, page: Page) -> None:
        self._run, self._page, self._next = run, page, run.observer
        self._running: dict[str, str] = {}

    def activity(self, text: str | None) -> None:
        self._next.activity(text)

    def step_started(self, stage: str, name: str) -> None:
        self._next.step_started(stage, name)
        self._running[name] = stage
        self.refresh()

    def step_progress(self, name: str, done: float, total: float, note: str) -> None:
        self._next.step_progress(name, done, total, note)
        if total and self._running.get(name) == "finetune":
            self._page.put_progress(TRAINING, "Fine-tuning", done, total, note)

    def step_finished(self, record: StepRecord) -> None:
        if record.stage == "finetune" and record.status == "ran":
            self.step_progress(record.name, 1, 1, f"done after {len(record.metrics['losses'])} steps")
        self._next.step_finished(record)
        self._running.pop(record.name, None)
        self.refresh()

    def refresh(self) -> None:
        summary = summarize(self._run.record, self._run.store.url)
        self._page.put(RESULT, "markdown", run_page(summary), "Results and steps")
        # One line of JSON cannot close the fence, whatever text is in it.
        text = json.dumps(summary | {"running": self._running.copy()})
        self._page.put(SUMMARY, "markdown", text.join(_FENCE), "The same as JSON")
