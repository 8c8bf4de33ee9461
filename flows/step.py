"""The flow that a work pool runs: one step that a retrain run has handed over."""

import os
from typing import Any
from uuid import UUID

from prefect import flow, get_run_logger
from prefect.client.schemas import State
from prefect.runtime import flow_run
from prefect.states import Completed

from tunelathe.errors import TunelatheError
from tunelathe.pipeline.execute import execute
from tunelathe.pipeline.handover import take_over
from tunelathe.store.store import open_store
from tunelathe.tasks.artifacts import Page
from tunelathe.tasks.dispatch import PROGRESS
from tunelathe.tasks.names import STEP_FLOW, STORE_VARIABLE
from tunelathe.tasks.states import failed_state


@flow(name=STEP_FLOW, persist_result=False)
def step(request: str) -> State[Any]:
    """Do one step of a retrain run on this pool. Runs start it; people do not.

    Args:
        request: The digest under which the run stored the step's settings and inputs.
    """
    logger = get_run_logger()
    try:
        store = open_store(os.environ[STORE_VARIABLE])
        taken = take_over(request, store)
        with Page(UUID(flow_run.id)) as page:

            def progress(done: float, total: float, note: str) -> None:
                if total:
                    page.put_progress(PROGRESS, taken.work.stage, done, total, note)

            manifest = execute(taken, store, progress, lambda line: logger.info("%s", line))
            progress(1, 1, "done")
    except TunelatheError as error:
        return failed_state(error)
    return Completed(message=f"Stored as {manifest.key}.")
