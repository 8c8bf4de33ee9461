"""A run's report: one HTML file with no scripts and nothing to fetch. Whatever came from a user is escaped."""

import contextlib
import functools
import json
from importlib import resources
from typing import Any

import jinja2

from tunelathe.errors import DamagedStoreError
from tunelathe.escapes import visible
from tunelathe.pipeline.records import RunRecord, predictions_of
from tunelathe.pipeline.result import measures_agreement, models_in, shipped_model, summarize
from tunelathe.recipe.gate import PRODUCTION
from tunelathe.report import charts
from tunelathe.report.mistakes import mistakes_in
from tunelathe.report.table import candidate_rows, metric_heading, percent, size_text, verdict
from tunelathe.store.registry import Version, read_log
from tunelathe.store.store import Store
from tunelathe.work.step import BASE, DATA_REPORT, FINETUNE, TOKENIZE, TUNED, StepId, Subject

_MOST_ROWS, _MOST_VERSIONS = 30, 20


def report_file(run_id: str) -> str:
    return f"reports/{run_id}.html"


def render_report(store: Store, record: RunRecord, facts: list[tuple[str, str]], asked: list[tuple[str, str]]) -> bytes:
    """Render the page. `facts` say what the run was made from, and `asked` how its model is to be asked."""
    summary = summarize(record, store.url)
    models = models_in(summary)
    metrics = list(dict.fromkeys(name for model in models for name in model["quality"] or {}))
    metric = record.gate["metric"] if record.gate else next(iter(metrics), "")
    shipped = shipped_model(summary)
    data = changes = mistakes = history = None
    with contextlib.suppress(DamagedStoreError):
        if TOKENIZE in record.done:
            data = json.loads(store.blobs.read_file(record.digest(DATA_REPORT), "report.json"))
        changes = _changes(store, record, metric)
        subject = TUNED if shipped["name"] == TUNED.name else Subject("engine", shipped["name"])
        if predictions := predictions_of(store, record.done.get(StepId(subject, "scores"))):
            mistakes = mistakes_in(predictions, metric, list(shipped.get("labels") or ()))
        history = _history(store, record)
    training = record.metrics(FINETUNE)
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    heading = functools.partial(metric_heading, is_agreement=measures_agreement(summary))
    environment.filters |= {"percent": percent, "size": size_text, "label": heading}
    page = environment.from_string((resources.files(__package__) / "page.html").read_text(encoding="utf-8")).render(
        run=summary,
        verdict=verdict(summary),
        models=models,
        candidates=candidate_rows(summary),
        metrics=metrics,
        metric=metric,
        scatters=charts.quality_against_speed(models, metric),
        curve=charts.loss_curve(training),
        training=training,
        data=data,
        changes=changes,
        shipped=shipped,
        mistakes=mistakes,
        history=history,
        facts=facts,
        asked=asked,
    )
    return visible(page).encode()


def _history(store: Store, record: RunRecord) -> list[Version]:
    """The last versions up to this run's, newest first. Later ones are left out, so that its report stays the same."""
    log = read_log(store, record.name)
    known = {change.version for change in log.changes if change.when <= (record.finished or change.when)}
    return [log.versions[number] for number in sorted(known, reverse=True)[:_MOST_VERSIONS]]


def _changes(store: Store, record: RunRecord, metric: str) -> dict[str, Any] | None:
    """The rows whose score changed against the version that it fell behind, else production, else the base model."""
    steps = {step.name: step for step in record.steps}
    compared = [rule for rule in (record.gate or {}).get("rules", []) if all(rule["figures"].get("steps", [None]))]
    if compared:
        figures = min(compared, key=lambda rule: (rule["passed"], rule["figures"]["alias"] != PRODUCTION))["figures"]
        names, baseline = figures["steps"], f"{figures['alias']} (version {figures['version']})"
    else:
        names, baseline = [StepId(subject, "scores").name for subject in (TUNED, BASE)], "the base model"
    ours, theirs = (predictions_of(store, steps.get(name)) for name in names)
    if not (ours and theirs):
        return None
    rows = [
        new | {"number": number, "before": old.get("reply", ""), "gain": new["scores"][metric] - old["scores"][metric]}
        for number, (new, old) in enumerate(zip(ours, theirs, strict=True), 1)
        if None not in (new["scores"].get(metric), old["scores"].get(metric))
    ]
    rows.sort(key=lambda row: -abs(row["gain"]))
    groups = {"worse": [row for row in rows if row["gain"] < 0], "better": [row for row in rows if row["gain"] > 0]}
    return {"baseline": baseline, "groups": [(word, len(each), each[:_MOST_ROWS]) for word, each in groups.items()]}
