"""Settles what a recipe leaves open about its model: which one it is, and whether that makes a classifier."""

import contextlib
import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from tunelathe import hardware
from tunelathe.data.example import Example
from tunelathe.data.fetch import gather, pin_data
from tunelathe.data.label_survey import Survey
from tunelathe.data.languages import other_language
from tunelathe.data.prepare import Preparation
from tunelathe.data.split import split_rows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.errors import DamagedStoreError, InputError, TransientError
from tunelathe.files import temporary_folder
from tunelathe.model_kinds import kind_of
from tunelathe.models.encoder_folder import is_encoder
from tunelathe.models.fetch import address_of, pin_model
from tunelathe.models.skeleton.read import read_config
from tunelathe.models.source import pinned_files
from tunelathe.models.usual import CHAT_MODEL, ENCODER, GPU_CHAT_MODEL, MULTILINGUAL_CHAT_MODEL, MULTILINGUAL_ENCODER
from tunelathe.pipeline.pins import PinnedBases
from tunelathe.pipeline.records import made_by
from tunelathe.planning.held_out import wait_for_traffic
from tunelathe.planning.preview import SAMPLE_ROWS
from tunelathe.privacy import handling_rows
from tunelathe.recipe.engines import AUTO
from tunelathe.recipe.gate import PRODUCTION
from tunelathe.recipe.model import Model, Recipe
from tunelathe.site.access import Access
from tunelathe.site.model import Site, training_labels
from tunelathe.store.registry import read_log
from tunelathe.store.store import Store
from tunelathe.work.base import Context
from tunelathe.work.kinds import Split

_NAMING_COLUMNS = "To name a file's columns, add `--set data.columns.prompt=NAME --set data.columns.response=NAME`."


class Settled(NamedTuple):
    recipe: Recipe
    """With its model, its objective, and the defaults of that kind of model."""
    access: Access
    pinned: PinnedBases


def settled(recipe: Recipe, site: Site, store: Store | None, access: Access, notices: list[str]) -> Settled:
    if recipe.model.source == AUTO:
        with handling_rows():
            model, why = _in_production(recipe, store) or _by_the_rows(recipe, site, access)
        notices.append(f"The recipe names no model, so it is {model.source}: {why}.")
        if access.trusted and AUTO in access.trusted:  # the operator left the choice to us
            access = access.model_copy(update={"trusted": [*access.trusted, model.source]})
        template = recipe.model.chat_template or model.chat_template
        recipe = recipe.model_copy(update={"model": model.model_copy(update={"chat_template": template})})
    pinned = {}
    if "objective" not in recipe.train.model_fields_set:
        try:
            access.check(recipe.model.source, address_of(recipe.model.source))
            pinned[recipe.model] = pin_model(recipe.model, notices, store, access)
            files = pinned_files(pinned[recipe.model], store)
            if is_encoder(read_config(files), files):
                recipe = recipe.model_copy(update={"train": recipe.train.for_an_encoder()})
        except TransientError:
            raise
        except InputError:
            pass  # pinning meets it again, and reports it with all other problems
    return Settled(kind_of(recipe.train.objective).with_defaults(recipe), access, pinned)


def _in_production(recipe: Recipe, store: Store | None) -> tuple[Model, str] | None:
    """The base model of the name's version in production, unless the recipe now asks for another kind of model."""
    with contextlib.suppress(DamagedStoreError):  # the gate reports a damaged registry
        log = read_log(store, recipe.name) if store else None
        number = log.aliases.get(PRODUCTION) if log else None
        record = made_by(store, log.versions[number]) if store and log and number else None
        is_open = "objective" not in recipe.train.model_fields_set
        if record and (is_open or record.kind is kind_of(recipe.train.objective)):
            return Model(**record.recipe["model"]), f"version {number}, which is in production, was made from it"
    return None


def _by_the_rows(recipe: Recipe, site: Site, access: Access) -> tuple[Model, str]:
    survey, first_rows = _looked_at(recipe, access)
    language = other_language([example.text or " ".join(example.prompts) for example in first_rows])
    in_language = f", and not all texts are English (some are `{language}`)" if language else ""
    objective = recipe.train.objective if "objective" in recipe.train.model_fields_set else None
    listed = any(source.teacher and source.teacher.answers for source in recipe.data.train)
    has_labels = bool(survey.finder.labels) or listed
    if objective == "classify" or (objective is None and has_labels):
        what = "tags" if survey.finder.are_tags else "labels"
        why = f"the answers are {what}, which an encoder learns best and fastest{in_language}"
        return Model(source=MULTILINGUAL_ENCODER if language else ENCODER), why
    reason = f"train.objective is {objective}" if objective else "the answers are not labels that come again"
    has_gpu = bool(training_labels(site)) if site.pools else hardware.gpu() is not None
    if has_gpu:
        return Model(source=GPU_CHAT_MODEL), f"{reason}, and a GPU can train a chat model of this size"
    why = f"{reason}, a CPU can train a chat model of this size{in_language or ', and the texts are English'}"
    return Model(source=MULTILINGUAL_CHAT_MODEL if language else CHAT_MODEL), why


def _looked_at(recipe: Recipe, access: Access) -> tuple[Survey, Sequence[Example]]:
    """A survey of the first rows, or of all if those leave it open, as in a file that is sorted by label."""
    work = Split(data=recipe.data, objective=recipe.train.rows_objective)
    with temporary_folder() as scratch:
        context = Context(scratch, access=access)
        inputs = {"files": gather(pin_data(recipe.data, access, []), context)}
        for limit in (SAMPLE_ROWS, None):
            rows = StoredRows(split_rows(work, inputs, Context(context.folder(str(limit))), limit).outputs["rows"])
            survey = Survey(rows.examples("training"))
            is_whole = all(source.rows != limit for source in rows.sources)
            if is_whole or survey.finder.labels or survey.finder.is_ruled_out or survey.awaits_teacher:
                break
        if is_whole:  # a few answers do not show whether they are labels
            wait_for_traffic(recipe, rows)
        if not any(rows.examples("training")):
            prepared = Preparation(rows, recipe.data, None)
            deque(prepared, 0)
            raise InputError("\n".join(prepared.report.problems() + [_NAMING_COLUMNS] * recipe.is_named_after_file))
        return survey, list(itertools.islice(rows.examples("training"), SAMPLE_ROWS))
