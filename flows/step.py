"""The flow that a work pool runs: one step that a retrain run has handed over."""

import os
from typing import Any
from uuid import UUID

from prefect import flow, get_run_logger
from prefect.client.schemas import State
from prefect.runtime import flow_run
from prefect.states import Completed

from tunelathe.pipeline.execute import assist, execute
from tunelathe.pipeline.handover import take_over
from tunelathe.progress import Progress, as_lines
from tunelathe.store.store import open_store
from tunelathe.tasks.failures import failed_state
from tunelathe.tasks.names import STEP_FLOW, STORE_VARIABLE
from tunelathe.tasks.orders import obeying
from tunelathe.tasks.page import PROGRESS, Page


@flow(name=STEP_FLOW, persist_result=False)
def step(request: str) -> State[Any]:
    """Do one step of a retrain run on this pool. Runs start it; people do not.

    Args:
        request: The digest under which the run stored the step's settings and inputs.
    """
    return obeying(lambda: _perform(request))


def _perform(request: str) -> State[Any]:
    logger = get_run_logger()
    log = as_lines(lambda line: logger.info("%s", line))
    try:
        store = open_store(os.environ[STORE_VARIABLE])
        taken = take_over(request, store)
        with Page(UUID(flow_run.id)) as page:

            def progress(event: Progress) -> None:
                page.put_progress(PROGRESS, taken.work.stage, event)
                log(event)

            if taken.node and taken.node.rank:
                notices = assist(taken, store, progress, lambda line: logger.info("%s", line))
                message = " ".join(["Done. The first node stores the result.", *notices])
            else:
                message = f"Stored as {execute(taken, store, progress).key}."
            progress(Progress("done", 1, 1))
    except Exception as error:
        return failed_state(error)
    return Completed(message=message)
