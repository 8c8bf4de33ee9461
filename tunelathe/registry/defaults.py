"""Finds how a version is to be asked, says so in words, and writes it into exported files."""

import contextlib
import functools
import json
from pathlib import Path

from tunelathe.backends.protocol import backend_of, tokenizer_folder
from tunelathe.errors import DamagedStoreError
from tunelathe.files import read_json, replacing, write_json
from tunelathe.inference.conversation import SystemPrompts
from tunelathe.model_kinds import kind_named
from tunelathe.models.folder import GENERATION_CONFIG, PROCESSOR_TEMPLATES, TEMPLATE
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.pipeline.records import RunRecord, made_by, trained_rows
from tunelathe.pipeline.result import RunResult
from tunelathe.registry.exported_template import exported_template
from tunelathe.store.registry import read_log
from tunelathe.store.store import Store
from tunelathe.store.version import Origin, Version
from tunelathe.work.defaults import Defaults
from tunelathe.work.step import TOKENIZER

_NOT_DECODING = ("_token_id", "_version", "max_length", "max_new_tokens", "cache_implementation", "use_cache")


def defaults_of(store: Store, version: Version) -> Defaults:
    kept = version.defaults or Defaults()
    record = None if kept.max_new_tokens else made_by(store, version)
    return trained_rows(store, record).defaults() if record else kept


def labels_of(store: Store, version: Version) -> dict[str, bool]:
    """A version's labels, and whether each may be named. Empty if its answers are not labels, or are not known."""
    record = made_by(store, version)
    return trained_rows(store, record).labels() if record else (version.origin or Origin()).labels


def system_prompts_of(store: Store, name: str, version: Version, defaults: Defaults) -> SystemPrompts | None:
    """The system prompts of a version and of the others of its name. None if no one prompt is known to be its own."""
    if not (version.run or version.origin) or "system prompts" in defaults.several:
        return None
    others: list[Version] = []
    with contextlib.suppress(DamagedStoreError):  # a run's engine must open whatever has become of the registry
        others += read_log(store, name).versions.values()
    prompts = (each.defaults.system for each in others if each.defaults)
    return SystemPrompts(
        defaults.system, frozenset(filter(None, prompts)), defaults.traffic.task if defaults.traffic else ""
    )


def defaults_facts(store: Store, record: RunRecord) -> list[tuple[str, str]]:
    """How a run's model is asked, as labelled lines for the card and the report."""
    facts = record.kind.facts(functools.partial(store.blobs.read_file, record.digest(TOKENIZER)))
    if facts is not None:
        return facts
    rows = trained_rows(store, record)
    defaults = rows.defaults()
    differ = "none: the training rows have several, so each request must bring its own"
    tools = ", ".join(defaults.tool_names)
    return [
        ("system prompt", differ if "system prompts" in defaults.several else defaults.system or "none"),
        ("tools", differ if "lists of tools" in defaults.several else tools or "none"),
        ("template arguments", json.dumps(defaults.chat_template_kwargs) if defaults.chat_template_kwargs else "none"),
        ("stop tokens", " ".join(rows.stop_tokens())),
        ("decoding", "greedy"),
        ("replies are kept to", RunResult.of(record).constraint or "nothing: they are free text"),
        ("longest reply", f"{defaults.reply_cap:,} tokens"),
    ]


def write_defaults(folder: Path, version: Version, defaults: Defaults) -> bool:
    """Make a copy of a version's files decode greedily and fill in its defaults, in whatever loads them.

    Returns whether the chat template could take the defaults.
    """
    if version.kind and not kind_named(version.kind).has_template:
        return True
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
    if version.engine_settings:
        backend_of(version.engine_settings).write_defaults(folder, defaults)
    return source is not None
