"""Gathers what the gate's rules read: the candidates, the incumbents, and their predictions for today's held-out rows.

An incumbent is a version that the run must not fall behind. It is scored again for each run.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from tunelathe.errors import InputError
from tunelathe.metrics.prediction import Prediction
from tunelathe.model_kinds.base import ModelToScore
from tunelathe.pipeline.figures import ModelResult
from tunelathe.pipeline.graph import scoring_steps
from tunelathe.pipeline.records import StepRecord, made_by, predictions_of
from tunelathe.pipeline.result import RunResult
from tunelathe.pipeline.run import Run
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.gate import PRODUCTION, USUAL_QUANTIZATION_LOSS, Gate
from tunelathe.registry.versions import version_of
from tunelathe.site.machine import Place
from tunelathe.site.model import place
from tunelathe.store.registry import Log, Version
from tunelathe.work.kinds import Toolchain
from tunelathe.work.step import EVAL_ROWS, TOKENIZER, Step, StepId, Subject


@dataclass
class Scored:
    """A version, or what may become one, with the step that scored it. That is None if it could not be scored."""

    run: Run
    version: Version
    step: StepRecord | None

    @functools.cached_property
    def predictions(self) -> list[Prediction]:
        return predictions_of(self.run.store, self.step)


@dataclass
class Candidate(Scored):
    """An engine or a tuned model that the run may ship."""

    result: ModelResult


@dataclass
class Incumbent(Scored):
    alias: str

    @property
    def title(self) -> str:
        return f"{self.alias} (version {self.version.number})"

    @property
    def share_left_out(self) -> float | None:
        """Of the held-out rows of its own run."""
        record = made_by(self.run.store, self.version)
        return record.share_left_out if record else None


class Evidence:
    """All that is known of a run and of the registry at one moment."""

    def __init__(self, run: Run, log: Log) -> None:
        assert run.recipe.gate is not None
        self.run = run
        self.log = log
        self.result = RunResult.of(run.record)
        self.metric = self.result.kind.gate_metric(run.recipe)
        self.chooses_fastest = run.recipe.promotes_fastest and bool(self.result.engines)
        self.gate: Gate = run.recipe.gate
        if self.chooses_fastest and self.gate.max_quantization_loss is None:
            self.gate = self.gate.model_copy(update={"max_quantization_loss": USUAL_QUANTIZATION_LOSS})

    @functools.cached_property
    def candidates(self) -> list[Candidate]:
        models = self.result.engines if self.chooses_fastest else [self.result.shipped()]
        return [self._candidate(model) for model in models if model]

    @functools.cached_property
    def incumbents(self) -> list[Incumbent]:
        """The version that the run would replace, and the one in production."""
        aliases = dict.fromkeys([self.gate.promote or PRODUCTION, PRODUCTION])
        return [self._incumbent(alias) for alias in aliases if alias in self.log.aliases]

    def rivals_of(self, candidate: Candidate) -> list[Incumbent]:
        """The incumbents that are not the very same files."""
        return [each for each in self.incumbents if each.version.digest != candidate.version.digest]

    def ways_to_score(self, version: Version) -> Iterator[list[Step]]:
        """Steps that can score a released version, best first: by its engine, then by its merged weights."""
        run = self.run
        scored = functools.partial(
            ModelToScore,
            Subject("version", str(version.number)),
            {"eval": EVAL_ROWS},
            retokenize=version.folders["tokenizer"] != run.record.digest(TOKENIZER),
        )
        tokenizer = {"tokenizer": version.folders["tokenizer"]}
        models = []
        engine = version.engine_settings
        if engine and (where := self._place_for(engine)):
            toolchain = Toolchain(**version.toolchain) if version.toolchain else None
            models.append(scored(where, engine, toolchain, tokenizer | {"engine": version.digest}))
        if "model" in version.folders:
            models.append(scored(run.pins.scoring, given=tokenizer | {"weights": version.folders["model"]}))
        return filter(None, (scoring_steps(model, run.recipe, run.pins) for model in models))

    def _candidate(self, model: ModelResult) -> Candidate:
        step = StepId(self.result.subject_of(model), self.result.kind.judged_role)
        version = version_of(self.run.record, self.result.title_of(model))
        return Candidate(self.run, version, self.run.record.done.get(step), model)

    def _incumbent(self, alias: str) -> Incumbent:
        version = self.log.versions[self.log.aliases[alias]]
        scored = (self.run.record.done.get(way[-1].id) for way in self.ways_to_score(version))
        return Incumbent(self.run, version, next(filter(None, scored), None), alias)

    def _place_for(self, engine: AnyEngine) -> Place | None:
        """Where this run measures such an engine, or else any place that could."""
        for placed in self.run.pins.engines:
            if placed.engine.needed_labels == engine.needed_labels and placed.engine.backend == engine.backend:
                return placed.benchmark
        try:
            return place(self.run.site, engine.needed_labels, engine.title)
        except InputError:
            return None
