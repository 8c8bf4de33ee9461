"""Opens the run of a flow run, keeps its page current, and words the state that it ends in."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas import State
from prefect.runtime import deployment, flow_run
from prefect.states import Completed

from tunelathe.environment import configure_libraries
from tunelathe.errors import TunelatheError
from tunelathe.flows.events import emit_verdict
from tunelathe.pipeline.run import Run
from tunelathe.report.message import verdict_message
from tunelathe.report.sendable import sendable_result
from tunelathe.report.table import step_count, verdict
from tunelathe.report.tracking import track
from tunelathe.runs.driver import add_notices, store_report
from tunelathe.tasks.failures import failed
from tunelathe.tasks.names import REFUSED_STATE
from tunelathe.tasks.page import Page, PageObserver
from tunelathe.tasks.stages import begin

begun_run: ContextVar[Run | None] = ContextVar("begun_run", default=None)
"""Set by `tunelathe run`, which checks and pins its recipe before it pays for starting Prefect."""


@contextmanager
def open_run(recipe: str, data: str, model: str, overrides: dict[str, Any]) -> Iterator[Run]:
    configure_libraries()
    run = begun_run.get() or begin(recipe, data, model, overrides)
    run.record.flow_run, run.record.flow_run_name, report = flow_run.id, flow_run.name, None
    get_run_logger().info("This is run %s in the store %s", run.id, run.store.url)
    with Page(UUID(flow_run.id)) as page:
        run.observer = observer = PageObserver(run, page)
        try:
            with run:
                yield run
            with suppress(TunelatheError, OSError):  # `report` makes it again
                _, report = store_report(run.store, run.record)
        finally:
            if not begun_run.get() and run.record.status != "cancelled":
                _announce(run, report)
            observer.refresh(report)


def _announce(run: Run, report: str | None) -> None:
    """Tell Prefect and MLflow how a deployed run ended. `tunelathe run` does that for its own."""
    notices = []
    if message := verdict_message(sendable_result(run.record, run.store.url), report):
        # The run's own client waits for a server that is restarting.
        notices += emit_verdict(run, message, deployment.id, lambda: get_client(sync_client=True))
    notices += track(run.site.mlflow, run.store, run.record)
    add_notices(run, notices)
    for notice in notices:
        get_run_logger().warning("%s", notice)


def final_state(run: Run) -> State[Any]:
    """The state of a run that came to its end. A refusal is shown as a failure, and the flow has no retries."""
    result = sendable_result(run.record, run.store.url)
    stages = {step.stage for step in run.record.steps if step.status == "ran"} - {"gate"}
    message = f"Ran {step_count(result)} steps{'' if 'finetune' in stages else ', and nothing was trained'}."
    if not stages:
        message += " The data, the model and the recipe are unchanged."
    if gate := result.gate:
        message = " ".join([message, verdict(result) or "", *gate.reasons])
    get_run_logger().info("%s", message)
    return failed(REFUSED_STATE, message) if run.record.status == "refused" else Completed(message=message)
