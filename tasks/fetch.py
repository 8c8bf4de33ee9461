from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import perform, stage_task


@stage_task("fetch")
def fetch(run: Run, name: str) -> None:
    """Bring the pinned data files, or the pinned base model, into the store."""
    perform(run, name)
