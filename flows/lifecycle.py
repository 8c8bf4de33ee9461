"""Opens the run of a flow run, keeps its page current, and words the state that it ends in."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any
from uuid import UUID

from prefect import get_client, get_run_logger
from prefect.client.schemas import State
from prefect.exceptions import Pause, TerminationSignal
from prefect.runtime import deployment, flow_run
from prefect.states import Completed

from tunelathe.environment import configure_libraries
from tunelathe.errors import TunelatheError
from tunelathe.flows.events import emit_verdict
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.run import Run
from tunelathe.recipe.gate import PRODUCTION
from tunelathe.report.message import verdict_message
from tunelathe.report.sendable import sendable_result
from tunelathe.report.table import headline, step_count, verdict
from tunelathe.report.tracking import track
from tunelathe.runs.driver import add_notices, store_report
from tunelathe.store.registry import read_log
from tunelathe.tasks.failures import failed, failed_state
from tunelathe.tasks.names import REFUSED_STATE
from tunelathe.tasks.orders import Halted, current_order, obeying, require_wanted
from tunelathe.tasks.page import Page, PageObserver
from tunelathe.tasks.stages import Ended, begin

begun_run: ContextVar[Run | None] = ContextVar("begun_run", default=None)
"""Set by `tunelathe run`, which checks and pins its recipe before it pays for starting Prefect."""


def run_to_its_end(parameters: tuple[str, str, str, dict[str, Any]], work: Callable[[Run], object]) -> State[Any]:
    """Open the run that the flow's parameters ask for, do its work, and give the state that it ends in."""

    def attempt() -> State[Any]:
        try:
            run = begun_run.get() or begin(*parameters)
            if isinstance(run, Ended):
                return _retried_state(run)
            return _final_state(run, _perform(run, work))
        except Exception as error:
            return failed_state(error)

    configure_libraries()
    return obeying_if_shared(attempt)


def obeying_if_shared(work: Callable[[], State[Any]]) -> State[Any]:
    """An embedded server has no buttons, so a run on one is not watched."""
    return work() if begun_run.get() and not os.environ.get("PREFECT_API_URL") else obeying(work)


def _perform(run: Run, work: Callable[[Run], object]) -> str | None:
    """Do a run's work while its page is kept current. Returns the address of its report."""
    run.record.flow_run = flow_run.id
    run.record.flow_run_name = flow_run.name
    run.require_wanted = require_wanted
    report = None
    get_run_logger().info("This is run %s in the store %s", run.id, run.store.url)
    with Page(UUID(flow_run.id)) as page:
        run.observer = observer = PageObserver(run, page)
        try:
            with run, _noting_a_pause(run):
                work(run)
            with suppress(TunelatheError, OSError):  # `report` makes it again
                _, report = store_report(run.store, run.record)
        finally:
            if not begun_run.get() and run.record.status not in ("cancelled", "interrupted"):
                _announce(run, report)
            observer.refresh(report)
    return report


@contextmanager
def _noting_a_pause(run: Run) -> Iterator[None]:
    try:
        yield
    except (TerminationSignal, Halted, Pause):
        run.is_paused = current_order() in ("pause", "give way")
        raise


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


def _final_state(run: Run, report: str | None) -> State[Any]:
    """The state of a run that came to its end."""
    result = sendable_result(run.record, run.store.url)
    has_trained = any(step.role == "adapter" and step.status == "ran" for step in run.record.steps)
    sentences = [f"Ran {step_count(result)} steps{'' if has_trained else ', and nothing was trained'}."]
    shipped = result.shipped() or result.tuned
    sentences += [f"It scores {score}."] if (score := headline(shipped.quality)) else []
    sentences += [verdict(result) or "", *result.gate.reasons] if result.gate else []
    sentences += [f"The report is at {report}"] if report else []
    return _ending(run.record, " ".join(sentences))


def _retried_state(ended: Ended) -> State[Any]:
    """Its old verdict is not repeated, since the registry may have moved on."""
    record = ended.record
    alias = (record.gate and record.gate.alias) or PRODUCTION
    number = read_log(ended.store, record.name).aliases.get(alias)
    now = f"{record.name}@{alias} is now version {number}." if number else f"{record.name} has no {alias} version."
    return _ending(record, f"Nothing was done: this run had already ended. {now} To judge it again, start a new run.")


def _ending(record: RunRecord, message: str) -> State[Any]:
    """A refusal is shown as a failure, and the flow has no retries."""
    is_refused = record.status == "refused"
    get_run_logger().log(logging.WARNING if is_refused else logging.INFO, "%s", message)
    return failed(REFUSED_STATE, message) if is_refused else Completed(message=message)
