"""Finds what a REF names, and brings it to this machine to be run."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tunelathe.engines.folders import tokenizer_folder
from tunelathe.engines.protocol import Serves, backend_of
from tunelathe.engines.session import Demand, Session
from tunelathe.environment import home
from tunelathe.errors import InputError, suggestion
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.engine_steps import PlacedEngine
from tunelathe.pipeline.records import find_run
from tunelathe.pipeline.step import TUNED
from tunelathe.recipe.engines import Engine
from tunelathe.site.machine import this_machine
from tunelathe.site.model import Site
from tunelathe.store.store import Store
from tunelathe.work.base import Context


@dataclass(frozen=True)
class Runnable:
    reference: str
    """In full, as RUN/NAME."""
    digest: str
    engine: Engine | None
    """None for a Hugging Face folder."""


def resolve(store: Store, reference: str, *, prefer_server: bool = False) -> Runnable:
    """RUN/ENGINE, RUN/model, or RUN for its first engine, or else its tuned model."""
    run, _, name = reference.partition("/")
    record = find_run(store, run)
    outputs = {step.name: step.outputs for step in record.steps if step.status != "failed"}
    engines = [PlacedEngine.model_validate(placed).engine for placed in record.pins["engines"]]
    if prefer_server and not name:
        engines.sort(key=lambda engine: not isinstance(backend_of(engine), Serves))
    choices = {
        engine.title: Runnable(f"{record.run}/{engine.title}", outputs[engine.title]["engine"], engine)
        for engine in engines
        if engine.title in outputs
    }
    if TUNED.step in outputs:
        choices[TUNED.step] = Runnable(f"{record.run}/{TUNED.step}", outputs[TUNED.step][TUNED.name], None)
    if not choices:
        raise InputError(f"Run {record.run} ended before it had a tuned model. `tunelathe runs` lists the others.")
    if name and name not in choices:
        raise InputError(f"Run {record.run} has built nothing called '{name}'. {suggestion(name, choices)}")
    return choices[name] if name else next(iter(choices.values()))


@contextlib.contextmanager
def brought(store: Store, runnable: Runnable, site: Site) -> Iterator[tuple[Path, Context]]:
    """Under the home folder, so that files arrive by hard link and a container can see them."""
    parent = home() / "engines"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=".in-use-") as scratch:
        folder = store.blobs.get_folder(runnable.digest, Path(scratch, "files"))
        yield folder, Context(Path(scratch), machine=this_machine(site.tools))


@contextlib.contextmanager
def loaded(store: Store, runnable: Runnable, site: Site) -> Iterator[tuple[Session, ChatTokenizer]]:
    with brought(store, runnable, site) as (folder, context):
        tokenizer = ChatTokenizer(tokenizer_folder(folder))
        if runnable.engine is None:
            from tunelathe.engines.torch_session import TorchSession

            yield TorchSession(folder, tokenizer), tokenizer
            return
        with backend_of(runnable.engine).open_session(runnable.engine, folder, context, Demand()) as session:
            yield session, tokenizer
