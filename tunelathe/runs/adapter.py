"""Completes an exported LoRA adapter, so that PEFT and servers such as vLLM can load it on its base model."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from tunelathe.files import read_json, replacing, write_json
from tunelathe.models.folder import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, REWARD_HEAD
from tunelathe.pipeline.records import RunRecord
from tunelathe.registry.lineage import lineage
from tunelathe.store.store import Store
from tunelathe.work.step import BASE_WEIGHTS, FETCH_BASE, TOKENIZER, Output

_BASE_FOLDER = "base"


def complete_adapter(store: Store, record: RunRecord, folder: Path, final: Path) -> None:
    """Add the tokenizer, and name the base model, which the stored adapter must not: its digest is of its weights.

    A base that PEFT could not fetch comes along, and is named by its place in `final`, where the folder is going.
    """
    origin = lineage(store, record)["model"]
    base = {"base_model_name_or_path": origin["source"], "revision": origin["commit"]}
    pin = record.pins["model"]
    if pin.get("stored") or pin.get("adapter") or "://" in origin["source"] or store.url in origin["source"]:
        for output in (BASE_WEIGHTS, Output(FETCH_BASE, "tokenizer")):
            store.blobs.get_folder(record.digest(output), folder / _BASE_FOLDER, editable=True)
        base = {"base_model_name_or_path": str(final / _BASE_FOLDER), "revision": None}
    store.blobs.get_folder(record.digest(TOKENIZER), folder, editable=True)
    config = read_json(folder / ADAPTER_CONFIG) | base
    if (folder / REWARD_HEAD).exists():
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        head = {ADAPTER_PREFIX + name: tensor for name, tensor in load_file(folder / REWARD_HEAD).items()}
        with replacing(folder / ADAPTER_WEIGHTS) as partial:
            save_file(load_file(folder / ADAPTER_WEIGHTS) | head, partial, metadata={"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, config)
