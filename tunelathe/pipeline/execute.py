"""The one piece of code around every step: make the key, look in the store, bring the inputs, run, commit."""

import contextlib
import functools
import gc
import importlib.metadata
import pkgutil
import platform
import sys
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from tunelathe.environment import configure_libraries, now
from tunelathe.errors import TunelatheError
from tunelathe.files import canonical_json, sha256
from tunelathe.privacy import handling_rows
from tunelathe.progress import OnProgress, Progress
from tunelathe.site.access import Access
from tunelathe.site.machine import Machine
from tunelathe.store.answers import StoredAnswers
from tunelathe.store.checkpoints import StoredCheckpoints
from tunelathe.store.forgotten import fingerprints_in
from tunelathe.store.gang import Gang
from tunelathe.store.leases import apart_from_gc, step_lock
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Manifest, Store
from tunelathe.work.base import Context, Node, Result, Work

_LOG_LINES, _LOG_LINE_CHARACTERS, _LOG_SECONDS = 10_000, 2_000, 10
_TOOLS = ("tunelathe", "torch", "transformers", "tokenizers", "peft", "onnxruntime-genai", "gguf", "nvidia-modelopt")


@dataclass(frozen=True)
class Request:
    """All that a worker needs to do one step: settings, and references to stored folders."""

    work: Work
    inputs: dict[str, str]
    rerun: bool = False
    machine: Machine = field(default_factory=Machine)
    access: Access = field(default_factory=Access)
    diagnostics: dict[str, str] = field(default_factory=dict)
    """Inputs that only word error messages, and so stay out of the key."""
    run: str | None = None
    node: Node | None = None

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
        return None if self.rerun else store.finished(self.key)


def execute(request: Request, store: Store, progress: OnProgress) -> Manifest:
    """Do a step unless the store has it, and return its manifest."""
    if manifest := request.stored(store):
        return manifest
    folders = [*request.inputs.values(), *request.diagnostics.values()]
    waiting = Progress("waiting for another run that is at this step")
    with (
        _gang(request, store) as peers,
        step_lock(store, request.key, folders, lambda: progress(waiting)),
        _stored_log(store, request.key) as log,
    ):
        return request.stored(store) or _perform(request, store, progress, log, peers)


def assist(request: Request, store: Store, progress: OnProgress, log: Callable[[str], None]) -> list[str]:
    """Do the share of a node other than the first, which stores nothing but checkpoints. Returns its notices."""
    with _gang(request, store) as peers, _work_done(request, store, progress, log, peers) as (_, notices):
        return notices


def log_file(key: str) -> str:
    return f"logs/{key}.txt"


def _gang(request: Request, store: Store) -> contextlib.AbstractContextManager[Gang | None]:
    return Gang(store, request.node, request.key, request.run) if request.node else contextlib.nullcontext()


@contextlib.contextmanager
def _stored_log(store: Store, key: str) -> Iterator[Callable[[str], None]]:
    """Collect a step's last lines of output, and store them every few seconds, since it may hang or be killed."""
    lines: deque[str] = deque(maxlen=_LOG_LINES)
    ended = threading.Event()

    def keep_stored() -> None:
        stored, is_last = "", False
        while not is_last:
            is_last = ended.wait(_LOG_SECONDS)
            with contextlib.suppress(TunelatheError, OSError):  # the step's own outcome matters more
                if (text := "".join(lines.copy())) != stored:
                    store.storage.write(log_file(key), text.encode(errors="backslashreplace"))
                    stored = text

    writer = threading.Thread(target=keep_stored, daemon=True)
    writer.start()
    try:
        yield lambda line: lines.append(line[:_LOG_LINE_CHARACTERS] + "\n")
    finally:
        ended.set()
        writer.join()


def _perform(
    request: Request, store: Store, progress: OnProgress, log: Callable[[str], None], peers: Gang | None
) -> Manifest:
    start = time.perf_counter()
    checkpoints = StoredCheckpoints(store, request.key, notices=[], run=request.run)  # only to clear them
    if request.rerun:
        checkpoints.clear_other_runs()
    with _work_done(request, store, progress, log, peers) as (result, notices):
        progress(Progress("storing"))
        with apart_from_gc(store):
            manifest = Manifest(
                key=request.key,
                identity=request.identity,
                outputs={name: store.blobs.put_folder(folder) for name, folder in result.outputs.items()},
                metrics=result.metrics,
                notices=notices,
                tools=_tool_versions(),
                created=now(),
                seconds=time.perf_counter() - start,
                run=request.run,
            )
            manifest = store.commit(manifest, replace=request.rerun)
    checkpoints.clear()
    return manifest


@contextlib.contextmanager
def _work_done(
    request: Request, store: Store, progress: OnProgress, log: Callable[[str], None], peers: Gang | None
) -> Iterator[tuple[Result, list[str]]]:
    """Bring a step's inputs, do its work, and give its result and notices. The folders last until the block ends."""
    notices: list[str] = []
    checkpoints = StoredCheckpoints(store, request.key, notices, request.run, request.node)
    configure_libraries()
    with scratch_folder() as scratch, _warnings_to(log), _memory_released():
        progress(Progress("loading"))
        inputs = {
            name: store.blobs.get_folder(digest, scratch / "in" / name)
            for name, digest in (request.inputs | request.diagnostics).items()
            if request.work.opens is None or name in request.work.opens
        }
        context = Context(scratch / "out", progress, log, request.machine, request.access, checkpoints, notices, peers)
        context.answers = answers = StoredAnswers(store)
        context.forgotten = functools.partial(fingerprints_in, store)
        context.scratch.mkdir()
        with handling_rows() if request.work.handles_text else contextlib.nullcontext():
            result = pkgutil.resolve_name(request.work.function)(request.work, inputs, context)
        answers.pack()
        yield result, notices


@contextlib.contextmanager
def _memory_released() -> Iterator[None]:
    """Free what a step loaded into torch, since the next one here may start a program that needs the whole GPU."""
    gc.freeze()  # so that the collector looks only at what this step made, and not for half a second at all the rest
    try:
        yield
    finally:
        if loader := sys.modules.get("tunelathe.models.load"):
            loader.release_memory()
        gc.unfreeze()


@contextlib.contextmanager
def _warnings_to(log: Callable[[str], None]) -> Iterator[None]:
    with warnings.catch_warnings():
        if not sys.warnoptions:
            warnings.showwarning = lambda message, category, *_, **__: log(f"{category.__name__}: {message}")
        yield


@functools.cache
def _tool_versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _TOOLS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions
