"""A run's result as the JSON document that `run` and `show` print. Every other view of a result is made from it."""

import math
from typing import Any

from tunelathe.pipeline.learning import learning_notices
from tunelathe.pipeline.records import RunRecord
from tunelathe.recipe.engines import AUTO
from tunelathe.recipe.gate import USUAL_QUANTIZATION_LOSS
from tunelathe.work.step import (
    BASE,
    CHOICE,
    FINETUNE,
    FIRST_CHOICE,
    MERGE,
    TEACHER,
    TOKENIZE,
    TUNED,
    StepId,
    Subject,
)

Figures = dict[str, Any]
_LEAST_AGREEMENT = 0.7  # a broken conversion agrees with the tuned model far less often, a sound one far more
_BREAKDOWN = ("labels", "macro_f1", "confusions", "no_label_rows", "fields")
_CONDITIONS = ("hardware", "load_seconds", "prompt_tokens", "output_tokens")


def summarize(record: RunRecord, store_url: str) -> dict[str, Any]:
    done = record.done
    torch_speeds = [step.metrics for step in done.values() if (step.subject, step.role) == (TUNED, "speed")]
    tuned = scores_of(record, TUNED)
    if torch_speeds:
        tuned |= _picked(torch_speeds[0], "speed", "replay", *_CONDITIONS) | _picked(record.metrics(MERGE), "bytes")
    engines = [
        {"name": engine.name, "bytes": built.metrics.get("bytes"), "labels": None, "confusions": None}
        | scores_of(record, engine)
        | {"fidelity": record.metrics(StepId(engine, "fidelity")).get("fidelity")}
        | _speed(record.metrics(StepId(engine, "speed")), torch_speeds)
        for engine in (Subject("engine", name) for name in record.engines)
        if (built := done.get(StepId(engine, "engine")))
    ]
    notices = record.notices + [text for step in record.steps for text in step.notices]
    if record.recipe.get("engines") == AUTO:
        engines.sort(key=lambda engine: (not _keeps_quality(engine, tuned), replay_ms(engine) or math.inf))
        failed = [step for step in record.steps if step.error and step.subject.kind == "engine"]
        notices += [f"{step.subject.name} was tried, and failed. {step.error}" for step in failed]
    notices += [
        f"The tuned model was not timed, so no speed-up is given. {step.error}"
        for step in record.steps
        if step.error and (step.subject, step.role) == (TUNED, "speed")
    ]
    notices += [
        f"The teacher could not be scored. {step.error}"
        for step in record.steps
        if step.error and step.subject == TEACHER and step.stage == "benchmark"
    ]
    notices += [
        f"Version {step.subject.name} could not be scored by its {step.variant}. {step.error}"
        for step in record.steps
        if step.error and step.subject.kind == "version"
    ]
    if losses := (training := record.metrics(FINETUNE)).get("losses"):
        is_cut_back = training.get("kept_step", len(losses)) < len(losses)  # the held-out loss had stopped falling
        notices += [] if is_cut_back else learning_notices(losses, record.recipe["train"])
    further = _search(record) | _teaching(record, notices)
    notices += [
        f"{each['name']} was tried, and failed. {each['error']}"
        for each in further.get("candidates", ())
        if each["error"]
    ]
    return record.model_dump(include={"run", "name", "status", "started", "finished", "error", "flow_run"}) | {
        "store": store_url,
        "base": scores_of(record, BASE),
        "tuned": tuned,
        "engines": engines,
        "defaults": record.metrics(TOKENIZE).get("defaults"),
        "gate": record.gate,
        "steps": [step.model_dump() for step in record.steps],
        "notices": list(dict.fromkeys(notices)),
        **further,
    }


def _search(record: RunRecord) -> Figures:
    """The candidates that have been tried, with their figures on the validation rows."""
    choice, candidates = record.metrics(CHOICE) or record.metrics(FIRST_CHOICE), []
    for each in record.pins.get("candidates", []):
        name, subject = each["name"], Subject("candidate", each["name"])
        if steps := [step for step in record.steps if step.subject == subject]:
            candidates.append(
                {"name": name, "settings": each["settings"], "chosen": record.chosen.get(CHOICE) == name}
                | {"score": choice.get("scores", {}).get(name), "loss": choice.get("losses", {}).get(name)}
                | {"error": next((step.error for step in steps if step.error), None)}
            )
    if not record.pins.get("candidates"):
        return {}
    return {"candidates": candidates, "search": {"metric": choice.get("metric"), "rows": choice.get("rows")}}


