"""The versions that a run must not fall behind, and the steps that score them again on today's held-out rows."""

from collections.abc import Iterator

from tunelathe.errors import InputError
from tunelathe.pipeline.graph import scoring_of
from tunelathe.pipeline.run import Run
from tunelathe.pipeline.step import HELD_OUT, TOKENIZER, Step
from tunelathe.recipe.engines import Engine
from tunelathe.recipe.gate import PRODUCTION
from tunelathe.site.machine import Place
from tunelathe.site.placement import place
from tunelathe.store.registry import Log, Version
from tunelathe.work.benchmark import Quality
from tunelathe.work.model import Likelihood


def rivals_of(run: Run, log: Log) -> dict[str, Version]:
    """By alias: production, and whatever the run would replace."""
    assert run.recipe.gate is not None
    aliases = dict.fromkeys([run.recipe.gate.promote or PRODUCTION, PRODUCTION])
    return {alias: log.versions[log.aliases[alias]] for alias in aliases if alias in log.aliases}


def ways_to_score(run: Run, version: Version) -> Iterator[Step]:
    """By its engine first. Its merged weights serve if that fails."""
    name, folders, scoring = f"v{version.number}", version.folders, scoring_of(run.recipe)
    assert scoring is not None
    rows, own = {"eval": HELD_OUT["eval"]}, {"tokenizer": folders["tokenizer"]}
    weights = own | {"weights": folders["model"]} if "model" in folders else None
    retokenize = folders["tokenizer"] != run.record.step(TOKENIZER.step).outputs[TOKENIZER.name]
    if run.recipe.train.objective == "rm":
        if weights and not retokenize:  # pairs are stored only as token ids
            work = Likelihood(objective="rm")
            yield Step(f"{name}:weights:likelihood", work, rows, run.pins.scoring, given=weights, optional=True)
        return
    common = {"benchmark": scoring, "retokenize": retokenize}
    if version.engine:
        built = Quality.model_validate(common | {"engine": version.engine, "toolchain": version.toolchain})
        if built.engine and (where := _place(run, built.engine)):
            given = own | {"engine": folders["engine"]}
            yield Step(f"{name}:engine:quality", built, rows, where, given=given, optional=True)
    if weights:
        merged = Quality.model_validate(common | {"engine": None})
        yield Step(f"{name}:weights:quality", merged, rows, run.pins.scoring, given=weights, optional=True)


def _place(run: Run, engine: Engine) -> Place | None:
    for placed in run.pins.engines:
        if placed.engine.needed_labels == engine.needed_labels and placed.engine.backend == engine.backend:
            return placed.benchmark
    try:
        return place(run.site, engine.needed_labels, engine.title)
    except InputError:
        return None
