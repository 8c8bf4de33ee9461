"""Says which steps the store already has, and why the others would run, without running any."""

from dataclasses import dataclass

from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.explain import why_it_runs
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import latest_keys
from tunelathe.pipeline.trainings import Chosen
from tunelathe.recipe.model import Recipe
from tunelathe.store.store import Manifest, Store
from tunelathe.work.step import Step, StepId


@dataclass(frozen=True)
class Forecast:
    step: Step
    stored: Manifest | None
    why: str


def forecast(recipe: Recipe, pins: Pins, store: Store | None, until: str | None = None) -> dict[StepId, Forecast]:
    """A search is followed through as many of its choices as are stored."""
    chosen: Chosen = {}
    while True:
        found = forecast_steps(steps_of(recipe, pins, until, chosen), store, recipe.name)
        if (made := choices_in(found)) == chosen:
            return found
        chosen = made


def choices_in(steps: dict[StepId, Forecast]) -> Chosen:
    return {step: each.stored.metrics["chosen"] for step, each in steps.items() if each.step.chooses and each.stored}


def forecast_steps(steps: list[Step], store: Store | None, name: str) -> dict[StepId, Forecast]:
    if store is None:
        return {step.id: Forecast(step, None, "the store cannot be read") for step in steps}
    latest = latest_keys(store, name).keys
    found: dict[StepId, Forecast] = {}
    outputs: dict[StepId, dict[str, str]] = {}
    for step in steps:
        if waiting := sorted(source.name for source in step.sources - outputs.keys()):
            follows = "the candidates" if step.chooses else " and ".join(waiting)
            found[step.id] = Forecast(step, None, f"follows {follows}" if step.name in latest else "first run")
            continue
        inputs = {name: outputs[at][output] for name, (at, output) in step.reads.items()}
        request = Request(step.work, inputs | step.given)
        if stored := request.stored(store):
            outputs[step.id] = stored.outputs
        why = "stored" if stored else why_it_runs(store, latest.get(step.name), request)
        found[step.id] = Forecast(step, stored, why)
    return found