def _teaching(record: RunRecord, notices: list[str]) -> Figures:
    rows = record.metrics(TOKENIZE)
    if not (taught := rows.get("model_labelled")):
        return {}
    if taught["eval_rows"]:
        notices.append(
            f"{taught['eval_rows']:,} of the {rows['eval_rows']:,} held-out answers are a teacher's, so scores on them "
            "are agreement with it, and not accuracy. Put rows with true answers in data.eval."
        )
    if lost := taught.get("eval_rows_lost"):
        notices.append(f"The teacher gave no usable answer to {lost:,} more held-out rows, so no score counts those.")
    return {"model_labelled": taught, "teacher": scores_of(record, TEACHER)}


def measures_agreement(summary: dict[str, Any]) -> bool:
    """Whether held-out answers are a teacher's."""
    return bool(summary.get("model_labelled", {}).get("eval_rows"))


def replay_ms(model: Figures) -> float | None:
    """The median time of a held-out request."""
    return float(model["replay"]["latency_ms"]["p50"]) if model.get("replay") else None


def _keeps_quality(engine: Figures, tuned: Figures) -> bool:
    """Whether it is within a point of the tuned model, by the first metric."""
    ours, theirs = (next(iter((model["quality"] or {}).values()), None) or 0 for model in (engine, tuned))
    return round(theirs - ours, 9) <= USUAL_QUANTIZATION_LOSS


def models_in(summary: dict[str, Any]) -> list[Figures]:
    """The teacher, the base and tuned models and the engines, as far as they have figures, each with its `name`."""
    names = ("teacher", "base", "tuned")
    models = [{"name": name} | summary[name] for name in names if any(summary.get(name, {}).values())]
    return [*models, *summary["engines"]]


def shipped_model(summary: dict[str, Any]) -> Figures:
    """What the gate judged, or else the first engine, or else the tuned model."""
    models: list[Figures] = [*summary["engines"], {"name": "tuned"} | summary["tuned"]]
    judged = (summary["gate"] or {}).get("engine")
    return next((model for model in models if judged in (None, model["name"])), models[-1])


def scores_of(record: RunRecord, subject: Subject) -> Figures:
    generated, likelihood = record.metrics(StepId(subject, "scores")), record.metrics(StepId(subject, "likelihood"))
    name = "pair_accuracy" if likelihood and record.recipe["train"]["objective"] == "rm" else "preference_accuracy"

    def joined(replies: Figures, scored: Figures) -> Figures:
        details = _picked(replies, "intervals", "stopped", "rows", *_BREAKDOWN) if replies.get("rows") else {}
        figures: Figures = {"quality": replies.get("quality")} | details | _picked(scored, "loss")
        if scored.get("accuracy") is not None:
            figures["quality"] = (figures["quality"] or {}) | {name: scored["accuracy"]}
        if scored.get("interval"):
            figures |= {"intervals": figures.get("intervals", {}) | {name: scored["interval"]}, "rows": scored["rows"]}
        return figures

    replies, scored = ({each["source"]: each for each in step.get("sources", [])} for step in (generated, likelihood))
    sources = [{"source": n} | joined(replies.get(n, {}), scored.get(n, {})) for n in sorted({*replies, *scored})]
    figures = joined(generated, likelihood) | ({"sources": sources} if sources else {})
    if grades := record.metrics(StepId(subject, "grades")):
        figures["judge"] = {"graded_by": "a model"} | grades
    return figures


def _speed(own: Figures, torch_speeds: list[Figures]) -> Figures:
    """An engine's speed figures. `speedup` is over the tuned model in torch, where both had the same hardware."""
    peer: list[Figures] = next((each["speed"] for each in torch_speeds if each["hardware"] == own.get("hardware")), [])
    rates = {load["concurrency"]: load["output_tokens_per_s"] for load in peer}
    loads = [
        load | {"speedup": load["output_tokens_per_s"] / rate if (rate := rates.get(load["concurrency"])) else None}
        for load in own.get("speed", [])
    ]
    return {"speed": loads} | {name: own.get(name) for name in ("replay", *_CONDITIONS)}


def _picked(figures: Figures, *names: str) -> Figures:
    return {name: figures[name] for name in names if figures.get(name) is not None}


def engine_fault(engine: Figures) -> str | None:
    """Why an engine's figures do not show that its backend works, for `doctor --check`."""
    if not engine["fidelity"]:
        return f"{engine['name']} was not compared with the tuned model. Use a recipe with held-out rows."
    if (top1 := engine["fidelity"]["top1"]) < _LEAST_AGREEMENT:
        return f"{engine['name']} picks the tuned model's next token only {top1:.0%} of the time."
    return None
