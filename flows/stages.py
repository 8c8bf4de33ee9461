"""Takes a run through the steps of one stage."""

import time
from typing import cast

from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import StageTask
from tunelathe.work.base import Stage


def run_stage(run: Run, task: StageTask) -> None:
    while steps := run.ready(cast(Stage, task.name)):
        for step in steps:
            if run.reuse(step):
                continue
            start = time.monotonic()
            try:
                task(run, step.name)
            except Exception as error:
                run.fail(step, error, time.monotonic() - start)
                if step.engine is None:
                    raise
