"""Says which steps the store already has, and why the others would run, without running any."""

from dataclasses import dataclass

from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.explain import why_it_runs
from tunelathe.pipeline.records import latest_keys
from tunelathe.pipeline.step import Step
from tunelathe.store.store import Manifest, Store


@dataclass(frozen=True)
class Forecast:
    step: Step
    stored: Manifest | None
    why: str


def forecast(steps: list[Step], store: Store | None, name: str) -> dict[str, Forecast]:
    if store is None:
        return {step.name: Forecast(step, None, "the store cannot be read") for step in steps}
    latest = latest_keys(store, name).keys
    found: dict[str, Forecast] = {}
    for step in steps:
        sources = {name: found[output.step].stored for name, output in step.reads.items()}
        if waiting := sorted({step.reads[name].step for name, stored in sources.items() if stored is None}):
            why = f"follows {' and '.join(waiting)}" if step.name in latest else "first run"
            found[step.name] = Forecast(step, None, why)
            continue
        inputs = {name: stored.outputs[step.reads[name].name] for name, stored in sources.items() if stored}
        request = Request(step.work, inputs | step.given)
        stored = request.stored(store)
        found[step.name] = Forecast(
            step, stored, "stored" if stored else why_it_runs(store, latest.get(step.name), request)
        )
    return found
