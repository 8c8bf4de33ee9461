"""The one piece of code around every step: make the key, look in the store, bring the inputs, run, commit."""

import contextlib
import importlib.metadata
import pkgutil
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from tunelathe.environment import configure_libraries, now
from tunelathe.files import canonical_json, sha256
from tunelathe.site.access import Access
from tunelathe.site.machine import Machine
from tunelathe.store.checkpoints import StoredCheckpoints
from tunelathe.store.leases import apart_from_gc, step_lock
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Manifest, Store
from tunelathe.work.base import Context, Result, Work

_TOOLS = ("tunelathe", "torch", "transformers", "tokenizers", "peft", "onnxruntime-genai", "gguf", "nvidia-modelopt")


@dataclass(frozen=True)
class Request:
    """All that a worker needs to do one step: settings, and references to stored folders."""

    work: Work
    inputs: dict[str, str]
    rerun: bool = False
    machine: Machine = field(default_factory=Machine)
    access: Access = field(default_factory=Access)
    aids: dict[str, str] = field(default_factory=dict)
    """Inputs that only word error messages, and so stay out of the key."""
    run: str | None = None

    @property
    def identity(self) -> dict[str, Any]:
        return {
            "stage": self.work.stage,
            "kind": type(self.work).__name__,
            "version": self.work.version,
            "settings": self.work.identity(),
            "inputs": self.inputs,
        }

    @property
    def key(self) -> str:
        return sha256(canonical_json(self.identity))

    def stored(self, store: Store) -> Manifest | None:
        keys = (replace(self, work=work).key for work in (self.work, *self.work.earlier_forms()))
        return None if self.rerun else next(filter(None, map(store.finished, keys)), None)


def execute(
    request: Request, store: Store, progress: Callable[[float, float, str], None], log: Callable[[str], None]
) -> Manifest:
    if manifest := request.stored(store):
        return manifest
    folders = [*request.inputs.values(), *request.aids.values()]
    with step_lock(store, request.key, folders, lambda: progress(0, 0, "waiting for another run that is at this step")):
        return request.stored(store) or _perform(request, store, progress, log)


def _perform(
    request: Request, store: Store, progress: Callable[[float, float, str], None], log: Callable[[str], None]
) -> Manifest:
    configure_libraries()
    start = time.perf_counter()
    notices: list[str] = []
    checkpoints = StoredCheckpoints(store, request.key, notices, request.run)
    if request.rerun:
        checkpoints.clear_other_runs()
    with scratch_folder() as scratch, _warnings_to(log):
        progress(0, 0, "loading")
        inputs = {
            name: store.blobs.get_folder(digest, scratch / "in" / name)
            for name, digest in (request.inputs | request.aids).items()
        }
        context = Context(scratch / "out", progress, log, request.machine, request.access, checkpoints, notices)
        context.scratch.mkdir()
        result: Result = pkgutil.resolve_name(request.work.function)(request.work, inputs, context)
        progress(0, 0, "storing")
        with apart_from_gc(store):
            manifest = Manifest(
                key=request.key,
                identity=request.identity,
                outputs={name: store.blobs.put_folder(folder) for name, folder in result.outputs.items()},
                metrics=result.metrics,
                notices=context.notices,
                tools=_tool_versions(),
                created=now(),
                seconds=time.perf_counter() - start,
                run=request.run,
            )
            manifest = store.commit(manifest, replace=request.rerun)
    checkpoints.clear()
    return manifest


@contextlib.contextmanager
def _warnings_to(log: Callable[[str], None]) -> Iterator[None]:
    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.showwarning = lambda message, category, *_, **__: log(f"{category.__name__}: {message}")
        yield


def _tool_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _TOOLS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
