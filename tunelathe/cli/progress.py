"""Shows a run on standard error: a bar for each running step, or lines if redirected, and a line when it ends."""

from typing import Self

from rich import progress
from rich.progress import BarColumn, SpinnerColumn, TaskID, TextColumn, TimeElapsedColumn
from rich.text import Text

from tunelathe.cli.output import console, duration, plain
from tunelathe.pipeline.records import StepRecord
from tunelathe.pipeline.run import Observer
from tunelathe.progress import OnProgress, Progress, as_lines

_MARKS = {"ran": ("✓", "green"), "cached": ("·", "dim"), "failed": ("✗", "red")}


def step_line(step: StepRecord) -> Text:
    outcome = {"ran": duration(step.seconds), "cached": "cached", "failed": "failed"}[step.status]
    details = ", ".join(filter(None, [step.why, step.pool and f"on {step.pool}"]))
    cells = f" {step.stage:<9} {step.name:<19} {outcome:>10}  "
    line = Text.assemble(_MARKS[step.status], cells, plain(details, "dim"))
    line.rstrip()
    return line


class TerminalProgress(Observer):
    def __init__(self) -> None:
        self._console = console(stderr=True)
        self._bars = progress.Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            TimeElapsedColumn(),
            TextColumn("{task.fields[note]}", markup=False, style="dim"),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
            disable=not self._console.is_terminal,
        )
        self._tasks: dict[str, TaskID] = {}
        self._lines: dict[str, OnProgress] = {}
        self._activity: str | None = None

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bars.stop()

    def activity(self, text: str | None) -> None:
        if text != self._activity:
            self._activity = text
            self._show("", text)
            if text and text.startswith("Waiting") and not self._console.is_terminal:
                self._console.print(plain(text), soft_wrap=True)

    def step_started(self, stage: str, name: str) -> None:
        self._show(name, f"{stage:<9} {name:<19}")
        self._lines[name] = as_lines(
            lambda line: self._console.print(plain(f"  {stage:<9} {name:<19} {line}"), soft_wrap=True)
        )

    def step_progress(self, name: str, event: Progress) -> None:
        if name not in self._tasks:
            return
        if not self._console.is_terminal:
            self._lines[name](event)
        # Never quite complete, or the spinner and the clock would stop while the step is stored.
        amounts = {"completed": min(event.done, event.total * 0.999), "total": event.total} if event.total else {}
        self._bars.update(self._tasks[name], note=plain(event).plain, **amounts)  # type: ignore[arg-type]

    def step_finished(self, record: StepRecord) -> None:
        self._show(record.name, None)
        self._console.print(step_line(record), soft_wrap=True)

    def _show(self, name: str, description: str | None) -> None:
        if name in self._tasks:
            self._bars.remove_task(self._tasks.pop(name))
        if description:
            self._tasks[name] = self._bars.add_task(description, total=None, note="")
