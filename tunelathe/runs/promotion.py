"""Moves an alias by hand."""

from tunelathe.errors import InputError
from tunelathe.pipeline.names import name_clash
from tunelathe.pipeline.records import find_run, made_by
from tunelathe.registry.reference import resolve
from tunelathe.registry.versions import Move, register
from tunelathe.store.leases import apart_from_gc
from tunelathe.store.registry import check_names, read_log, refuse_forgotten
from tunelathe.store.store import Store


def promote(store: Store, reference: str, alias: str, why: str) -> Move:
    """Move an alias to what a reference names, without asking the gate."""
    version = resolve(store, reference).version
    record = None if "@" in reference else find_run(store, version.run or "")
    name = record.name if record else reference.partition("@")[0]
    check_names(name, alias)
    clash = name_clash(store, read_log(store, name), record, alias) if record else None
    if clash:
        raise InputError(clash)
    with apart_from_gc(store):  # and so from `forget`
        refuse_forgotten(read_log(store, name), version)
        maker = made_by(store, version)
        if maker and maker.learned_forgotten_rows:
            raise InputError(f"Run {maker.run} learned rows that were forgotten. Run its recipe again.")
        return register(store, name, version, alias, why)
