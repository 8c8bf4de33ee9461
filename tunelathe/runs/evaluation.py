"""`evaluate` and `compare`: pins the models and the data that they name, and makes their steps and their results."""

import contextlib
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tunelathe.data.fetch import for_store, pin_data
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import LATEST, RunRecord, find_run, made_by, predictions_of, trained_rows
from tunelathe.pipeline.result import scores_of
from tunelathe.pipeline.run import Observer, Run
from tunelathe.pipeline.scoring import PinnedModel, Pinner, Scoring
from tunelathe.recipe.base import Settings
from tunelathe.recipe.benchmark import Benchmark
from tunelathe.recipe.data import Data, Source
from tunelathe.recipe.model import Recipe
from tunelathe.registry.defaults import defaults_of
from tunelathe.registry.exports import export_at
from tunelathe.registry.learned import LearnedRows, learned_rows, maker_of, stored_cases
from tunelathe.registry.origin import origin_in, origin_of
from tunelathe.registry.reference import ResolvedReference, require_replies, resolve
from tunelathe.runs.driver import new_run_id
from tunelathe.site.machine import Place
from tunelathe.site.model import Site, place, training_labels
from tunelathe.store.leases import Lease, apart_from_gc
from tunelathe.store.store import Store
from tunelathe.store.version import Origin
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Generate, Predict, ReadRows
from tunelathe.work.step import (
    ABOUT_HELD_OUT,
    BASE_WEIGHTS,
    DATA,
    DATA_FILES,
    EVAL_ROWS,
    FETCH_DATA,
    TOKENIZE,
    TOKENIZER,
    Output,
    Step,
    StepId,
    Subject,
)

_ENDPOINT = "endpoint:"
_ROWS = StepId(DATA, "rows")
_CASES = Output(_ROWS, "eval")


class Evaluation(Settings):
    """What `--set` can reach: the keys of one source, and those of a recipe's `benchmark`."""

    data: Source | None = None
    benchmark: Benchmark = Benchmark()


@dataclass(frozen=True)
class EvaluatedModel:
    """What a REF names."""

    respondent: PinnedModel
    reference: str
    """In full."""
    record: RunRecord | None = None
    """Of the run that made it."""
    defaults: Defaults | None = None
    trained_in: RunRecord | None = None
    """The last run whose rows it learned. For a run's base model, that is not the run itself."""
    origin: Origin | None = None
    """None for a model that no run of ours made."""


