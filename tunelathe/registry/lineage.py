"""What a run was made from: its recipe, the exact files and commit that it read, and the tools that did each step."""

from collections import defaultdict
from typing import Any

from tunelathe.pipeline.figures import Figures, TaughtRows
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.result import RunResult
from tunelathe.pipeline.teachers import PinnedTeacher
from tunelathe.recipe.model import Recipe
from tunelathe.store.store import Store


class ModelOrigin(Figures):
    source: str = ""
    commit: str | None = None
    version: str | None = None
    """NAME@NUMBER, for one from the registry."""


class FileOrigin(Figures):
    split: str = ""
    location: str
    version: str
    size: int


class DataSetOrigin(Figures):
    split: str
    repository: str
    commit: str | None


class Lineage(Figures):
    """Its fields are the keys under `lineage` in `show --json`."""

    recipe: dict[str, Any]
    model: ModelOrigin
    model_files: list[FileOrigin]
    data_sets: list[DataSetOrigin]
    data: list[FileOrigin]
    tools: dict[str, str]
    model_labelled: TaughtRows | None = None

    def facts(self, *, whole_paths: bool = True) -> list[tuple[str, str]]:
        """Labelled lines. Without `whole_paths` they name only files, since a path or an address may be private."""

        def shown(location: str) -> str:
            if whole_paths or not (location.startswith("/") or "://" in location):
                return location
            return location.partition("?")[0].rstrip("/").rpartition("/")[2]

        model = filter(None, [self.model.source, self.model.commit, self.model.version])
        weights = [file for file in self.model_files if file.location.endswith((".safetensors", ".bin"))]
        facts = [("model", " at ".join(map(shown, model)))]
        facts += [(file.split or "weights", f"{shown(file.location)} ({file.version})") for file in weights + self.data]
        facts += [(each.split, f"{each.repository} at {each.commit}") for each in self.data_sets]
        if taught := self.model_labelled:
            rows = f"{taught.train_rows:,} training and {taught.eval_rows:,} held-out rows are model-labelled"
            facts.append(("labels", f"{rows}, by {', '.join(map(shown, taught.teachers))}"))
        facts.append(("tools", ", ".join(f"{name} {version}" for name, version in self.tools.items())))
        return [(label, text) for label, text in facts if text]


def lineage_of(store: Store, record: RunRecord) -> Lineage:
    lineage = Lineage(
        recipe=record.recipe, model=ModelOrigin(), model_files=[], data_sets=[], data=[], tools=_tools(store, record)
    )
    if record.rejected:
        return lineage
    pins = Pins.model_validate(record.pins)
    named = pins.model.adapter or pins.model  # what the recipe's `model` names
    lineage.model.source = Recipe.model_validate(record.recipe).model.source
    lineage.model.commit = named.hub.commit if named.hub else None
    if named.registered:
        lineage.model.version = named.registered
    lineage.model_files = [FileOrigin(**dict(file)) for file in (pins.model.files | named.files).values()]
    lineage.data = [FileOrigin(split=_split(name), **dict(file)) for name, file in pins.data.files.items()]
    lineage.data_sets = [
        DataSetOrigin(split=_split(name), repository=source.repository, commit=source.commit)
        for name, source in pins.data.sources.items()
        if source.repository
    ]
    if taught := RunResult.of(record).model_labelled:
        taught.teachers = list(dict.fromkeys(map(_name_of, pins.teachers.values())))
        lineage.model_labelled = taught
    return lineage


def _tools(store: Store, record: RunRecord) -> dict[str, str]:
    """Each tool's version. There may be several, since a cached step may come from an older one."""
    versions = defaultdict[str, list[str]](list)
    for manifest in filter(None, (store.manifest(step.key) for step in record.steps)):
        for name, version in manifest.tools.items():
            versions[name].append(version)
    return {name: " and ".join(dict.fromkeys(each)) for name, each in versions.items()}


def _split(pinned_name: str) -> str:
    return pinned_name.partition("/")[0]


def _name_of(teacher: PinnedTeacher) -> str:
    pinned = teacher.respondent
    if pinned.endpoint:
        return pinned.endpoint.model
    return (pinned.model and pinned.model.registered) or str(teacher.settings.model)
