"""Completes an exported LoRA adapter, so that PEFT and servers such as vLLM can load it on its base model."""

from pathlib import Path

from tunelathe.files import read_json, write_json
from tunelathe.models.folder import ADAPTER_CONFIG
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord
from tunelathe.registry.lineage import lineage_of
from tunelathe.store.store import Store
from tunelathe.work.step import BASE_WEIGHTS, FETCH_BASE, TOKENIZER, Output

_BASE_FOLDER = "base"


def complete_adapter(store: Store, record: RunRecord, folder: Path, final: Path) -> None:
    """Add the tokenizer, and name the base model, which the stored adapter must not: its digest is of its weights.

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
