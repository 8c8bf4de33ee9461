"""Hands a step to another machine through the store, so that only a digest crosses Prefect.

An API caller can therefore start only work that a run has already checked and written down.
"""

import re
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from tunelathe import hardware
from tunelathe.errors import InputError
from tunelathe.files import canonical_json, sha256
from tunelathe.pipeline.execute import Request
from tunelathe.site.access import Access
from tunelathe.site.machine import Machine
from tunelathe.store.store import Record, Store
from tunelathe.work import kinds
from tunelathe.work.base import Node


class StoredRequest(Record):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    key: str
    kind: str
    work: dict[str, Any]
    inputs: dict[str, str]
    diagnostics: dict[str, str] = Field(alias="aids")
    rerun: bool
    machine: dict[str, Any]
    access: dict[str, Any] = {}
    run: str | None = None
    node: Node | None = None


def hand_over(request: Request, store: Store) -> str:
    stored = StoredRequest(
        key=request.key,
        kind=type(request.work).__name__,
        work=request.work.model_dump(mode="json"),
        inputs=request.inputs,
        diagnostics=request.diagnostics,
        rerun=request.rerun,
        machine=request.machine.model_dump(mode="json"),
        access=request.access.model_dump(mode="json"),
        run=request.run,
        node=request.node,
    )
    digest = sha256(canonical_json(stored.model_dump()))
    store.write(f"requests/{digest}.json", stored)
    return digest


def take_over(digest: str, store: Store) -> Request:
    """Read a request on a worker. One is refused if its key would not describe the result that this worker gives."""
    stored = store.read(StoredRequest, f"requests/{digest}.json") if re.fullmatch("[0-9a-f]{64}", digest) else None
    if stored is None:
        raise InputError(f"{store.url} holds no such request. Steps are started by runs of the retrain flow.")
    try:
        work = vars(kinds)[stored.kind].model_validate(stored.work)
        machine, access = Machine.model_validate(stored.machine), Access.model_validate(stored.access)
        request = Request(
            work, stored.inputs, stored.rerun, machine, access, stored.diagnostics, stored.run, stored.node
        )
    except (KeyError, AttributeError, ValidationError):
        request = None
    if request is None or request.key != stored.key:
        raise InputError("This worker has another release of tunelathe than the run. Install the same one on both.")
    for what, found in (("gpu", hardware.gpu), ("cpu", hardware.cpu)):
        declared = getattr(request.machine, what)
        if declared and not re.search(rf"(?<!\w){re.escape(declared)}(?!\w)", found() or "", re.IGNORECASE):
            raise InputError(
                f"The site file declares `{what}: {declared}` for this pool, but its worker has {found() or 'none'}. "
                "Correct the site file, or move the worker."
            )
    return request
