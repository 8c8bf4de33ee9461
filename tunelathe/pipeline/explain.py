"""Says why a step runs, by comparing what was hashed into its key now and the last time."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from tunelathe.pipeline.execute import Request
from tunelathe.store.store import Store

_INPUTS = {
    "adapter": "the adapter",
    "checkpoint": "the checkpoint",
    "columns": "the held-out rows' columns",
    "defaults": "the defaults",
    "engine": "the engine",
    "eval": "the held-out rows",
    "files": "the data files",
    "grades": "the judge's grades",
    "labels": "the labels",
    "model": "the tuned model",
    "origins": "the held-out rows' files or lines",
    "replies": "the replies",
    "rows": "the rows",
    "tokenizer": "the tokenizer",
    "train": "the training rows",
    "weights": "the weights",
    "widening": "the rows that were held out earlier",
}
_MOST_REASONS = 4
_ABSENT = object()


def why_it_runs(store: Store, last_key: str | None, request: Request) -> str:
    if request.rerun:
        return "asked to rerun"
    last = store.finished(last_key) if last_key else None
    if last is None:
        return "its earlier result was damaged or removed" if last_key else "first run"
    return _differences(last.identity, request.identity)


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> str:
    if old["version"] != new["version"]:
        return "this release of tunelathe does the step differently"
    reasons = list(_changes(old["settings"], new["settings"], ""))
    changed = [name for name in new["inputs"] | old["inputs"] if old["inputs"].get(name) != new["inputs"].get(name)]
    reasons += [f"{_INPUTS.get(name, name)} changed" for name in changed]
    more = f", and {len(reasons) - _MOST_REASONS} more" if len(reasons) > _MOST_REASONS else ""
    return "; ".join(reasons[:_MOST_REASONS]) + more


def _changes(old: Any, new: Any, path: str) -> Iterator[str]:
    if old == new:
        return
    if path == "files" and isinstance(old, dict) and isinstance(new, dict):
        yield from _file_changes(old, new)
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            yield from _changes(old.get(key, _ABSENT), new.get(key, _ABSENT), f"{path}.{key}".lstrip("."))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new) and isinstance(new[0], dict):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from _changes(*pair, f"{path}.{index}")
    else:
        values = "" if _ABSENT in (old, new) else f" from {json.dumps(old)} to {json.dumps(new)}"
        yield f"{path} changed{values if len(values) < 60 else ''}"


def _file_changes(old: dict[str, Any], new: dict[str, Any]) -> Iterator[str]:
    def short(name: str) -> str:
        return name.split("/", 2)[-1]  # data files are filed under SPLIT/NUMBER/

    gone = {name: file for name, file in old.items() if name not in new}
    for name, file in new.items():
        if name in old:
            if old[name] != file:
                yield f"{short(name)} changed"
        elif former := next((former for former, same in gone.items() if same == file), None):
            del gone[former]
            is_renamed = short(former) != short(name)
            yield f"{short(former)} was renamed to {short(name)}" if is_renamed else f"{short(name)} moved"
        else:
            yield f"{short(name)} is new"
    yield from (f"{short(name)} is gone" for name in gone)
