from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import perform, stage_task


@stage_task("benchmark")
def benchmark(run: Run, name: str) -> None:
    """Measure the quality, fidelity or speed of one model or engine."""
    perform(run, name)
