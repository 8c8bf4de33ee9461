"""The flow that takes the steps of `evaluate`, `compare` and `predict` to their pools."""

from typing import Any

from prefect import flow
from prefect.client.schemas import State
from prefect.runtime import flow_run
from prefect.states import Completed

from tunelathe.flows.lifecycle import begun_run, obeying_if_shared
from tunelathe.pipeline.scheduler import Scheduler
from tunelathe.tasks.failures import failed_state
from tunelathe.tasks.stages import TaskRunner, benchmark, fetch, gate, tokenize


@flow(name="tunelathe-evaluate", persist_result=False)
def evaluate() -> State[Any]:
    """Have models reply to a file's rows, and score the replies. Stored steps are not run again."""
    return obeying_if_shared(_evaluate)


def _evaluate() -> State[Any]:
    run = begun_run.get()
    assert run is not None
    run.record.flow_run, run.record.flow_run_name = flow_run.id, flow_run.name
    try:
        with run:
            Scheduler(run, TaskRunner(run, [fetch, tokenize, benchmark], gate)).run_all()
    except Exception as error:
        return failed_state(error)
    return Completed()
