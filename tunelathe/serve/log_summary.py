"""Reads a request log, and sums up what each version saved and which tasks the callers have."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from tunelathe.data.log_files import in_order, is_requests
from tunelathe.destinations import local_path
from tunelathe.errors import InputError
from tunelathe.files import temporary_folder
from tunelathe.serve.bodies import Json
from tunelathe.serve.savings import Savings
from tunelathe.store.store import open_storage

_LISTED_TASKS = 20
_SHOWN_CHARACTERS = 80


def summary_of(place: str, since: str = "") -> Json:
    """`since` is a time in UTC, in ISO's spelling."""
    storage = open_storage(place if "://" in place else str(local_path(place)))
    names = list(filter(is_requests, storage.names("")))
    if not names:
        raise InputError(f"{place} is no request log. Give the place that `serve` had as --log.")
    with temporary_folder() as scratch:
        is_remote = "://" in place
        for name in names if is_remote else ():
            storage.download(name, scratch / name)
        folder = scratch if is_remote else Path(storage.url)
        lines = in_order({name: folder / name for name in names})
        return _summed(line.record for line in lines if isinstance(line.record, dict) and line.time >= since)


def _summed(records: Iterable[Json]) -> Json:
    total = Savings()
    versions = defaultdict[str, Savings](Savings)
    alarms: dict[str, str] = {}
    tasks = Counter[str]()
    systems: dict[str, str] = {}
    for record in records:
        if "alarm" in record:
            alarms.setdefault(record["model"], record["time"])
            continue
        total.add(record)
        versions[str(record.get("model"))].add(record)
        task = record["request"].get("task")
        if task and "audit_of" not in record:
            tasks[task] += 1
            first = record["request"]["messages"][0]
            systems.setdefault(task, str(first.get("content"))[:_SHOWN_CHARACTERS] * (first.get("role") == "system"))
    commonest = tasks.most_common(_LISTED_TASKS)
    return total.as_json() | {
        "versions": [{"version": name, **each.as_json(), "alarm": alarms.get(name)} for name, each in versions.items()],
        "tasks": [{"task": task, "requests": count, "system": systems[task]} for task, count in commonest],
        "other_tasks": len(tasks) - len(commonest),
    }
