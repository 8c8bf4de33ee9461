"""A run's outcome as one typed object, gathered from its steps. The gate, the registry and every view read it."""

import math
from typing import Any, Self

from pydantic import Field, model_validator

from tunelathe.model_kinds import ModelKind, kind_named
from tunelathe.pipeline.figures import Figures, ModelResult, TaughtRows, Training
from tunelathe.pipeline.learning import learning_notices
from tunelathe.pipeline.records import RunRecord, RunStatus, StepRecord
from tunelathe.pipeline.verdict import Verdict
from tunelathe.recipe.engines import AUTO
from tunelathe.recipe.gate import FASTEST, USUAL_QUANTIZATION_LOSS
from tunelathe.work.certificate import Certificate
from tunelathe.work.defaults import Defaults
from tunelathe.work.step import (
    BASE,
    BASELINE,
    CHOICE,
    FINETUNE,
    FIRST_CHOICE,
    MERGE,
    REVIEW,
    TEACHER,
    TOKENIZE,
    TUNED,
    StepId,
    Subject,
)

MERGED = "model"
"""The title of the tuned model, wherever an engine's name could stand."""
_NAMED_BY_KEY = (TEACHER.name, BASE.name, TUNED.name)
Metrics = dict[str, Any]
"""A step's metrics, as the store has them."""
_OF_REPLIES = ("intervals", "stopped", "rows", "labels", "macro_f1", "confusions", "no_label_rows", "fields")
_OF_TIMING = ("replay", "hardware", "load_seconds", "prompt_tokens", "output_tokens")


class CandidateResult(Figures):
    """One training of a search, with its figures on the validation rows."""

    name: str
    settings: dict[str, Any]
    chosen: bool
    score: float | None
    loss: float | None
    error: str | None = None


class SearchResult(Figures):
    metric: str | None
    rows: int | None


class RunResult(Figures):
    run: str
    name: str
    kind_name: str = "generator"
    status: RunStatus
    started: str
    finished: str | None = None
    flow_run: str | None = None
    error: str | None = None
    store: str
    base: ModelResult
    tuned: ModelResult
    baseline: ModelResult | None = None
    """What TF-IDF or the commonest answer scores, where the answers are labels."""
    engines: list[ModelResult]
    """In the recipe's order. Under `auto` they are fastest first, and those that lose quality come last."""
    defaults: Defaults | None = None
    gate: Verdict | None = None
    steps: list[StepRecord]
    notices: list[str] = []
    candidates: list[CandidateResult] = []
    search: SearchResult | None = None
    model_labelled: TaughtRows | None = None
    teacher: ModelResult | None = None
    named_engine: str | None = Field(None, exclude=True)
    """The recipe's `gate.engine`."""
    constraint: str | None = Field(None, exclude=True)
    """What replies are kept to, in words."""
    suspects: int = Field(0, exclude=True)
    """How many training rows may be mislabelled."""

    @classmethod
    def of(cls, record: RunRecord, store_url: str = "") -> Self:
        tuned = _tuned_result(record)
        engines = [engine for name in record.engines if (engine := _engine_result(record, name))]
        if record.recipe.get("engines") == AUTO:
            engines.sort(key=lambda engine: (not _keeps_quality(engine, tuned), engine.request_ms or math.inf))
        rows = record.metrics(TOKENIZE)
        result = cls(
            **record.model_dump(include={"run", "name", "status", "started", "finished", "error", "flow_run"}),
            kind_name=record.kind.name,
            store=store_url,
            base=ModelResult(**scores_of(record, BASE)),
            tuned=tuned,
            baseline=_baseline_result(record),
            engines=engines,
            defaults=rows.get("defaults"),
            gate=record.gate,
            steps=list(record.steps),
            named_engine=(record.recipe.get("gate") or {}).get("engine"),
            constraint=rows.get("constraint"),
            suspects=record.metrics(REVIEW).get("suspects", 0),
            **_search(record),
        )
        if rows.get("model_labelled"):
            result.model_labelled = TaughtRows(**rows["model_labelled"])
            result.teacher = ModelResult(name=TEACHER.name, **scores_of(record, TEACHER))
        _add_thresholds(result, record.metrics(FINETUNE).get("thresholds", {}))
        for model in result.choices.values():
            model.certificate = _certificate(record, result.subject_of(model))
        result.notices = list(dict.fromkeys(_notices(record, result)))
        return result

    def to_json(self) -> dict[str, Any]:
        """The document that `run --json` prints. `model_validate` reads it back."""
        return self.model_dump(exclude={key: {"name"} for key in _NAMED_BY_KEY})

    def shipped(self) -> ModelResult | None:
        """What the gate judged, else what gate.engine names, else the first engine, else the tuned model.

        None if the one that is named was not built.
        """
        title = self.gate.engine if self.gate else self.named_engine
        if title is None or (title == FASTEST and title not in self.choices):
            return next(iter(self.choices.values()))
        return self.choices.get(title)

    @property
    def choices(self) -> dict[str, ModelResult]:
        """What it could ship, by title: each engine that was built, and then the tuned model."""
        return {engine.name: engine for engine in self.engines} | {MERGED: self.tuned}

    def title_of(self, model: ModelResult) -> str:
        return MERGED if model is self.tuned else model.name

    def subject_of(self, model: ModelResult) -> Subject:
        return TUNED if model is self.tuned else Subject("engine", model.name)

    @property
    def kind(self) -> ModelKind:
        return kind_named(self.kind_name)

    @property
    def models(self) -> list[ModelResult]:
        """The teacher, the baseline, the base and tuned models and the engines, as far as they have figures."""
        others = (self.teacher, self.baseline, self.base, self.tuned)
        return [each for each in others if each and each.has_figures] + self.engines

    @property
    def training(self) -> Training:
        return Training(**next((step.metrics for step in self.steps if step.id == FINETUNE), {}))

    @property
    def measures_agreement(self) -> bool:
        """Whether held-out answers are a teacher's."""
        return bool(self.model_labelled and self.model_labelled.eval_rows)

    @model_validator(mode="after")
    def _name_models(self) -> Self:
        for key in _NAMED_BY_KEY:
            if model := getattr(self, key):
                model.name = key
        return self


