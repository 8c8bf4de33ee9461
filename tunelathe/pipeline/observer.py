"""What a run tells those who watch it."""

from tunelathe.pipeline.records import StepRecord


class Observer:
    """Told what happens in a run, possibly from several threads. This one ignores it all."""

    def activity(self, text: str | None) -> None:
        """Something that is not a step is under way, or no longer is."""

    def step_started(self, stage: str, name: str) -> None: ...

    def step_progress(self, name: str, done: float, total: float, note: str) -> None: ...

    def step_finished(self, record: StepRecord) -> None: ...
