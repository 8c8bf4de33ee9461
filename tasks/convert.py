from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import perform, stage_task


@stage_task("convert")
def convert(run: Run, name: str) -> None:
    """Merge the tuned weights into a plain Hugging Face folder."""
    perform(run, name)
