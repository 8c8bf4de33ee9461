from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import perform, stage_task


@stage_task("finetune")
def finetune(run: Run, name: str) -> None:
    """Train the base model on the tokens."""
    perform(run, name)
