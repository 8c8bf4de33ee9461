"""Merges a version's weights again, after `gc --versions` has dropped them for being so easy to make."""

from tunelathe.errors import DroppedError
from tunelathe.pipeline.execute import Request, execute
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.store.blobs import DROPPED, blob_name
from tunelathe.store.registry import find_version, is_reference
from tunelathe.store.store import Store
from tunelathe.store.version import Version
from tunelathe.work.kinds import Merge
from tunelathe.work.step import BASE_WEIGHTS, FINETUNE, TOKENIZER, Output

MERGED_FROM = {"weights": BASE_WEIGHTS, "tokenizer": TOKENIZER, "adapter": Output(FINETUNE, "adapter")}


def merge_request(record: RunRecord) -> Request:
    """What today's code would be asked, to merge a run's adapter into its base model."""
    return Request(Merge(), {name: record.digest(output) for name, output in MERGED_FROM.items()})


def weight_blobs(store: Store, folder: str) -> set[str]:
    """The digests of a model folder's tensor files."""
    return {entry["sha256"] for name, entry in store.blobs.listing(folder).items() if name.endswith(".safetensors")}


def restore_merged(store: Store, version: Version) -> None:
    """Bring back a version's merged weights if they were dropped. Blobs are named by content, so they are the same."""
    if not (version.engine and "model" in version.folders and _lacks_weights(store, version)):
        return
    if record := made_by(store, version):
        execute(merge_request(record), store, lambda _: None)
    if _lacks_weights(store, version):
        raise DroppedError(
            f"`gc --versions` dropped the merged weights of version {version.number}, and merging them here gives "
            f"other bytes. Use its engine, or export its adapter with `tunelathe export {version.run} adapter DIR`."
        )


def restore_named(store: Store | None, source: str) -> None:
    """Do so for a model that a recipe names, if that is a version."""
    if store and is_reference(source):
        restore_merged(store, find_version(store, source)[1])


def _lacks_weights(store: Store, version: Version) -> bool:
    exists = store.storage.exists
    blobs = weight_blobs(store, version.folders["model"])
    return any(exists(f"{DROPPED}/{blob}") and not exists(blob_name(blob)) for blob in blobs)
