"""Gathers what the gate's rules read: the candidates, the incumbents, and their predictions for today's held-out rows.

An incumbent is a version that the run must not fall behind. It is scored again for each run. So is the reference, an
older version that keeps small losses from adding up.
"""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from tunelathe.data.trained_answers import Labels
from tunelathe.errors import InputError
from tunelathe.metrics.prediction import Pair, Prediction, distinct_pairs
from tunelathe.model_kinds.base import ModelToScore
from tunelathe.pipeline.figures import ModelResult
from tunelathe.pipeline.graph import scoring_steps
from tunelathe.pipeline.records import RunRecord, StepRecord, made_by, predictions_of, trained_rows
from tunelathe.pipeline.result import RunResult
from tunelathe.pipeline.run import Run
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.gate import PRODUCTION, USUAL_QUANTIZATION_LOSS, Gate
from tunelathe.registry.learned import LearnedRows, learned_rows, maker_of, stored_cases
from tunelathe.registry.versions import began_before, version_of
from tunelathe.site.machine import Place
from tunelathe.site.model import place
from tunelathe.store.registry import Log
from tunelathe.store.version import Version
from tunelathe.work.step import EVAL_ROWS, TOKENIZER, Step, StepId, Subject


@dataclass
class Scored:
    """A model, with the step that scored it. That is None if it was not scored."""

    run: Run
    step: StepRecord | None

    @functools.cached_property
    def predictions(self) -> list[Prediction]:
        return predictions_of(self.run.store, self.step)


@dataclass
class Candidate(Scored):
    """An engine or a tuned model that the run may ship."""

    version: Version
    result: ModelResult


@dataclass
class Incumbent(Scored):
    version: Version
    alias: str | None
    """None for the reference."""

    @property
    def title(self) -> str:
        number = self.version.number
        return f"{self.alias} (version {number})" if self.alias else f"the reference (version {number})"

    @functools.cached_property
    def record(self) -> RunRecord | None:
        return made_by(self.run.store, self.version)


class Evidence:
    """All that is known of a run and of the registry at one moment."""

    def __init__(self, run: Run, log: Log) -> None:
        assert run.recipe.gate is not None
        self.run = run
        self.log = log
        self.result = RunResult.of(run.record)
        self.metric = self.result.kind.gate_metric(run.recipe)
        self.chooses_fastest = run.recipe.promotes_fastest and bool(self.result.engines)
        self.written_gate: Gate = run.recipe.gate
        self.gate = self.written_gate
        self._learned: dict[str, LearnedRows] = {}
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
        return [self._incumbent(self.log.aliases[alias], alias) for alias in aliases if alias in self.log.aliases]

    @functools.cached_property
    def reference(self) -> Incumbent | None:
        """That of the first incumbent, which may be its own."""
        if not self.incumbents:
            return None
        number = self.log.reference(self.incumbents[0].alias or "")
        return next((each for each in self.incumbents if each.version.number == number), self._incumbent(number, None))

    @functools.cached_property
    def labels(self) -> Labels:
        """Those of the training rows."""
        return trained_rows(self.run.store, self.run.record).labels()

    @property
    def has_labels(self) -> bool:
        """With rewards, the answers are not what the model is meant to write."""
        return bool(self.result.tuned.labels) and not self.run.recipe.rewards

    def is_released(self, candidate: Candidate) -> bool:
        """Whether the alias that the run would move has those very files, so that passing would change nothing."""
        return self.log.aliases.get(self.gate.promote or PRODUCTION, 0) == self.log.number_of(candidate.version)

    def is_outdated(self, incumbent: Incumbent) -> bool:
        """Whether the fallback's answers, which this run learned, have changed since an incumbent was made."""
        traffic = self.result.defaults and self.result.defaults.traffic
        return bool(traffic and traffic.changed and began_before(incumbent.version, traffic.changed))

    def reference_for(self, candidate: Candidate) -> Incumbent | None:
        """The reference, unless comparing with it would add nothing."""
        reference = self.reference
        if reference is None or reference.alias or self.is_released(candidate):
            return None
        return reference if reference.version.digest != candidate.version.digest else None

    def scored(self, subject: Subject) -> Scored:
        return Scored(self.run, self.run.record.done.get(StepId(subject, self.result.kind.judged_role)))

    def pairs(self, ours: Scored, theirs: Scored, their_run: RunRecord | None = None) -> list[Pair]:
        """Both sides' predictions for each different row that neither was trained on."""
        their_run = theirs.record if isinstance(theirs, Incumbent) else their_run
        # The run's own training rows are never held out, but it may go on from a version that had other rows.
        learned = self.learned_by(self._parent) | self.learned_by(their_run)
        return distinct_pairs(ours.predictions, theirs.predictions, learned)

    def learned_by(self, record: RunRecord | None) -> LearnedRows:
        """The held-out rows that a run trained on."""
        if record and record.run not in self._learned:
            cases = stored_cases(self.run.store, self.run.record.digest(EVAL_ROWS))
            self._learned[record.run] = learned_rows(self.run.store, record, cases)
        return self._learned[record.run] if record else set()

    @functools.cached_property
    def _parent(self) -> RunRecord | None:
        return maker_of(self.run.store, self.run.pins.model.registered)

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
            constraint=version.folders.get("constraint"),
        )
        tokenizer = {"tokenizer": version.folders["tokenizer"]}
        models = []
        engine = version.engine_settings
        if engine and (where := self._place_for(engine)):
            models.append(scored(where, engine, version.toolchain, tokenizer | {"engine": version.digest}))
        if "model" in version.folders:
            models.append(scored(run.pins.scoring, given=tokenizer | {"weights": version.folders["model"]}))
        return filter(None, (scoring_steps(model, run.recipe, run.pins) for model in models))

    def _candidate(self, model: ModelResult) -> Candidate:
        step = self.scored(self.result.subject_of(model)).step
        return Candidate(self.run, step, version_of(self.run.record, self.result.title_of(model)), model)

    def _incumbent(self, number: int, alias: str | None) -> Incumbent:
        version = self.log.versions[number]
        scored = (self.run.record.done.get(way[-1].id) for way in self.ways_to_score(version))
        return Incumbent(self.run, next(filter(None, scored), None), version, alias)

    def _place_for(self, engine: AnyEngine) -> Place | None:
        """Where this run measures such an engine, or else any place that could."""
        for placed in self.run.pins.engines:
            if placed.engine.needed_labels == engine.needed_labels and placed.engine.backend == engine.backend:
                return placed.benchmark
        try:
            return place(self.run.site, engine.needed_labels, engine.title)
        except InputError:
            return None
