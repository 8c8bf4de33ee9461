"""Brings a step's files out of the store. A model or an engine then stands alone, and it or an adapter gets a card."""

from pathlib import Path

from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.files import files_under, partial_beside, read_json, write_json
from tunelathe.models.folder import ADAPTER_CONFIG
from tunelathe.permissions import withhold
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, find_run
from tunelathe.pipeline.result import RunResult
from tunelathe.registry.defaults import defaults_of, write_defaults
from tunelathe.registry.export_format import CARD, MANIFEST
from tunelathe.registry.lineage import lineage_of
from tunelathe.registry.reference import ResolvedReference, resolve
from tunelathe.registry.versions import kind_of_version, version_of
from tunelathe.runs.export_card import model_card
from tunelathe.runs.export_kit import write_kit
from tunelathe.runs.export_places import Target, is_archive, written_to
from tunelathe.site.model import Site
from tunelathe.store.registry import find_version
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.step import BASE_WEIGHTS, FETCH_BASE, FINETUNE, MERGE, TOKENIZER, Output, built_engine

_BASE_FOLDER = "base"


def export_files(store: Store, reference: str, name: str, target: Target, site: Site | None = None) -> list[str]:
    """Copy one output to `target`, or several into a subfolder each, and return the files' names."""
    record, resolved, outputs = _find(store, reference, name)
    if record and record.learned_forgotten_rows and (resolved or "adapter" in outputs):
        raise InputError(
            f"{reference} learned rows that were forgotten, and an export could never be erased. "
            "Run its recipe again, and export the new version."
        )
    with written_to(target) as folder:
        for output, digest in outputs.items():
            store.blobs.get_folder(digest, folder / output if len(outputs) > 1 else folder, editable=True)
        is_adapter = (folder / ADAPTER_CONFIG).exists()
        is_chosen = bool(record and is_adapter and _is_chosen(record, outputs["adapter"]))
        if record and is_adapter and (is_chosen or _has_one_base(record)):
            # Only a folder on this machine has a path that can be known now.
            _complete_adapter(
                store, record, folder, Path() if isinstance(target, str) or is_archive(target) else target
            )
        if record and is_chosen:
            adapter = Version(folders={"model": outputs["adapter"]}, run=record.run)
            resolved = ResolvedReference(f"{record.run}/{name}", adapter)
        if resolved is None:
            for path in (folder, *folder.rglob("*")):  # they hold rows
                withhold(path)
        elif not (folder / MANIFEST).exists():  # one that was imported from an export leaves as it came
            version = resolved.version
            has_defaults = bool(record) and write_defaults(folder, version, defaults_of(store, version))
            stands_alone = not (is_adapter or kind_of_version(store, version).refusal)
            card = model_card(store, resolved, record, has_defaults=has_defaults, stands_alone=stands_alone)
            (folder / CARD).write_text(card, encoding="utf-8")
            if stands_alone:
                write_kit(store, site or Site(), resolved, record, reference, folder)
        return list(files_under(folder))


def _find(store: Store, reference: str, name: str) -> tuple[RunRecord | None, ResolvedReference | None, dict[str, str]]:
    """The run, the version if `name` is a model or an engine, and the digests of what is to be copied."""
    registered = find_version(store, reference)[1] if "@" in reference else None
    record = None if registered and registered.run is None else find_run(store, reference)
    if record is None or (registered and name in ("engine", "model", registered.title)):
        resolved = resolve(store, f"{reference}/{name}")
        return record, resolved, {name: resolved.version.digest}
    step = record.named(name)
    if step.id == MERGE or step.role == "engine":
        resolved = resolve(store, f"{record.run}/{name}")
        return record, resolved, {name: resolved.version.digest}
    if not step.outputs:
        raise InputError(f"The step '{name}' has figures but no files. See them with `tunelathe show {record.run}`.")
    if "adapter" in step.outputs:  # beside it may lie sampled replies, which quote rows
        return record, None, {"adapter": step.outputs["adapter"]}
    return record, None, step.outputs


def _is_chosen(record: RunRecord, adapter: str) -> bool:
    """A record's base model, settings and scores are those of the candidate that won its search, and no other's."""
    return FINETUNE in record.done and record.done[FINETUNE].outputs["adapter"] == adapter


def _has_one_base(record: RunRecord) -> bool:
    """Whether all of a search's candidates have the same base model and tokenizer."""
    bases = [(each.model, each.train.added_tokens) for each in Pins.model_validate(record.pins).candidates]
    return all(base == bases[0] for base in bases)


def shipped_part(store: Store, reference: str, place: str) -> tuple[str, str]:
    """The run or the version, and its part, that `export REF PLACE` means."""
    resolved = resolve(store, reference)
    owner = reference.partition("/")[0]
    steps = [] if "@" in owner else [step.name for step in find_run(store, owner).steps]
    if place in (resolved.version.title, "model", "engine", "adapter", *steps):
        raise InputError("No folder is named. Write: tunelathe export RUN STEP DIR")
    return owner, resolved.version.title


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