def _add_thresholds(result: RunResult, thresholds: dict[str, float]) -> None:
    for model in (result.tuned, *result.engines):
        for tag, figures in (model.labels or {}).items():
            if tag in thresholds:
                figures.threshold = thresholds[tag]


def _certificate(record: RunRecord, subject: Subject) -> Certificate | None:
    """That of the last step which worked on it."""
    certifying = StepId(subject, "certify")
    if (defer := record.recipe.get("defer")) and certifying not in record.done:
        return Certificate(max_error=defer["max_error"])  # nothing is proven, so all is deferred
    fitted = record.metrics(certifying).get("certificate") or record.metrics(FINETUNE).get("certificate")
    return Certificate(**fitted) if fitted else None


def _tuned_result(record: RunRecord) -> ModelResult:
    figures = scores_of(record, TUNED) | _picked(record.metrics(StepId(TUNED, "certify")), "defer")
    if timings := _torch_timings(record):
        figures |= _picked(timings[0], "speed", *_OF_TIMING) | _picked(record.metrics(MERGE), "bytes")
    return ModelResult(**figures)


def _baseline_result(record: RunRecord) -> ModelResult | None:
    figures = record.metrics(BASELINE)
    return ModelResult(**_picked(figures, "name", "quality", "intervals", "rows", "macro_f1")) if figures else None


def _engine_result(record: RunRecord, name: str) -> ModelResult | None:
    """None if the engine was not built."""
    subject = Subject("engine", name)
    if StepId(subject, "engine") not in record.done:
        return None
    timing = record.metrics(StepId(subject, "speed"))
    engine = ModelResult(
        name=name,
        bytes=record.metrics(StepId(subject, "engine")).get("bytes"),
        fidelity=record.metrics(StepId(subject, "fidelity")).get("fidelity"),
        defer=record.metrics(StepId(subject, "certify")).get("defer"),
        speed=timing.get("speed", []),
        **{key: timing.get(key) for key in _OF_TIMING},
        **{"labels": None, "confusions": None} | scores_of(record, subject),
    )
    peer = next((each["speed"] for each in _torch_timings(record) if each["hardware"] == engine.hardware), ())
    rates = {load["concurrency"]: load["output_tokens_per_s"] for load in peer}
    for load in engine.speed:
        rate = rates.get(load.concurrency)
        load.speedup = load.output_tokens_per_s / rate if rate else None
    return engine


