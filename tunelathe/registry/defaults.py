"""Finds how a version is to be asked, says so in words, and writes it into exported files."""

import contextlib
import json
import logging
from pathlib import Path

from tunelathe.backends.protocol import backend_named, tokenizer_folder
from tunelathe.data.defaults import Defaults, DefaultsFinder
from tunelathe.environment import home
from tunelathe.errors import DamagedStoreError, InputError
from tunelathe.files import read_json, replacing, write_json
from tunelathe.inference.conversation import SystemPrompts
from tunelathe.models.folder import GENERATION_CONFIG, PROCESSOR_TEMPLATES, TEMPLATE
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.recipe.model import Recipe
from tunelathe.registry.exported_template import exported_template
from tunelathe.registry.trained_answers import cap_from_stored_rows
from tunelathe.store.registry import Version, read_log
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.store import Store
from tunelathe.work.step import DATA_FILES, DATA_REPORT, TOKENIZE, TOKENIZER

logger = logging.getLogger(__name__)

_NOT_DECODING = ("_token_id", "_version", "max_length", "max_new_tokens", "cache_implementation", "use_cache")


def defaults_of(store: Store, version: Version) -> Defaults:
    kept = Defaults.model_validate(version.defaults or {})
    record = None if kept.max_new_tokens else made_by(store, version)
    return defaults_of_run(store, record) if record else kept


def defaults_of_run(store: Store, record: RunRecord) -> Defaults:
    """A run's defaults. What an earlier release did not record is found in its stored rows."""
    kept = record.metrics(TOKENIZE).get("defaults")
    defaults = Defaults.model_validate(kept) if kept else _from_stored_files(store, record)
    defaults.max_new_tokens = defaults.max_new_tokens or cap_from_stored_rows(store, record)
    return defaults


def system_prompts_of(store: Store, name: str, version: Version, defaults: Defaults) -> SystemPrompts | None:
    """The system prompts of a version and of the others of its name. None if no one prompt is known to be its own."""
    if version.run is None or "system prompts" in defaults.several:
        return None
    others: list[Version] = []
    with contextlib.suppress(DamagedStoreError):  # a run's engine must open whatever has become of the registry
        others += read_log(store, name).versions.values()
    prompts = ((each.defaults or {}).get("system") for each in others)
    return SystemPrompts(defaults.system, frozenset(filter(None, prompts)))


def _from_stored_files(store: Store, record: RunRecord) -> Defaults:
    """What the rows of a run of release 0.1 share. They are read again, once on each machine."""
    remembered = home() / "cache" / "defaults" / record.done[TOKENIZE].key
    if not remembered.exists():
        from tunelathe.data.prepare import Prepared, prepare

        recipe = Recipe.model_validate(record.recipe)
        left_out = json.loads(store.blobs.read_file(record.digest(DATA_REPORT), "report.json"))["rejected"]
        finder, lines = DefaultsFinder(), {(row["source"], row["line"]) for row in left_out}

        def take(row: Prepared, _: object) -> None:
            if not row.is_eval and (row.example.source, row.example.line) not in lines:
                finder.add(row.example, None)  # that release read no template arguments

        with scratch_folder() as scratch:
            files = store.blobs.get_folder(record.digest(DATA_FILES), scratch / "files")
            try:
                prepare(files, recipe.data, recipe.train.objective, None, take)
            except InputError as error:
                # The version must still open, so it gets what the rows before that one share.
                logger.warning("Not all training rows of run %s could be read for its defaults: %s", record.run, error)
        write_json(remembered, finder.defaults.model_dump())
    return Defaults.model_validate(read_json(remembered))


def defaults_facts(store: Store, record: RunRecord) -> list[tuple[str, str]]:
    """How a run's model is asked, as labelled lines for the card and the report."""
    defaults = defaults_of_run(store, record)
    if not (stops := record.metrics(TOKENIZE).get("stop_tokens")):
        with scratch_folder() as scratch:
            stops = ChatTokenizer(store.blobs.get_folder(record.digest(TOKENIZER), scratch)).stops
    differ = "none: the training rows have several, so each request must bring its own"
    tools = ", ".join(tool["function"]["name"] for tool in defaults.tools or ())
    return [
        ("system prompt", differ if "system prompts" in defaults.several else defaults.system or "none"),
        ("tools", differ if "lists of tools" in defaults.several else tools or "none"),
        ("template arguments", json.dumps(defaults.chat_template_kwargs) if defaults.chat_template_kwargs else "none"),
        ("stop tokens", " ".join(stops)),
        ("decoding", "greedy"),
        ("longest reply", f"{defaults.reply_cap:,} tokens"),
    ]


def write_defaults(folder: Path, version: Version, defaults: Defaults) -> bool:
    """Make a copy of a version's files decode greedily and fill in its defaults, in whatever loads them.

    Returns whether the chat template could take the defaults.
    """
    settings = tokenizer_folder(folder)
    generation = read_json(settings / GENERATION_CONFIG)
    kept = {key: value for key, value in generation.items() if key.endswith(_NOT_DECODING)}
    write_json(settings / GENERATION_CONFIG, kept | {"do_sample": False})
    tokenizer = ChatTokenizer(settings)
    source = exported_template(tokenizer.template, tokenizer.named_tokens, defaults)
    if source is not None:
        with replacing(settings / TEMPLATE) as partial:
            partial.write_bytes(source.encode())
        for path in (settings / name for name in ("tokenizer_config.json", *PROCESSOR_TEMPLATES)):
            if "chat_template" in (values := read_json(path)):
                write_json(path, values | {"chat_template": source})
    if version.engine:
        backend_named(version.engine["backend"]).write_defaults(folder, defaults)
    return source is not None
