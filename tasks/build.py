from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import perform, stage_task


@stage_task("build")
def build(run: Run, name: str) -> None:
    """Build one inference engine."""
    perform(run, name)