class Evaluator:
    def __init__(
        self, references: Sequence[str], settings: Evaluation, site: Site, store: Store, leases: contextlib.ExitStack
    ) -> None:
        """`leases` must stay open until the last step has ended."""
        self._settings, self._site, self._store = settings, site, store
        self._leases = leases
        self._pinner = Pinner(site, store, site.access(), notices=[])
        self.models = [self._find(reference) for reference in dict.fromkeys(references)]
        if not self.models:
            raise InputError("Name at least one model.")

    def begin_scoring(self, observer: Observer, held_out_of: EvaluatedModel | None = None) -> Run:
        """Open the run that scores every model: on the data, or else on the held-out rows of a model's own run."""
        leading = held_out_of or self._first_trained
        record = leading.record
        scoring = self._scoring(leading)
        steps = scoring.fetching() + (self.reading(with_answers=True) if self._settings.data else [])
        for model in self.models:
            if self._settings.data:
                asking = self.asking(model, Generate, retokenize=True)
            else:
                asking = self._asking_held_out(model, record)
            steps += model.respondent.fetching() + scoring.steps(asking, self._about_rows(record))
        return self.begin("evaluate", steps, observer)

    def _scoring(self, leading: EvaluatedModel) -> Scoring:
        """By the metrics that were asked for, or else by those of the leading model's run."""
        benchmark = self._settings.benchmark
        metrics = benchmark.metrics
        judge = benchmark.judge
        if leading.origin and "metrics" not in benchmark.model_fields_set:
            metrics = leading.origin.metrics or metrics
            if leading.origin.reply_limit and leading.record:
                recipe = Recipe.model_validate(leading.record.recipe)
                metrics = recipe.rewards
                judge = judge or recipe.benchmark.judge
            elif leading.origin.reply_limit:
                raise InputError(f"{leading.reference} learned from rewards, which no export holds. Give a --metric.")
        return self._pinner.scoring(list(dict.fromkeys(metrics)), judge, self._place())

    def scores(self, run: Run) -> dict[str, Any]:
        results = [
            {"reference": model.reference, "name": model.respondent.name, "labels": None, "confusions": None}
            | scores_of(run.record, Subject("respondent", model.respondent.name))
            for model in self.models
        ]
        for model in self.models:
            _note_learned_rows(run, model)
        return {"results": results} | account(run)

    @property
    def _first_trained(self) -> EvaluatedModel:
        """A run's own model comes before an export, since it has held-out rows."""
        return min(self.models, key=lambda model: (model.record is None, model.origin is None))

    def _find(self, reference: str) -> EvaluatedModel:
        if reference.startswith(_ENDPOINT):
            return EvaluatedModel(self._pinner.endpoint(reference.removeprefix(_ENDPOINT), reference), reference)
        if exported := self._stored_export(reference):
            return self._of_version(reference, exported)
        if self._is_base_model(reference):
            source = str(folder.absolute()) if (folder := Path(reference).expanduser()).exists() else reference
            return EvaluatedModel(self._pinner.base_model(source, reference, self._place()), source)
        store = self._store
        owner, _, part = reference.partition("/")
        if part == "base":
            record = find_run(store, owner)
            if TOKENIZE not in record.done or record.recipe["train"]["added_tokens"]:
                raise InputError(f"Run {record.run} has no tokenizer for its base model. Name that model itself.")
            folders = {"weights": record.digest(BASE_WEIGHTS), "tokenizer": record.digest(TOKENIZER)}
            base = PinnedModel(name=reference, folders=folders, place=self._place())
            defaults = trained_rows(store, record).defaults()
            earlier = maker_of(store, Pins.model_validate(record.pins).model.registered)
            return EvaluatedModel(base, f"{record.run}/base", record, defaults, earlier, origin_in(record))
        return self._of_version(reference, resolve(store, reference))

    def _stored_export(self, place: str) -> ResolvedReference | None:
        """Copy an export into the store, from which steps read. No record names it, so a lease keeps it from `gc`."""
        with export_at(place) as export:
            if export is None:
                return None
            self._store.storage.check_writable()
            self._store.mark_format()
            with apart_from_gc(self._store):
                version = export.stored_in(self._store, place)
                lease = Lease(self._store, f"export.{uuid.uuid4().hex}", list(version.folders.values()))
                self._leases.enter_context(lease)
        return ResolvedReference(place, version)

    def _of_version(self, reference: str, resolved: ResolvedReference) -> EvaluatedModel:
        store = self._store
        require_replies(store, resolved)
        version = resolved.version
        engine = version.engine_settings
        beside = {name: digest for name, digest in version.folders.items() if name in ("tokenizer", "constraint")}
        respondent = PinnedModel(
            name=reference,
            folders={"engine" if engine else "weights": version.digest} | beside,
            engine=engine,
            toolchain=version.toolchain,
            place=self._place(engine.needed_labels if engine else None),
        )
        maker = made_by(store, version)
        asked_with = defaults_of(store, version)
        return EvaluatedModel(respondent, resolved.reference, maker, asked_with, maker, origin_of(store, version))

    def _is_base_model(self, reference: str) -> bool:
        """Whether a REF is a folder or a Hub id. RUN/ENGINE looks like OWNER/NAME, and comes first."""
        if "://" in reference or reference.startswith(("/", ".", "~")):
            return True
        owner = reference.partition("/")[0]
        with contextlib.suppress(InputError):
            if "@" in owner or find_run(self._store, owner):
                return False
        may_be_hub_id = owner != reference and owner.partition(":")[0] != LATEST and not owner[:8].isdigit()
        return Path(reference).is_dir() or may_be_hub_id

    def _place(self, engine_labels: Sequence[str] | None = None) -> Place:
        """Where a run would ask an engine that needs those labels, or else a model in torch."""
        given = self._settings.benchmark.labels
        if engine_labels is None:
            return place(self._site, training_labels(self._site) if given is None else given, "Scoring")
        return place(self._site, [*engine_labels, *(given or ())], "Asking the engine")

    def reading(self, *, with_answers: bool) -> list[Step]:
        source = self._settings.data
        assert source is not None
        if source.samples or source.weight:
            raise InputError("`samples` and `weight` are for training. Use data.max_samples to take the first rows.")
        if source.teacher:
            raise InputError("`teacher` is for a recipe's sources. To have a model answer a file, use `predict`.")
        origin = self._first_trained.origin
        read = ReadRows(
            source=source,
            with_answers=with_answers,
            may_lack_answers=with_answers and bool(origin and origin.reply_limit),
            trained_columns=origin.columns if origin else None,
        )
        asked = Data(train=[source])
        fetch = for_store(pin_data(asked, self._pinner.access, self._pinner.notices), asked, self._store)
        return [Step(FETCH_DATA, fetch), Step(_ROWS, read, {"files": DATA_FILES})]

    def asking(self, model: EvaluatedModel, kind: type[Generate | Predict], **settings: Any) -> Step:
        """The step that asks a model as an application would. One that was not trained here is asked like the first."""
        defaults = (model.defaults if model.origin else None) or self._first_trained.defaults or Defaults()
        asked_with = defaults.model_dump(exclude={"several", "certificate"})
        settings["defaults"] = {key: value for key, value in asked_with.items() if value} or None
        origin = self._first_trained.origin
        settings["max_new_tokens"] = self._settings.benchmark.max_new_tokens or (origin and origin.reply_limit)
        settings |= self._as_teacher(model, self._first_trained.record)
        return model.respondent.asking(model.respondent.step_id("replies"), kind, {"eval": _CASES}, **settings)

    def _asking_held_out(self, model: EvaluatedModel, record: RunRecord | None) -> Step:
        """The step that a run and its gate use for those rows, so that their replies serve."""
        if record is None or not record.metrics(TOKENIZE).get("eval_rows"):
            raise InputError("There are no held-out rows of a run to score on. Give a file with --data.")
        who, limit = model.respondent, self._settings.benchmark.max_new_tokens
        settings = {
            "max_new_tokens": limit or Recipe.model_validate(record.recipe).reply_limit,
            "retokenize": who.folders.get("tokenizer") != record.digest(TOKENIZER),
        }
        step = who.asking(who.step_id("replies"), Generate, {}, **settings | self._as_teacher(model, record))
        return replace(step, given=step.given | {"eval": record.digest(EVAL_ROWS)})

    def _about_rows(self, record: RunRecord | None) -> dict[str, Output | str]:
        """What scoring reads beside the replies. The labels are always those that were trained on."""
        stored = record.done[TOKENIZE].outputs if record and TOKENIZE in record.done else {}
        found: dict[str, Output | str] = {name: stored[name] for name in ABOUT_HELD_OUT if name in stored}
        read = ("columns", "origins") if self._settings.data else ()
        return found | {name: Output(_ROWS, name) for name in read}

    def _as_teacher(self, model: EvaluatedModel, student: RunRecord | None) -> dict[str, Any]:
        """The settings under which a model taught that run, if it did."""
        teachers = Pins.model_validate(student.pins).teachers.values() if student else []
        for teacher in teachers:
            taught_by = teacher.respondent
            is_its_version = taught_by.model and taught_by.model.registered == model.reference.partition("/")[0]
            if is_its_version or taught_by.is_same_model(model.respondent):
                # A version's engine is not the weights under which the teacher's answers are stored.
                teaching = teacher.teaching.model_copy(update={"weights": None} if is_its_version else {})
                limit = self._settings.benchmark.max_new_tokens or teacher.settings.max_new_tokens
                return {"teaching": teaching, "max_new_tokens": limit}
        return {}

    def begin(self, command: str, steps: list[Step], observer: Observer) -> Run:
        self._store.storage.check_writable()
        pins = Pins(access=self._pinner.access).model_dump(mode="json")
        name = f"_{command}"  # which no recipe can have
        record = RunRecord(run=new_run_id(), name=name, is_evaluation=True, pins=pins, notices=self._pinner.notices)
        return Run(self._site, self._store, record, observer, steps)


