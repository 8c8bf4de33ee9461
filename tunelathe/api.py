"""The public Python API, which the commands use too."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelathe.data.writers import check_suffix
from tunelathe.destinations import local_path, output_file
from tunelathe.environment import configure_libraries
from tunelathe.errors import InputError, RunCancelledError, TunelatheError, suggestion
from tunelathe.flows.server import EmbeddedServer
from tunelathe.pipeline.records import RunRecord, find_run
from tunelathe.pipeline.run import Observer, Run
from tunelathe.pipeline.scheduler import Scheduler
from tunelathe.privacy import outline
from tunelathe.recipe.base import validate
from tunelathe.recipe.load import apply_overrides, load_recipe
from tunelathe.registry.defaults import defaults_of, write_defaults
from tunelathe.registry.reference import resolve
from tunelathe.registry.versions import Move, kind_of_version
from tunelathe.report.html import report_file
from tunelathe.report.message import failure_message, verdict_message
from tunelathe.report.notify import send
from tunelathe.report.sendable import sendable_result
from tunelathe.report.tracking import track
from tunelathe.runs import driver
from tunelathe.runs.comparison import comparison
from tunelathe.runs.evaluation import Evaluation, Evaluator
from tunelathe.runs.export import export_files, located_result
from tunelathe.runs.export_places import export_target
from tunelathe.runs.predicting import begin_predicting, checked_output, write_predictions
from tunelathe.runs.reviewing import write_review
from tunelathe.site.model import load_site
from tunelathe.store.scratch import full_disk_explained, scratch_folder
from tunelathe.store.store import Store, open_store
from tunelathe.work.base import STAGES

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedTokenizerBase

_Path = str | os.PathLike[str]
_SILENT = Observer()


def run(
    recipe: _Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
    until: str | None = None,
    rerun: str | None = None,
) -> dict[str, Any]:
    """Run a recipe file and return what `tunelathe run --json` prints.

    `overrides` merge into the recipe, nested or by dotted keys. Bad input raises `InputError`. A refusal by the gate
    raises nothing: `status` is then "refused".
    """
    ended = _run(recipe, overrides, store, site, until, rerun, _SILENT)
    return located_result(ended.store, ended.record).to_json()


def export(run: str, step: str, folder: _Path, *, store: _Path | None = None, site: _Path | None = None) -> Any:
    """Copy files of a run, or of NAME@ALIAS, to a new place. `step` is `model`, or an engine's name.

    `folder` may also be a .tar.gz or an s3:// address. Returns its `Path`, or the address as a string.
    """
    configure_libraries()
    target = export_target(folder)
    settings = load_site(site)
    export_files(open_store(store, settings), run, step, target, settings)
    return target


def load_model(
    reference: str, *, store: _Path | None = None, site: _Path | None = None
) -> "tuple[torch.nn.Module, PreTrainedTokenizerBase]":
    """The merged model of a run or of NAME@ALIAS, on a GPU if there is one, and its tokenizer."""
    configure_libraries()
    from transformers import PreTrainedTokenizerFast

    opened = open_store(store, load_site(site))
    resolved = resolve(opened, f"{reference.partition('/')[0]}/model")
    with scratch_folder() as scratch:
        folder = opened.blobs.get_folder(resolved.version.digest, scratch / "files")
        if resolved.version.run:
            write_defaults(folder, resolved.version, defaults_of(opened, resolved.version))
        return kind_of_version(opened, resolved.version).load(folder), PreTrainedTokenizerFast.from_pretrained(folder)


def import_model(
    source: _Path,
    name: str,
    *,
    alias: str | None = None,
    why: str | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
) -> dict[str, Any]:
    """Add an export, a Hugging Face model or a GGUF file to the registry, and return what `import --json` prints."""
    configure_libraries()
    from tunelathe.registry import importing

    opened = open_store(store, load_site(site))
    return _announce_move(opened, importing.import_model(opened, os.fspath(source), name, alias, why)).model_dump()


def evaluate(
    references: str | Sequence[str],
    data: _Path | None = None,
    *,
    metrics: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
    observer: Observer = _SILENT,
) -> dict[str, Any]:
    """Score runs, versions, engines, base models or `endpoint:NAME`, and return what `evaluate --json` prints.

    Without `data`, the rows are those that the first run among them held out. `overrides` take a source's keys under
    `data`, and those of `benchmark`.
    """
    names = [references] if isinstance(references, str) else references
    with _evaluator(names, data, metrics, overrides, store, site) as evaluator:
        return evaluator.scores(_finished(evaluator.begin_scoring(observer)))


def compare(
    before: str,
    after: str,
    data: _Path | None = None,
    *,
    metrics: Sequence[str] | None = None,
    overrides: Mapping[str, Any] | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
    observer: Observer = _SILENT,
) -> dict[str, Any]:
    """Compare two models on `data`, or on the second's held-out rows, and return what `compare --json` prints."""
    with _evaluator([before, after], data, metrics, overrides, store, site) as evaluator:
        old, new = evaluator.models[0], evaluator.models[-1]
        return comparison(_finished(evaluator.begin_scoring(observer, new if new.record else old)), old, new)


def predict(
    reference: str,
    data: _Path,
    output: _Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
    observer: Observer = _SILENT,
) -> dict[str, Any]:
    """Write the rows of `data` to `output`, each with its `reply`, and return what `predict --json` prints."""
    target = checked_output(data, output)
    with _evaluator([reference], data, None, overrides, store, site) as evaluator:
        return write_predictions(evaluator, _finished(begin_predicting(evaluator, observer)), target)


