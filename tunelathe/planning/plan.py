"""The document that `plan` prints: every problem at once, and what each step would do."""

import os
from typing import Any

from tunelathe.backends.protocol import backend_of
from tunelathe.errors import InputError, Problems
from tunelathe.models.folder import TOKENIZER, TOKENIZER_SOURCES, missing_parts
from tunelathe.pipeline.names import name_problems
from tunelathe.pipeline.pins import pin
from tunelathe.planning.choice import settled
from tunelathe.planning.forecast import Forecast
from tunelathe.planning.preflight import Preflight, is_checked_alike, preflights
from tunelathe.recipe.engines import AUTO, AnyEngine
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Train
from tunelathe.site.model import Site
from tunelathe.store.store import open_store
from tunelathe.train.fit import PROCESS_BYTES, device_of, merging_bytes, peak_bytes
from tunelathe.work import kinds
from tunelathe.work.step import FINETUNE, GATE, Step

_TOKEN_BYTES = 4.2
_MANY_ROWS = 10**6


def make_plan(recipe: Recipe, site: Site, store_url: str | os.PathLike[str] | None) -> dict[str, Any]:
    problems, store = Problems(), None
    notices: list[str] = []
    try:
        store = open_store(store_url, site)
        store.storage.check_writable()
    except InputError as error:
        problems.append(str(error))
    access = site.access()
    pinned = None
    with problems.noted():
        recipe, access, pinned = settled(recipe, site, store, access, notices)
    if recipe.model.source == AUTO:  # the rows could not be read, and all else follows from the model
        model = dict.fromkeys(("architecture", "parameters"))
        return {"ok": False, "name": recipe.name, "model": model, "steps": [], "problems": problems, "notices": notices}
    pins = pin(recipe, site, store, access, notices, problems, pinned=pinned)
    checks = preflights(recipe, pins, store, problems, None)
    preflight = checks[0]
    if pins.has_model and missing_parts(preflight.files, ""):
        is_tokenized = TOKENIZER in preflight.files
        unchecked = "" if is_tokenized else " Rows were read but not tokenized, so their lengths are unchecked."
        notices.append(f"The model is only a description, and `run` needs its weights and tokenizer.{unchecked}")
    for each in checks:
        each.check_rows()
        each.check_loads()
        each.check_training()
        notices += each.notices
    notices = preflight.gate_warnings + notices + preflight.warnings
    if store:
        problems += name_problems(store, recipe)
    if preflight.sample and not preflight.sample.is_whole:
        notices.append("Only the first rows of each source were tokenized. The run checks them all before it trains.")
    steps = [_step(each, _check_of(each.step, checks)) for each in preflight.steps.values()]
    if recipe.gate:
        unknown = dict.fromkeys(("pool", "memory_bytes", "artifact_bytes"))
        steps.append({"stage": "gate", "name": GATE.name, "status": "run", "why": "decided on every run"} | unknown)
    skeleton, footprint = preflight.skeleton, preflight.footprint
    declared = next(iter(preflight.config.get("architectures") or []), None)
    model = {
        "architecture": skeleton.architecture if skeleton else declared,
        "parameters": footprint.parameters if footprint else skeleton and skeleton.parameters,
    }
    findings = {"problems": list(dict.fromkeys(problems)), "notices": list(dict.fromkeys(notices))}
    search = {"search": _search_cost(recipe, preflight)} if pins.candidates else {}
    return {"ok": not problems, "name": recipe.name, "model": model, "steps": steps} | search | findings


def _search_cost(recipe: Recipe, preflight: Preflight) -> dict[str, Any]:
    """`cost` counts the rows that are still to be trained on, in units of the recipe's training without the search."""
    rows = preflight.rows or _MANY_ROWS

    def epochs(train: Train) -> float:
        return train.total_steps(rows) / train.steps_per_epoch(rows)

    trainings = [each for step, each in preflight.steps.items() if step.role == "adapter" and step != FINETUNE]
    left = [
        each.step.work.train for each in trainings if isinstance(each.step.work, kinds.Finetune) and not each.stored
    ]
    cost = round(sum(map(epochs, left)) / epochs(recipe.train), 1)
    return {"candidates": len(trainings), "stored": len(trainings) - len(left), "cost": cost}


def _check_of(step: Step, checks: list[Preflight]) -> Preflight:
    """The check that has seen the model of a step."""
    own = next((each for each in checks[0].pins.candidates if each.name == step.id.subject.name), None)
    if own:
        return next((each for each in checks if is_checked_alike(own, each.recipe)), checks[0])
    return next((each for each in checks if each.pins.model == step.work), checks[0])


def _step(each: Forecast, preflight: Preflight) -> dict[str, Any]:
    step, (memory, size) = each.step, _estimate(each.step, preflight)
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


def _estimate(step: Step, preflight: Preflight) -> tuple[float | None, float | None]:
    """A step's peak memory and its artifact's size, in bytes. None where too little is known, or there is no artifact.

    Training's memory and all sizes are checked by benchmarks/estimates.py. The other steps' memory is a rule of thumb.
    """
    work, model, train = step.work, preflight.footprint, preflight.recipe.train
    tokenizer = sum(file.size() for name, file in preflight.files.items() if name in TOKENIZER_SOURCES)
    if isinstance(work, kinds.FetchData):
        return PROCESS_BYTES, sum(file.size for file in work.files.values()) or None
    if isinstance(work, kinds.Tokenize):
        sample = preflight.sample
        tokens = sample.report.training_tokens if sample and sample.is_whole else None
        return PROCESS_BYTES, tokens and tokenizer + tokens * _TOKEN_BYTES
    if isinstance(work, kinds.Split | kinds.Baseline | kinds.Review | kinds.Quality | kinds.Select | kinds.Certify):
        return PROCESS_BYTES, None
    if (
        model is None or step.id.subject.kind == "respondent" or isinstance(work, kinds.Grade | kinds.Label)
    ):  # another model
        return None, None
    device = device_of(preflight.pins.finetune, train.processes)
    merged = model.parameters * (2 if device.is_gpu else 4)
    tensor_by_tensor = merging_bytes(model)

    def built(engine: AnyEngine) -> float:
        return backend_of(engine).estimate_bytes(engine, model.weights) + tokenizer

    match work:
        case kinds.FetchModel():
            stored = preflight.skeleton and preflight.skeleton.bytes
            each = 2 if "16" in str(preflight.config.get("dtype") or preflight.config.get("torch_dtype")) else 4
            return PROCESS_BYTES, (stored or each * model.parameters) + tokenizer
        case kinds.Finetune():
            return peak_bytes(model, train, device), 4 * (model.adapter if "lora" in train.method else model.parameters)
        case kinds.Merge():
            return tensor_by_tensor, merged + tokenizer
        case kinds.Build(engine=engine) if engine.backend == "gguf":
            return tensor_by_tensor, built(engine)
        case kinds.Build(engine=engine) | kinds.Convert(engine=engine):
            copies = 8 if engine.backend == "onnx" else 3
            return PROCESS_BYTES + copies * model.parameters, built(engine)
        case kinds.Generate(engine=engine) | kinds.Speed(engine=engine) if engine:
            return PROCESS_BYTES + 1.3 * built(engine), None
        case kinds.Fidelity(engine=engine):
            return PROCESS_BYTES + 1.3 * max(merged, built(engine)), None
    return PROCESS_BYTES + 1.3 * merged, None
