"""Pins who is asked and how replies are scored, and makes the steps that do it, for runs and evaluations alike."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from pydantic import BaseModel

from tunelathe.errors import InputError
from tunelathe.metrics.built_in import METRICS
from tunelathe.metrics.own import load_own_metrics, plugin_version
from tunelathe.models.fetch import address_of, pin_model
from tunelathe.models.folder import missing_parts
from tunelathe.models.source import pinned_files
from tunelathe.pipeline.merging import restore_named
from tunelathe.recipe.benchmark import JUDGE, Judge, metric_file, metric_name
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.model import Model
from tunelathe.recipe.teacher import Teacher
from tunelathe.site.access import Access
from tunelathe.site.endpoint import Endpoint
from tunelathe.site.machine import Place
from tunelathe.site.model import Site
from tunelathe.store.sources import pin_files
from tunelathe.store.store import Store
from tunelathe.work.base import PinnedFiles
from tunelathe.work.kinds import Asking, FetchModel, Grade, Quality, Toolchain
from tunelathe.work.step import Output, Role, Step, StepId, Subject

Input = TypeVar("Input", bound=Output | str)


class PinnedModel(BaseModel):
    """What can be asked: an endpoint, a model that is still to be fetched, or folders in the store."""

    name: str
    endpoint: Endpoint | None = None
    model: FetchModel | None = None
    folders: dict[str, str] = {}
    """The digests of its `tokenizer`, and of its `engine` or its `weights`."""
    engine: AnyEngine | None = None
    toolchain: Toolchain | None = None
    place: Place = Place()

    def step_id(self, role: Role) -> StepId:
        return StepId(Subject("respondent", self.name), role)

    def is_same_model(self, other: "PinnedModel") -> bool:
        """Whether both are one server's model, or have the same weights."""
        if self.endpoint and other.endpoint:
            return (self.endpoint.url, self.endpoint.model) == (other.endpoint.url, other.endpoint.model)
        if self.model and other.model:
            return self.model.identity() == other.model.identity()
        return False

    def fetching(self) -> list[Step]:
        if self.model is None:
            return []
        given = {"model": self.model.stored} if self.model.stored else {}
        return [Step(self.step_id("weights"), self.model, given=given)]

    def asking(self, step: StepId, kind: type[Asking], reads: dict[str, Output], **settings: Any) -> Step:
        work = kind(engine=self.engine, toolchain=self.toolchain, endpoint=self.endpoint, **settings)
        fetched = {name: Output(self.step_id("weights"), name) for name in ("weights", "tokenizer") if self.model}
        return Step(step, work, reads | fetched, self.place, given=self.folders)


class Scoring(BaseModel):
    """The metrics of a run, with the code and the judge that they need."""

    quality: Quality = Quality(metrics=[])
    judge: PinnedModel | None = None
    settings: Judge | None = None

    @property
    def built_in(self) -> list[str]:
        return [name for name in self.quality.metrics if name in METRICS]

    def only(self, *metrics: str) -> "Scoring":
        files = {name: file for name, file in self.quality.files.items() if name in metrics}
        plugins = {name: version for name, version in self.quality.plugins.items() if name in metrics}
        quality = Quality(metrics=list(metrics), files=files, plugins=plugins)
        return self.model_copy(update={"quality": quality}) if JUDGE in metrics else Scoring(quality=quality)

    def grading(self, step: StepId, reads: dict[str, Output]) -> Step | None:
        """The judge's step, if there is a judge."""
        if not (self.judge and self.settings):
            return None
        return self.judge.asking(step, Grade, reads, **self.settings.model_dump(include={"rubric", "max_new_tokens"}))

    def fetching(self) -> list[Step]:
        return self.judge.fetching() if self.judge else []

    def steps(self, replies: Step, about_rows: Mapping[str, Output | str]) -> list[Step]:
        """A step that generates replies, and those that score them. Scoring needs no GPU, so it goes to no pool.

        `about_rows` has the rows' `columns`, `labels` and `origins` as far as they are known, as outputs or digests.
        """
        steps = [replies]
        read = {"replies": Output(replies.id, "replies")}
        model = {name: each for name, each in (replies.reads | replies.given).items() if name in ("weights", "engine")}
        inputs = model | read | self.needed(about_rows)
        if grading := self.grading(replace(replies.id, role="grades"), read):
            steps.append(grading)
            inputs["grades"] = Output(grading.id, "grades")
        reads = {name: each for name, each in inputs.items() if isinstance(each, Output)}
        given = {name: each for name, each in inputs.items() if isinstance(each, str)}
        steps.append(Step(replace(replies.id, role="scores"), self.quality, reads, given=given))
        return [replace(step, optional=replies.optional) for step in steps]

    def needed(self, about_rows: Mapping[str, Input]) -> dict[str, Input]:
        """Only a user's own metric reads the rows' other columns."""
        has_own = bool(self.quality.files or self.quality.plugins)
        return {name: each for name, each in about_rows.items() if has_own or name != "columns"}


@dataclass(frozen=True)
class Pinner:
    """Pins the models that are asked and the metrics that score them, as far as `access` allows."""

    site: Site
    store: Store | None
    access: Access
    notices: list[str]

    def endpoint(self, name: str, shown_as: str) -> PinnedModel:
        self.access.check(f"endpoint://{name}")
        endpoint = self.site.endpoint(name)
        endpoint.key()
        return PinnedModel(name=shown_as, endpoint=endpoint)

    def base_model(self, source: str, shown_as: str, place: Place) -> PinnedModel:
        self.access.check(source, address_of(source))
        restore_named(self.store, source)
        model = pin_model(Model(source=source), self.notices, self.store, self.access)
        if problems := missing_parts(pinned_files(model, self.store), source):
            raise InputError("\n".join(problems))
        return PinnedModel(name=shown_as, model=model, place=place)

    def respondent(self, asked: Judge | Teacher, shown_as: str, place: Place) -> PinnedModel:
        """A judge or a teacher. One that is a model runs at `place`."""
        if asked.endpoint:
            return self.endpoint(asked.endpoint, shown_as)
        return self.base_model(str(asked.model), shown_as, place)

    def scoring(self, metrics: Sequence[str], judge: Judge | None, place: Place) -> Scoring:
        """Pin the metrics, and load the user's own to see that they can be."""
        names, files, plugins = [metric_name(each) for each in metrics], PinnedFiles(), {}
        for metric, name in zip(metrics, names, strict=True):
            if names.count(name) > 1:
                raise InputError(f"Two metrics are called {name}. Rename one's file or function.")
            if file := metric_file(metric):
                self.access.check_code(file)
                files[name] = next(iter(pin_files(file, list).values()))
            elif name not in (*METRICS, JUDGE):
                plugins[name] = plugin_version(name)
        load_own_metrics(quality := Quality(metrics=names, files=files, plugins=plugins))
        if JUDGE not in names:
            return Scoring(quality=quality)
        if judge is None:
            raise InputError(
                "The metric `judge` needs a model to judge with. Set benchmark.judge.endpoint, or its `model`."
            )
        return Scoring(quality=quality, judge=self.respondent(judge, JUDGE, place), settings=judge)
