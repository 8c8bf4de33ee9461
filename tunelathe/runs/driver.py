"""Takes a run from its checks to the gate's verdict and its report. Every way of starting one goes through here."""

import contextlib
import functools
import secrets
from collections.abc import Callable, Iterator
from datetime import UTC, datetime

from tunelathe.environment import now
from tunelathe.errors import DamagedStoreError, InputError, TransientError, TunelatheError
from tunelathe.gate import decision as gate
from tunelathe.pipeline.execute import execute
from tunelathe.pipeline.records import RunRecord, run_file, settle_promotion
from tunelathe.pipeline.run import Observer, Run
from tunelathe.pipeline.scheduler import Runner, Scheduler
from tunelathe.planning.choice import settled
from tunelathe.planning.preflight import checked_pins
from tunelathe.privacy import handling_rows
from tunelathe.recipe.model import Recipe
from tunelathe.registry.defaults import defaults_facts
from tunelathe.registry.lineage import lineage_of
from tunelathe.report.html import render_report, report_file
from tunelathe.site.access import Access
from tunelathe.site.model import Site
from tunelathe.store.store import Store
from tunelathe.work.step import MERGE, Step


class LocalRunner:
    """Does a run's work in this process, without Prefect. No step of it may go to a pool."""

    def __init__(self, run: Run) -> None:
        self._run = run

    def perform(self, step: Step) -> None:
        request, _ = self._run.start(step)
        progress = functools.partial(self._run.observer.step_progress, step.name)
        self._run.succeed(step, execute(request, self._run.store, progress))

    def judge(self) -> None:
        gate.decide(self._run)

    def is_being_cancelled(self) -> bool:
        return True


def new_run_id() -> str:
    moment = datetime.now(UTC)
    # The fraction of the second comes first in the last part, so that ids sort by time.
    return f"{moment:%Y%m%d-%H%M%S}-{moment.microsecond * 256 // 10**6:02x}{secrets.token_hex(2)}"


def begin(
    record: RunRecord,
    recipe: Recipe,
    site: Site,
    store: Store,
    access: Access,
    observer: Observer,
    will_train: Callable[[], object] = lambda: None,
) -> Run:
    """Check and pin a recipe, and open its run. `record` gives the run's id, and the stages that it is asked for."""
    record.note_recipe(recipe)
    with recording_rejection(store, record):
        recipe, access, pinned = settled(recipe, site, store, access, record.notices)
        record.recipe = recipe.model_dump(mode="json")
        pins = checked_pins(recipe, site, store, access, record.notices, record.until, will_train, pinned)
    record.pins = pins.model_dump(mode="json")
    return Run(site, store, record, observer)


@contextlib.contextmanager
def recording_rejection(store: Store, record: RunRecord) -> Iterator[None]:
    """Put a run into the history even if bad input ends it before it begins."""
    try:
        yield
    except TransientError:
        raise
    except InputError as error:
        record.note_failure(error)
        record.rejected = True
        record.finished = now()
        with contextlib.suppress(TunelatheError, OSError, ValueError):  # the store, or a path's bytes, may be at fault
            store.mark_format()
            store.write(run_file(record.run), record)
        raise


def resume(record: RunRecord, site: Site, store: Store) -> Run:
    """Open another try at a run that was begun before, with the pins that it had then."""
    record.steps = list(record.done.values())
    settle_promotion(store, record)
    record.status = "running"
    record.finished = record.error = record.outline = None
    return Run(site, store, record, Observer())


def drive(run: Run, runner: Runner | None, *, may_judge: bool = True) -> bool:
    """Do a run's steps, score the incumbents, and apply the gate. Returns whether the run came to its end.

    Without a runner it goes only as far as stored results take it, and to the verdict only if it `may_judge`.
    """
    while True:
        if runner:
            Scheduler(run, runner).run_all()
        elif run.reuse():
            return False
        _require_an_engine(run)
        if not gate.is_due(run):
            return True
        if gate.add_incumbent_steps(gate.evidence_of(run)):
            continue
        if runner:
            runner.judge()
        elif may_judge:
            gate.decide(run)
        else:
            return False


def _require_an_engine(run: Run) -> None:
    """Fail a run in which each of `auto`'s engines failed. One by one, they only lose."""
    failed = {step.subject.name: step for step in run.record.steps if step.error and step.subject.kind == "engine"}
    if failed and failed.keys() >= set(run.record.engines) and not run.errors:
        errors = "".join(f"\n  {step.name}: {step.error}" for step in failed.values())
        with handling_rows():
            raise TunelatheError(f"Every engine that `auto` tried has failed.{errors}")


def add_notices(run: Run, notices: list[str]) -> None:
    """Add notices to a run that has ended. It stays as it ended if the store cannot take them."""
    if notices:
        run.record.notices += notices
        with contextlib.suppress(TunelatheError, OSError):
            run.save()


def store_report(store: Store, record: RunRecord) -> tuple[bytes, str | None]:
    """Make a run's report, and keep it in the store. Returns the page, and its address if it could be kept."""
    asked: list[tuple[str, str]] = []
    with contextlib.suppress(DamagedStoreError):
        asked = defaults_facts(store, record) if MERGE in record.done else []
    page = render_report(store, record, lineage_of(store, record).facts(), asked)
    with contextlib.suppress(TunelatheError, OSError):  # the store may be read-only, or full
        store.storage.write(report_file(record.run), page)
        return page, f"{store.url}/{report_file(record.run)}"
    return page, None
