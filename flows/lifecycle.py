"""How a flow run comes by its run, keeps its page current, and ends."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from prefect import get_run_logger
from prefect.client.schemas import State
from prefect.runtime import flow_run
from prefect.states import Completed

from tunelathe.environment import configure_libraries
from tunelathe.errors import TunelatheError
from tunelathe.pipeline.report import store_report
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.summary import summarize
from tunelathe.pipeline.table import verdict
from tunelathe.tasks.artifacts import Page
from tunelathe.tasks.begin import begin
from tunelathe.tasks.names import REFUSED_STATE
from tunelathe.tasks.watch import PageObserver

begun_run: ContextVar[Run | None] = ContextVar("begun_run", default=None)
"""Set by `tunelathe run`, which checks and pins its recipe before it pays for starting Prefect."""


@contextmanager
def open_run(recipe: str, data: str, model: str, overrides: dict[str, Any]) -> Iterator[Run]:
    configure_libraries()
    run = begun_run.get() or begin(recipe, data, model, overrides)
    run.record.flow_run = flow_run.id
    get_run_logger().info("This is run %s in the store %s", run.id, run.store.url)
    with Page(UUID(flow_run.id)) as page:
        run.observer = observer = PageObserver(run, page)
        try:
            with run:
                yield run
            try:
                store_report(run.store, run.record)
            except (TunelatheError, OSError) as error:  # `report` makes it again
                get_run_logger().warning("The report was not stored: %s", error)
        finally:
            observer.refresh()


def completed_state(run: Run) -> State[Any]:
    ran = [step for step in run.record.steps if step.status == "ran" and step.stage != "gate"]
    if not ran:
        message = "The data, the model and the recipe are unchanged, so nothing was trained."
    else:
        trained = any(step.stage == "finetune" for step in ran)
        message = f"Ran {len(ran)} of {len(run.steps)} steps{'' if trained else ', and nothing was trained'}."
    if gate := run.record.gate:
        message = " ".join([message, verdict(summarize(run.record, run.store.url)) or "", *gate["reasons"]])
    get_run_logger().info("%s", message)
    # A refusal is a completed state, so that nothing retries it.
    return Completed(name=REFUSED_STATE if run.record.status == "refused" else "Completed", message=message)
