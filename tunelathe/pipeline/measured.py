"""Gathers each model's figures from the steps that measured it."""

from typing import Any

from tunelathe.pipeline.figures import ModelResult
from tunelathe.pipeline.records import RunRecord
from tunelathe.work.step import MERGE, TUNED, StepId, Subject

Metrics = dict[str, Any]
"""A step's metrics, as the store has them."""
_OF_REPLIES = ("intervals", "stopped", "rows", "labels", "macro_f1", "confusions", "no_label_rows", "fields")
_OF_TIMING = ("replay", "hardware", "load_seconds", "prompt_tokens", "output_tokens")


def tuned_result(record: RunRecord) -> ModelResult:
    figures = scores_of(record, TUNED)
    if timings := _torch_timings(record):
        figures |= _picked(timings[0], "speed", *_OF_TIMING) | _picked(record.metrics(MERGE), "bytes")
    return ModelResult(**figures)


def engine_result(record: RunRecord, name: str) -> ModelResult | None:
    """None if the engine was not built."""
    subject = Subject("engine", name)
    if StepId(subject, "engine") not in record.done:
        return None
    timing = record.metrics(StepId(subject, "speed"))
    engine = ModelResult(
        name=name,
        bytes=record.metrics(StepId(subject, "engine")).get("bytes"),
        fidelity=record.metrics(StepId(subject, "fidelity")).get("fidelity"),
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
