"""Brings a step's files out of the store. A model, an adapter or an engine gets its defaults and a model card."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.files import partial_beside, read_json, write_json
from tunelathe.models.folder import ADAPTER_CONFIG
from tunelathe.permissions import withhold
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, find_run
from tunelathe.pipeline.result import RunResult
from tunelathe.recipe.train import Train
from tunelathe.registry.defaults import defaults_facts, defaults_of, write_defaults
from tunelathe.registry.lineage import lineage_of
from tunelathe.registry.reference import ResolvedReference, resolve
from tunelathe.registry.versions import version_of
from tunelathe.report.markdown import escape, table
from tunelathe.report.table import result_rows
from tunelathe.store.registry import Version, find_version
from tunelathe.store.store import Store
from tunelathe.work.step import BASE_WEIGHTS, FETCH_BASE, MERGE, TOKENIZER, Output, built_engine
from tunelathe.working_folders import remove_leftovers, staged_in

CARD = "README.md"
_ARCHIVES = (".tar", ".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_BASE_FOLDER = "base"


def export_files(store: Store, reference: str, name: str, target: Path) -> None:
    """Copy one output into `target`, or several into a subfolder each. Nothing that is there is overwritten."""
    registered = find_version(store, reference)[1] if "@" in reference else None
    record = None if registered and registered.run is None else find_run(store, reference)
    resolved = None
    if record is None or (registered and name in ("engine", "model", registered.title)):
        resolved = resolve(store, f"{reference}/{name}")
    else:
        step = record.named(name)
        outputs = step.outputs
        if step.id == MERGE or step.role == "engine":
            resolved = resolve(store, f"{record.run}/{name}")
        if not outputs:
            raise InputError(
                f"The step '{name}' has figures but no files. See them with `tunelathe show {record.run}`."
            )
    if resolved:
        outputs = {name: resolved.version.digest}
    with _written(target) as partial:
        for output, digest in outputs.items():
            store.blobs.get_folder(digest, partial / output if len(outputs) > 1 else partial, editable=True)
        if record and (partial / ADAPTER_CONFIG).exists():
            _complete_adapter(store, record, partial, target)
            adapter = Version(folders={"model": outputs["adapter"]}, run=record.run)
            resolved = ResolvedReference(f"{record.run}/{name}", adapter)
        if resolved:
            version = resolved.version
            has_defaults = bool(record) and write_defaults(partial, version, defaults_of(store, version))
            card = _model_card(store, resolved.reference, version, record, has_defaults)
            (partial / CARD).write_text(card, encoding="utf-8")
        else:
            for path in (partial, *partial.rglob("*")):  # they hold rows
                withhold(path)


def _complete_adapter(store: Store, record: RunRecord, folder: Path, final: Path) -> None:
    """Complete an exported LoRA adapter, so that PEFT and servers such as vLLM can load it on its base model.

    It gets the tokenizer and its base's name, which the stored adapter must not hold: its digest is of its weights.
    A base that PEFT could not fetch comes along, and is named by its place in `final`, where the folder is going.
    """
    origin = lineage_of(store, record).model
    pin = Pins.model_validate(record.pins).model
    base = {"base_model_name_or_path": origin.source, "revision": origin.commit}
    if pin.stored or pin.adapter or "://" in origin.source or store.url in origin.source:
        for output in (BASE_WEIGHTS, Output(FETCH_BASE, "tokenizer")):
            store.blobs.get_folder(record.digest(output), folder / _BASE_FOLDER, editable=True)
        base = {"base_model_name_or_path": str(final / _BASE_FOLDER), "revision": None}
    store.blobs.get_folder(record.digest(TOKENIZER), folder, editable=True)
    write_json(folder / ADAPTER_CONFIG, read_json(folder / ADAPTER_CONFIG) | base)
    record.kind.complete_adapter(folder)


@contextlib.contextmanager
def _written(target: Path) -> Iterator[Path]:
    """A folder to fill, whose files are `target`'s once the block has succeeded."""
    if target.name.lower().endswith(_ARCHIVES):
        raise InputError(f"An export is a folder, and {target.name} names an archive. Name a folder, and pack that.")
    if target.is_dir():
        remove_leftovers(target)
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is in the way. Name a new or empty folder.")
    with staged_in(target if target.exists() else target.parent) as partial:
        yield partial
        if target.exists():  # the folder itself stays: it may be a mount or the working directory
            for path in partial.iterdir():
                path.rename(target / path.name)
        else:
            partial.rename(target)


def located_result(store: Store, record: RunRecord) -> RunResult:
    """The run's result, with the `path` of each engine on this machine."""
    result = RunResult.of(record, store.url)
    for engine in result.engines:
        engine.path = None
        try:
            if record.status in ("completed", "refused") and (folder := _engine_folder(store, record, engine.name)):
                engine.path = str(folder)
        except DamagedStoreError as error:
            result.notices.append(str(error))
    return result


def _engine_folder(store: Store, record: RunRecord, name: str) -> Path | None:
    """A folder on this machine from which the engine can be loaded, unless that would take a download."""
    digest = record.digest(built_engine(name))
    folder = home() / "engines" / f"{record.name}-{name}-{digest[:8]}"
    if not folder.exists():
        if not store.blobs.is_local(digest):
            return None
        with partial_beside(folder) as partial:
            version = version_of(record, name)
            write_defaults(store.blobs.get_folder(digest, partial), version, defaults_of(store, version))
            try:
                partial.rename(folder)
            except OSError:
                if not folder.exists():  # otherwise a run beside this one was quicker
                    raise
    return folder


def _model_card(store: Store, reference: str, version: Version, record: RunRecord | None, has_defaults: bool) -> str:
    header: dict[str, object] = {"tags": ["tunelathe"]}
    parts = [f"# {escape(reference)}", f"The digest of this version in its store is `{version.digest}`."]
    if record is None:
        parts.append("It was imported, so its training is not recorded.")
    else:
        lineage = lineage_of(store, record)
        train = Train.model_validate(record.recipe["train"]).model_dump()
        if lineage.model.commit:
            header["base_model"] = lineage.model.source
        facts = [("recipe", record.name), ("run", f"{record.run}, started {record.started}")]
        facts += lineage.facts(whole_paths=False)
        parts += ["## How to ask it", table([["what", "default"], *map(list, defaults_facts(store, record))])]
        parts.append(record.kind.usage(has_defaults=has_defaults))
        parts += ["## Made from", table([["what", "which"], *map(list, facts)])]
        parts += ["The base model's licence and those of the data apply to these weights."]
        if rows := result_rows(RunResult.of(record)):
            parts += ["## Measured on held-out rows", table(rows)]
        asked = defaults_of(store, version).model_dump(exclude={"several"})
        # Indented JSON cannot close the fence: each of its lines begins with a brace, a quote or a value.
        settings = json.dumps({"defaults": asked, "train": train, "engine": version.engine}, indent=2)
        parts += ["## Settings", f"```json\n{settings}\n```"]
    front = "".join(f"{key}: {json.dumps(value)}\n" for key, value in header.items())
    return f"---\n{front}---\n\n" + "\n\n".join(parts) + "\n"
