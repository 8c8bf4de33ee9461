"""A run's result as the JSON document that `run` and `show` print. Every other view of a result is made from it."""

from typing import Any

from tunelathe.pipeline.records import RunRecord

Figures = dict[str, Any]
_CONDITIONS = ("hardware", "load_seconds", "prompt_tokens", "output_tokens")


def summarize(record: RunRecord, store_url: str) -> dict[str, Any]:
    metrics = {step.name: step.metrics for step in record.steps if step.status != "failed"}
    torch_speeds = [figures for name, figures in metrics.items() if name.startswith("tuned:speed")]
    tuned = _scores(record, metrics, "tuned")
    if torch_speeds:
        tuned |= _picked(torch_speeds[0], "speed", *_CONDITIONS) | _picked(metrics["model"], "bytes")
    engines = [
        {"name": name, "bytes": metrics[name].get("bytes")}
        | _scores(record, metrics, name)
        | {"fidelity": metrics.get(f"{name}:fidelity", {}).get("fidelity")}
        | _speed(metrics.get(f"{name}:speed", {}), torch_speeds)
        for name in record.engines
        if name in metrics
    ]
    notices = record.notices + [text for step in record.steps for text in step.notices]
    notices += [
        f"The tuned model was not timed, so no speed-up is given. {step.error}"
        for step in record.steps
        if step.error and step.name.startswith("tuned:speed")
    ]
    return record.model_dump(include={"run", "name", "status", "started", "finished", "error", "flow_run"}) | {
        "store": store_url,
        "base": _scores(record, metrics, "base"),
        "tuned": tuned,
        "engines": engines,
        "gate": record.gate,
        "steps": [step.model_dump() for step in record.steps],
        "notices": list(dict.fromkeys(notices)),
    }


def _scores(record: RunRecord, metrics: dict[str, Figures], model: str) -> Figures:
    generated, likelihood = metrics.get(f"{model}:quality", {}), metrics.get(f"{model}:likelihood", {})
    name = "pair_accuracy" if record.recipe["train"]["objective"] == "rm" else "preference_accuracy"

    def joined(replies: Figures, scored: Figures) -> Figures:
        details = _picked(replies, "intervals", "stopped", "rows") if replies.get("rows") else {}
        figures: Figures = {"quality": replies.get("quality")} | details | _picked(scored, "loss")
        if scored.get("accuracy") is not None:
            figures["quality"] = (figures["quality"] or {}) | {name: scored["accuracy"]}
        if scored.get("interval"):
            figures |= {"intervals": figures.get("intervals", {}) | {name: scored["interval"]}, "rows": scored["rows"]}
        return figures

    replies, scored = ({each["source"]: each for each in step.get("sources", [])} for step in (generated, likelihood))
    sources = [{"source": n} | joined(replies.get(n, {}), scored.get(n, {})) for n in sorted({*replies, *scored})]
    return joined(generated, likelihood) | ({"sources": sources} if sources else {})


def _speed(own: Figures, torch_speeds: list[Figures]) -> Figures:
    """`speedup` is over the tuned model in torch, and only where both were timed on the same hardware."""
    peer: list[Figures] = next((each["speed"] for each in torch_speeds if each["hardware"] == own.get("hardware")), [])
    rates = {load["concurrency"]: load["output_tokens_per_s"] for load in peer}
    loads = [
        load | {"speedup": load["output_tokens_per_s"] / rate if (rate := rates.get(load["concurrency"])) else None}
        for load in own.get("speed", [])
    ]
    return {"speed": loads} | {name: own.get(name) for name in _CONDITIONS}


def _picked(figures: Figures, *names: str) -> Figures:
    return {name: figures[name] for name in names if figures.get(name) is not None}