def scores_of(record: RunRecord, subject: Subject) -> Metrics:
    """The fields of a `ModelResult` that come from scoring."""
    replies = record.metrics(StepId(subject, "scores"))
    likelihood = record.metrics(StepId(subject, "likelihood"))
    accuracy = record.kind.accuracy_metric
    figures = _joined(replies, likelihood, accuracy)
    replies_of, likelihood_of = _by_source(replies), _by_source(likelihood)
    for source in sorted(replies_of | likelihood_of):
        joined = _joined(replies_of.get(source, {}), likelihood_of.get(source, {}), accuracy)
        figures.setdefault("sources", []).append({"source": source} | joined)
    if grades := record.metrics(StepId(subject, "grades")):
        figures["judge"] = {"graded_by": "a model"} | grades
    return figures


def _joined(replies: Metrics, likelihood: Metrics, accuracy: str) -> Metrics:
    """The scores of replies, with the loss and the share of pairs that are ranked rightly."""
    figures = {"quality": replies.get("quality")} | _picked(likelihood, "loss")
    if replies.get("rows"):
        figures |= _picked(replies, *_OF_REPLIES)
    if likelihood.get("accuracy") is not None:
        figures["quality"] = (figures["quality"] or {}) | {accuracy: likelihood["accuracy"]}
    if likelihood.get("interval"):
        figures["intervals"] = (figures.get("intervals") or {}) | {accuracy: likelihood["interval"]}
        figures["rows"] = likelihood["rows"]
    return figures


def _torch_timings(record: RunRecord) -> list[Metrics]:
    """The tuned model's, on each kind of hardware."""
    return [step.metrics for step in record.done.values() if (step.subject, step.role) == (TUNED, "speed")]


def _by_source(metrics: Metrics) -> dict[int, Metrics]:
    return {each["source"]: each for each in metrics.get("sources", [])}


def _picked(metrics: Metrics, *names: str) -> Metrics:
    return {name: metrics[name] for name in names if metrics.get(name) is not None}


def _keeps_quality(engine: ModelResult, tuned: ModelResult) -> bool:
    """Whether it is within a point of the tuned model, by the first metric."""
    metric = next(iter(tuned.quality or {}), "")
    return round((tuned.score(metric) or 0) - (engine.score(metric) or 0), 9) <= USUAL_QUANTIZATION_LOSS


def _search(record: RunRecord) -> dict[str, Any]:
    """The fields of a search: the candidates that have been tried, and what they were chosen by."""
    if not record.pins.get("candidates"):
        return {}
    choice = record.metrics(CHOICE) or record.metrics(FIRST_CHOICE)
    candidates = []
    for pinned in record.pins["candidates"]:
        name = pinned["name"]
        steps = [step for step in record.steps if step.subject == Subject("candidate", name)]
        if steps:
            candidate = CandidateResult(
                name=name,
                settings=pinned["settings"],
                chosen=record.chosen.get(CHOICE) == name,
                score=choice.get("scores", {}).get(name),
                loss=choice.get("losses", {}).get(name),
                error=next((step.error for step in steps if step.error), None),
            )
            candidates.append(candidate)
    return {"candidates": candidates, "search": SearchResult(metric=choice.get("metric"), rows=choice.get("rows"))}


def _notices(record: RunRecord, result: RunResult) -> list[str]:
    """The run's and its steps' notices, and those that follow from its figures."""
    notices = record.notices + [text for step in record.steps for text in step.notices]
    for step in record.steps:
        if step.error and (consequence := _consequence(record, step)):
            notices.append(f"{consequence} {step.error}")
    notices += learning_notices(result.training, record.recipe.get("train", {}), result.kind)
    if (taught := result.model_labelled) and taught.eval_rows:
        notices.append(
            f"{taught.eval_rows:,} of the {record.metrics(TOKENIZE)['eval_rows']:,} held-out answers are a teacher's, "
            "so scores on them are agreement with it, and not accuracy. Put rows with true answers in data.eval."
        )
    return notices


def _consequence(record: RunRecord, failed: StepRecord) -> str | None:
    """What follows from a failed step that the run could do without."""
    subject = failed.subject
    if failed.id == REVIEW:
        return "The training rows could not be reviewed."
    if subject == TUNED:
        return "The tuned model was not timed, so no speed-up is given." if failed.role == "speed" else None
    if subject.kind == "candidate" or (subject.kind == "engine" and record.recipe["engines"] == AUTO):
        return f"{subject.name} was tried, and failed."
    if subject.kind == "version":
        return f"Version {subject.name} could not be scored by its {failed.variant}."
    return "The teacher could not be scored." if subject == TEACHER and failed.stage == "benchmark" else None
