"""The document that `plan` prints: every problem at once, and what each step would do."""

import os
from typing import Any

from tunelathe.errors import InputError
from tunelathe.models.layout import TOKENIZER, missing_parts
from tunelathe.pipeline.checks import Survey
from tunelathe.pipeline.estimates import estimate
from tunelathe.pipeline.forecast import Forecast, forecast
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import pin
from tunelathe.pipeline.problems import Problems
from tunelathe.pipeline.versions import shared_name_notices
from tunelathe.recipe.model import Recipe
from tunelathe.site.model import Site
from tunelathe.store.store import open_store


def make_plan(recipe: Recipe, site: Site, store_url: str | os.PathLike[str] | None) -> dict[str, Any]:
    problems, store = Problems(), None
    notices: list[str] = []
    try:
        store = open_store(store_url, site)
        store.backend.check_writable()
    except InputError as error:
        problems.append(str(error))
    pins = pin(recipe, site, store, site.access(), notices, problems)
    survey = Survey(recipe, pins, store, problems, forecast(steps_of(recipe, pins), store, recipe.name), notices)
    if pins.has_model and missing_parts(survey.files, ""):
        unchecked = (
            "" if TOKENIZER in survey.files else " Rows were read but not tokenized, so their lengths are unchecked."
        )
        notices.append(f"The model is only a description, and `run` needs its weights and tokenizer.{unchecked}")
    survey.check_rows()
    survey.check_loads()
    survey.check_training()
    notices += survey.warnings
    if store and recipe.gate:
        notices += shared_name_notices(store, recipe, recipe.gate.promote)
    if survey.sample and not survey.sample.is_whole:
        notices.append("Only the first rows of each source were tokenized. The run checks them all before it trains.")
    steps = [_step(each, survey) for each in survey.steps.values()]
    if recipe.gate:
        unknown = dict.fromkeys(("pool", "memory_bytes", "artifact_bytes"))
        steps.append({"stage": "gate", "name": "gate", "status": "run", "why": "decided on every run"} | unknown)
    skeleton, footprint = survey.skeleton, survey.footprint
    model = {
        "architecture": skeleton.architecture
        if skeleton
        else next(iter(survey.config.get("architectures") or []), None),
        "parameters": footprint.parameters if footprint else skeleton and skeleton.parameters,
    }
    findings = {"problems": list(dict.fromkeys(problems)), "notices": list(dict.fromkeys(notices))}
    return {"ok": not problems, "name": recipe.name, "model": model, "steps": steps} | findings


def _step(each: Forecast, survey: Survey) -> dict[str, Any]:
    step, (memory, size) = each.step, estimate(each.step, survey)
    if each.stored:
        size = each.stored.metrics.get("bytes", size)
    return {
        "stage": step.stage,
        "name": step.name,
        "status": "cached" if each.stored else "run",
        "why": each.why,
        "pool": step.place.pool,
        "memory_bytes": memory and round(memory),
        "artifact_bytes": size and round(size),
    }
