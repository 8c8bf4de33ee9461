from prefect import get_run_logger

from tunelathe.pipeline.gate import decide
from tunelathe.pipeline.run import Run
from tunelathe.tasks.step import patient_task


@patient_task("gate", "gate and promote")
def gate(run: Run) -> None:
    """Judge the result by the recipe's rules and against production, and promote it if it passes."""
    decide(run)
    for rule in run.record.gate["rules"] if run.record.gate else ():
        get_run_logger().info("%s: %s", "Passed" if rule["passed"] else "Failed", rule["text"])
