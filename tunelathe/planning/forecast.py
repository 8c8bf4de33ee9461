"""Says which steps the store already has, and why the others would run, without running any."""

from dataclasses import dataclass

from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.explain import why_it_runs
from tunelathe.pipeline.records import latest_keys
from tunelathe.pipeline.step import Output, Step, StepId
from tunelathe.store.store import Manifest, Store


@dataclass(frozen=True)
class Forecast:
    step: Step
    stored: Manifest | None
    why: str


def forecast(steps: list[Step], store: Store | None, name: str) -> dict[StepId, Forecast]:
    if store is None:
        return {step.id: Forecast(step, None, "the store cannot be read") for step in steps}
    latest = latest_keys(store, name).keys
    found: dict[StepId, Forecast] = {}
    outputs: dict[StepId, dict[str, str]] = {}

    def digest_of(output: Output) -> str:
        return outputs[output.step][output.name]

    for step in steps:
        if waiting := sorted(source.name for source in step.sources - outputs.keys()):
            found[step.id] = Forecast(
                step, None, f"follows {' and '.join(waiting)}" if step.name in latest else "first run"
            )
            continue
        request = Request(step.work, {name: digest_of(output) for name, output in step.reads.items()} | step.given)
        if stored := request.stored(store):
            outputs[step.id] = step.outputs(stored, digest_of)
        found[step.id] = Forecast(
            step, stored, "stored" if stored else why_it_runs(store, latest.get(step.name), request)
        )
    return found
