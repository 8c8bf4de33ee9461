"""Pins each source's teacher, and makes the steps in which it answers prompts and is scored."""

from collections.abc import Iterator

from pydantic import BaseModel

from tunelathe.files import canonical_json, sha256
from tunelathe.pipeline.scoring import PinnedModel, Pinner
from tunelathe.recipe.data import Data, source_name
from tunelathe.recipe.teacher import Teacher
from tunelathe.site.machine import Place
from tunelathe.store.registry import find_version
from tunelathe.work.kinds import Generate, Label, Teaching
from tunelathe.work.step import DATA_FILES, EVAL_ROWS, TEACHER, Output, Step, StepId, Subject


class PinnedTeacher(BaseModel):
    respondent: PinnedModel
    teaching: Teaching
    settings: Teacher

    @property
    def asked_with(self) -> dict[str, object]:
        return {"teaching": self.teaching, "max_new_tokens": self.settings.max_new_tokens}


def pin_teachers(data: Data, place: Place, pinner: Pinner) -> dict[str, PinnedTeacher]:
    """By the name of each source that has one. Sources with the same model share its fetch."""
    models: dict[tuple[str | None, str | None], PinnedModel] = {}
    pinned = {}
    for source, teacher in ((name, each.teacher) for name, each in data.teachers.items() if each.teacher):
        if (key := (teacher.endpoint, teacher.model)) not in models:
            name = f"{TEACHER.name}-{len(models) + 1}" if models else TEACHER.name
            models[key] = pinner.respondent(teacher, name, place)
        model, system = models[key].model, teacher.system
        # A version is asked as it was trained.
        if system is None and pinner.store and model and model.registered and not model.adapter:
            defaults = find_version(pinner.store, model.registered)[1].defaults
            system = defaults.system if defaults else None
        weights = model and sha256(canonical_json(model.identity()))
        teaching = Teaching(system=system, answers=teacher.answers, weights=weights)
        pinned[source] = PinnedTeacher(respondent=models[key], teaching=teaching, settings=teacher)
    return pinned


def taught_rows(teachers: dict[str, PinnedTeacher]) -> dict[str, Output]:
    """What the split step reads of the teachers."""
    return {name: Output(StepId(Subject("data", name), "labels"), "rows") for name in teachers}


def labelling_steps(data: Data, teachers: dict[str, PinnedTeacher]) -> Iterator[Step]:
    yield from {step.id: step for each in teachers.values() for step in each.respondent.fetching()}.values()
    for split in ("train", "eval"):
        for number, source in enumerate(data.sources(split)):
            if teacher := teachers.get(name := source_name(split, number)):
                settings = teacher.asked_with | {"max_left_out": teacher.settings.max_left_out}
                settings |= {"split": split, "number": number, "source": source}
                step = taught_rows(teachers)[name].step
                yield teacher.respondent.asking(step, Label, {"files": DATA_FILES}, **settings)


def teacher_replies(data: Data, teachers: dict[str, PinnedTeacher]) -> Step | None:
    """The step in which the first teacher replies to the held-out prompts, if some source of them has true answers."""
    if not teachers or all(source.teacher for source in data.eval or data.train):
        return None
    teacher = next(iter(teachers.values()))
    step = StepId(TEACHER, "replies")
    return teacher.respondent.asking(step, Generate, {"eval": EVAL_ROWS}, retokenize=True, **teacher.asked_with)
