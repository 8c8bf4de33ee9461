from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import perform, stage_task


@stage_task("tokenize")
def tokenize(run: Run, name: str) -> None:
    """Read every row, render it with the model's chat template, and split off the held-out rows."""
    perform(run, name)
