"""Translates an entry of LLaMA-Factory's dataset_info.json into the keys of a source."""

from typing import Any

from tunelathe.errors import InputError, suggestion
from tunelathe.recipe.base import validate
from tunelathe.recipe.data import Source

INFO_FILE = "dataset_info.json"

_COLUMNS = {"query": "input", "kto_tag": "label"}
_TAGS = {"observation_tag": "tool", "function_tag": "function_call"}
_KEYS = {"subset": "subset", "split": "split", "folder": "folder", "num_samples": "samples"}


def read_entry(info: dict[str, Any], location: str, name: str | None) -> tuple[str, dict[str, Any]]:
    """Where the entry's rows are, and how to read them."""
    if name is None or name not in info:
        problem = f"has no entry '{name}'" if name else "lists data sets; name one with `entry`"
        raise InputError(f"{location} {problem}. {suggestion(name or '', info):.400}")
    entry, origin = info[name], f"{location}, entry '{name}'"
    if not (isinstance(entry, dict) and all(isinstance(entry.get(key, {}), dict) for key in ("columns", "tags"))):
        raise InputError(f"{origin} must be a JSON object, and so must its columns and tags.")
    columns = {_COLUMNS.get(key, key): value for key, value in entry.get("columns", {}).items() if value}
    if media := next((key for key in ("images", "videos", "audios") if key in columns), None):
        raise InputError(f"{origin} has {media}, and only text can be trained on. Choose another entry.")
    keys = {ours: entry[theirs] for theirs, ours in _KEYS.items() if entry.get(theirs)} | {"columns": columns}
    keys["tags"] = {_TAGS.get(key, key.removesuffix("_tag")): value for key, value in entry.get("tags", {}).items()}
    if entry.get("ranking"):
        keys["shape"] = "preference"
    if "hf_hub_url" in entry or "ms_hub_url" in entry:
        rows = f"hf://{entry['hf_hub_url']}" if "hf_hub_url" in entry else f"ms://{entry['ms_hub_url']}"
    elif isinstance(file := entry.get("cloud_file_name") or entry.get("file_name"), str):
        rows = file if "://" in file or file.startswith("/") else location.removesuffix(INFO_FILE) + file
    else:
        raise InputError(f"{origin} has no file_name, hf_hub_url or ms_hub_url. Give it one.")
    validate(Source, keys | {"source": rows, "entry": name}, origin)
    return rows, keys


def with_entry(source: Source, entry: dict[str, Any]) -> Source:
    """A source with an entry's keys added. What the recipe sets wins."""
    if not entry:
        return source
    own = source.model_dump(exclude_defaults=True)
    return Source.model_validate(entry | own | {key: entry[key] | own.get(key, {}) for key in ("columns", "tags")})
