"""The public Python API, which the commands use too."""

import contextlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelathe.environment import configure_libraries
from tunelathe.errors import InputError, TunelatheError, suggestion
from tunelathe.files import read_json
from tunelathe.pipeline import gate
from tunelathe.pipeline.export import export_files, located_summary
from tunelathe.pipeline.observer import Observer
from tunelathe.pipeline.reference import brought, loaded, resolve
from tunelathe.pipeline.run import Run
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import load_site
from tunelathe.store.scratch import full_disk_explained
from tunelathe.store.store import open_store
from tunelathe.work.base import STAGES, Stage

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

    from tunelathe.data.replies import ParsedReply
    from tunelathe.engines.chat import Chat

_Path = str | os.PathLike[str]


class Engine:
    """What `load_engine` gives. It decodes greedily, from the token ids that training would have seen."""

    def __init__(self, chat: "Chat") -> None:
        self._chat = chat

    def chat(
        self,
        messages: str | Sequence[Mapping[str, Any]],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        max_new_tokens: int = 512,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> "ParsedReply":
        """The reply to one question, or to OpenAI-style messages, without its reasoning.

        It is a string that also has `reasoning`, `content` (the text without tool calls), `tool_calls` and `raw`.
        """
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self._chat.reply(turns, max_new_tokens, tools, chat_template_kwargs)


def run(
    recipe: _Path,
    *,
    overrides: Mapping[str, Any] | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
    until: str | None = None,
    rerun: str | None = None,
) -> dict[str, Any]:
    """Run a recipe file and return what `tunelathe run --json` prints.

    `overrides` merge into the recipe, nested or by dotted keys. Bad input raises `InputError`. A refusal by the gate
    raises nothing: `status` is then "refused".
    """
    begun = _begin(recipe, overrides, store, site, until, rerun, Observer())
    _complete(begun)
    return located_summary(begun.store, begun.record)


def export(run: str, step: str, folder: _Path, *, store: _Path | None = None, site: _Path | None = None) -> Path:
    """Copy files of a run, or of NAME@ALIAS, into a new or empty folder. `step` is `model`, or an engine's name."""
    target = Path(folder).expanduser().absolute()
    export_files(open_store(store, load_site(site)), run, step, target)
    return target


def load_model(
    reference: str, *, store: _Path | None = None, site: _Path | None = None
) -> "tuple[PreTrainedModel, PreTrainedTokenizerBase]":
    """The merged model of a run or of NAME@ALIAS, on a GPU if there is one, and its tokenizer."""
    configure_libraries()
    from transformers import PreTrainedTokenizerFast

    from tunelathe.models import load

    settings = load_site(site)
    opened = open_store(store, settings)
    with brought(opened, resolve(opened, f"{reference.partition('/')[0]}/model"), settings) as (folder, _):
        scores = "SequenceClassification" in str(read_json(folder / "config.json").get("architectures"))
        return load.load_model(folder, classifier=scores), PreTrainedTokenizerFast.from_pretrained(folder)


@contextmanager
def load_engine(reference: str, *, store: _Path | None = None, site: _Path | None = None) -> Iterator[Engine]:
    """Open what `tunelathe chat` would, whatever its format. A server that it needs stops when the block ends."""
    configure_libraries()
    settings = load_site(site)
    opened = open_store(store, settings)
    with loaded(opened, resolve(opened, reference), settings) as chat:
        yield Engine(chat)


def import_model(
    source: _Path,
    name: str,
    *,
    alias: str | None = None,
    why: str | None = None,
    store: _Path | None = None,
    site: _Path | None = None,
) -> dict[str, Any]:
    """Add a Hugging Face model or a GGUF file to the registry, and return what `tunelathe import --json` prints."""
    configure_libraries()
    from tunelathe.pipeline import importing

    return importing.import_model(open_store(store, load_site(site)), os.fspath(source), name, alias, why)


def _begin(
    recipe: _Path,
    overrides: Mapping[str, Any] | None,
    store: _Path | None,
    site: _Path | None,
    until: str | None,
    rerun: str | None,
    observer: Observer,
) -> Run:
    configure_libraries()
    stages = _stage(until), _stage(rerun)
    checked = load_recipe(Path(recipe).expanduser(), overrides)
    settings = load_site(site)
    with full_disk_explained():
        return Run.begin(checked, settings, open_store(store, settings), observer, until=stages[0], rerun=stages[1])


def _complete(run: Run) -> None:
    with full_disk_explained(), run:
        if not _finish_from_store(run):
            from tunelathe.flows.launch import launch

            launch(run)
            return
    from tunelathe.pipeline.report import store_report

    with contextlib.suppress(TunelatheError, OSError):  # `report` makes it again
        store_report(run.store, run.record)


def _finish_from_store(run: Run) -> bool:
    """A gate's decision goes through a server if one is set, since automations may wait for it."""
    while run.reuse():
        if not gate.is_due(run):
            return True
        if os.environ.get("PREFECT_API_URL"):
            break
        gate.decide(run)
    return False


def _stage(name: str | None) -> Stage | None:
    for stage in (None, *STAGES):
        if name == stage:
            return stage
    raise InputError(f"There is no stage '{name}'. {suggestion(str(name), STAGES)}")