def learned_by(run: Run, model: EvaluatedModel) -> LearnedRows:
    """Of the rows that `run` has scored a model on, those that it was trained on."""
    if model.trained_in is None:
        return set()
    asking = run.steps[model.respondent.step_id("replies")]
    cases = stored_cases(run.store, asking.given.get("eval") or run.record.digest(_CASES))
    try:
        return learned_rows(run.store, model.trained_in, cases)
    except DamagedStoreError as error:  # the model itself is whole, and has been scored
        run.record.notices.append(f"{model.respondent.name} may have been trained on some of these rows. {error}")
        return set()


def _note_learned_rows(run: Run, model: EvaluatedModel) -> None:
    """They stay in its figures, so that every model in the table has the same rows."""
    learned = learned_by(run, model)
    if not learned:
        return
    predictions = predictions_of(run.store, run.record.done[model.respondent.step_id("scores")])
    count = sum(row.prompt in learned for row in predictions)
    run.record.notices.append(
        f"{model.respondent.name} was trained on {count:,} of these {len(predictions):,} rows, so its scores "
        "may be higher than on new rows. `tunelathe compare` leaves such rows out."
    )


def account(run: Run) -> dict[str, Any]:
    """The `steps` and `notices` that every evaluation's JSON ends with."""
    notices = list(run.record.notices)
    for step in run.record.steps:
        owner = f"{step.subject.name}: " if step.role == "replies" else ""
        notices += [owner + notice for notice in step.notices]
    return {"steps": [step.model_dump() for step in run.record.steps], "notices": list(dict.fromkeys(notices))}
