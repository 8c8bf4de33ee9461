"""Reads a request log, and sums up what each version saved and which tasks the callers have."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from pathlib import Path

from tunelathe.data.example import Rejection, RowError
from tunelathe.data.log_files import Line, in_order, is_requests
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
        return _summed(line for line in lines if line.time >= since)


def _summed(lines: Iterable[Line]) -> Json:
    total = Savings()
    versions = defaultdict[str, Savings](Savings)
    alarms: dict[str, str] = {}
    tasks = Counter[str]()
    systems: dict[str, str] = {}
    faults: list[Rejection] = []
    for _, name, number, record in lines:
        if isinstance(record, RowError):
            faults.append(record.at(name, number))
            continue
        if "alarm" in record:
            alarms.setdefault(record["model"], record["time"])
            continue
        total.add(record)
        versions[str(record.get("model"))].add(record)
        task = record["request"].get("task")
        if task and "audit_of" not in record:
            tasks[task] += 1
            systems.setdefault(task, _system_of(record["request"]["messages"][0]))
    commonest = tasks.most_common(_LISTED_TASKS)
    return total.as_json() | {
        "versions": [{"version": name, **each.as_json(), "alarm": alarms.get(name)} for name, each in versions.items()],
        "tasks": [{"task": task, "requests": count, "system": systems[task]} for task, count in commonest],
        "other_tasks": len(tasks) - len(commonest),
        "notices": [f"{len(faults):,} lines are not counted, the first at {fault}." for fault in faults[:1]],
    }


def _system_of(first_turn: Json) -> str:
    text = first_turn.get("content") if first_turn.get("role") == "system" else None
    return str(text or "")[:_SHOWN_CHARACTERS]
