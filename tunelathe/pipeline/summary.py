"""A run's result as the JSON document that `run` and `show` print. Every other view of a result is made from it."""

from typing import Any

from tunelathe.pipeline.records import RunRecord


def summarize(record: RunRecord, store_url: str) -> dict[str, Any]:
    steps = {step.name: step for step in record.steps}

    def metric(step: str, name: str) -> Any:
        return steps[step].metrics.get(name) if step in steps else None

    def scores(model: str) -> dict[str, Any]:
        quality, loss = metric(f"{model}:quality", "quality"), metric(f"{model}:likelihood", "loss")
        if (accuracy := metric(f"{model}:likelihood", "accuracy")) is not None:
            rewards = record.recipe["train"]["objective"] == "rm"
            quality = (quality or {}) | {"pair_accuracy" if rewards else "preference_accuracy": accuracy}
        return {"quality": quality} | ({} if loss is None else {"loss": loss})

    engines = [
        {
            "name": name,
            "bytes": metric(name, "bytes"),
            "quality": metric(f"{name}:quality", "quality"),
            "fidelity": metric(f"{name}:fidelity", "fidelity"),
            "speed": metric(f"{name}:speed", "speed") or [],
            "hardware": metric(f"{name}:speed", "hardware"),
        }
        for name in record.engines
        if name in steps and steps[name].status != "failed"
    ]
    return record.model_dump(include={"run", "name", "status", "started", "finished", "error", "flow_run"}) | {
        "store": store_url,
        "base": scores("base"),
        "tuned": scores("tuned"),
        "engines": engines,
        "gate": None,
        "steps": [step.model_dump() for step in record.steps],
        "notices": list(dict.fromkeys(record.notices + [text for step in record.steps for text in step.notices])),
    }
