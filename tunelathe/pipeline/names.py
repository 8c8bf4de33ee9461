"""Keeps recipes that have no `name`, and so may share one in the registry, from replacing each other's versions."""

from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.recipe.model import UNNAMED, Recipe
from tunelathe.store.registry import Log, read_log
from tunelathe.store.store import Store


def name_problems(store: Store, recipe: Recipe) -> list[str]:
    """Why a recipe's gate could promote nothing under its name."""
    if not recipe.gate or recipe.is_named:
        return []
    record = RunRecord(run="", name=recipe.name)
    record.note_recipe(recipe)
    clash = name_clash(store, read_log(store, recipe.name), record, recipe.gate.promote)
    return [clash] if clash else []


def name_clash(store: Store, log: Log, record: RunRecord, alias: str | None) -> str | None:
    """Why a run may not take an alias: its recipe has no name, and another recipe's version holds the alias."""
    if record.is_named or alias not in log.aliases:
        return None
    held = log.versions[log.aliases[alias]]
    holder = made_by(store, held)
    if holder is None or _have_one_recipe(record, holder):
        return None
    origin = holder.recipe_file or f"one that trains on {min(_sources(holder))}"
    if record.name != UNNAMED:
        return (
            f"This run is named after its file, and {record.name}@{alias} is version {held.number} of {origin}. "
            f"Add `--set name=OTHER`, or `--set name={record.name}` if it is meant to replace that version."
        )
    return (
        f"This recipe has no `name`, and {record.name}@{alias} is version {held.number} of another, {origin}. "
        f"Give this one a `name` of its own, or `name: {record.name}` if it is meant to replace that version."
    )


def _have_one_recipe(one: RunRecord, other: RunRecord) -> bool:
    """Recipes are told by their files. Where one had none, or it was not recorded, they are told by their data."""
    if one.recipe_file and other.recipe_file:
        return one.recipe_file == other.recipe_file
    return bool(_sources(one) & _sources(other))


def _sources(record: RunRecord) -> set[str]:
    return {source["source"] for source in record.recipe["data"]["train"]}