def review(run: str, output: _Path, *, store: _Path | None = None, site: _Path | None = None) -> dict[str, Any]:
    """Write the training rows that are likeliest to be mislabelled, and return what `review --json` prints."""
    check_suffix(local_path(output))
    target = output_file(output, "review")
    opened = open_store(store, load_site(site))
    return write_review(opened, find_run(opened, run), target)


def forget(
    texts: str | Sequence[str],
    *,
    log: _Path | Sequence[_Path] = (),
    yes: bool = False,
    store: _Path | None = None,
    site: _Path | None = None,
) -> dict[str, Any]:
    """List all that holds any of the texts, remove it if `yes`, and return what `forget --json` prints."""
    from tunelathe.upkeep.forget import erasure

    logs = [os.fspath(place) for place in ([log] if isinstance(log, str | os.PathLike) else log)]
    given = [texts] if isinstance(texts, str) else list(texts)
    return erasure.forget(open_store(store, load_site(site)), given, logs, remove=yes).model_dump()


@contextlib.contextmanager
def _evaluator(
    references: Sequence[str],
    data: _Path | None,
    metrics: Sequence[str] | None,
    overrides: Mapping[str, Any] | None,
    store: _Path | None,
    site: _Path | None,
) -> Iterator[Evaluator]:
    configure_libraries()
    given: dict[str, Any] = {"data": {"source": os.fspath(data)}} if data is not None else {}
    given |= {"benchmark": {"metrics": metrics}} if metrics else {}
    settings = validate(Evaluation, apply_overrides(given, overrides or {}), "the options", Path.cwd())
    known = load_site(site)
    with contextlib.ExitStack() as leases:
        yield Evaluator(references, settings, known, open_store(store, known), leases)


def _finished(run: Run) -> Run:
    """Do an evaluation's steps. Prefect starts only if one of them goes to a pool."""
    with full_disk_explained(), run:
        run.reuse()
        if run.pools_needed():
            from tunelathe.flows.launch import launch

            launch(run, EmbeddedServer())
        else:
            Scheduler(run, driver.LocalRunner(run)).run_all()
    return run


def _run(
    recipe: _Path,
    overrides: Mapping[str, Any] | None,
    store: _Path | None,
    site: _Path | None,
    until: str | None,
    rerun: str | None,
    observer: Observer,
    *,
    is_trial: bool = False,
    on_begun: Callable[[Run], None] = lambda _: None,
) -> Run:
    """Check a recipe, run it, and tell those whom the site names. Its notifiers and MLflow hear nothing of a trial."""
    configure_libraries()
    for stage in (until, rerun):
        if stage is not None and stage not in STAGES:
            raise InputError(f"There is no stage '{stage}'. {suggestion(str(stage), STAGES)}")
    settings = load_site(site).model_copy(update={"notify": [], "mlflow": None} if is_trial else {})
    record = RunRecord(
        run=driver.new_run_id(), name=os.fspath(recipe), until=until, rerun=rerun, started_in=str(Path.cwd())
    )
    with EmbeddedServer() as embedded:
        start_prefect = (lambda: None) if _has_server() else embedded.start
        try:
            checked = load_recipe(Path(recipe).expanduser(), overrides)
            record.name = checked.name
            record.note_overrides(overrides or {})
            with full_disk_explained():
                opened = open_store(store, settings)
                begun = driver.begin(record, checked, settings, opened, settings.access(), observer, start_prefect)
        except Exception as error:
            message = failure_message(record.name, record.run if record.rejected else None, outline(error))
            for notice in send(settings, message):
                error.add_note(notice)
            raise
        on_begun(begun)
        try:
            _drive(begun, embedded)
        except Exception as error:
            for notice in _announce(begun, error):
                error.add_note(notice)
            raise
    _announce(begun, None)
    return begun


def _drive(run: Run, embedded: EmbeddedServer) -> None:
    """Do a run's work. Prefect starts only if there is some to do, or a server should hear the verdict."""
    with full_disk_explained(), run:
        if not driver.drive(run, None, may_judge=not _has_server()):
            from tunelathe.flows.launch import launch

            launch(run, embedded)
            return
    with contextlib.suppress(TunelatheError, OSError):  # `report` makes it again
        driver.store_report(run.store, run.record)


def _announce(run: Run, error: Exception | None) -> list[str]:
    """Tell Prefect, the notifiers and MLflow how a run ended. Returns a notice for each that could not be told."""
    record = run.record
    notices = []
    link = None
    report = None if error else f"{run.store.url}/{report_file(run.id)}"
    verdict = verdict_message(sendable_result(record, run.store.url), report)
    is_cancelled = isinstance(error, RunCancelledError)
    failure = failure_message(record.name, run.id, outline(error)) if error and not is_cancelled else None
    if _has_server() and record.flow_run:
        from tunelathe.flows.client import run_url
        from tunelathe.flows.events import emit_verdict

        link = run_url(record.flow_run)
        notices += emit_verdict(run, verdict) if verdict else []
    for message in filter(None, [verdict, failure]):
        notices += send(run.site, message, link)
    notices += track(run.site.mlflow, run.store, record)
    driver.add_notices(run, notices)
    return notices


def _announce_move(store: Store, move: Move) -> Move:
    """Tell Prefect of an alias that was moved by hand, and return the move with its `notices`."""
    move.notices = []
    if _has_server() and move.changed and move.alias:
        from tunelathe.flows.events import emit_move

        move.notices = emit_move(store, move.name, move.alias, move.version)
    return move


def _has_server() -> bool:
    return bool(os.environ.get("PREFECT_API_URL"))
