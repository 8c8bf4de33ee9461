"""Says what is left to do after `forget`, and where the texts may be that it cannot erase."""

import os
from collections.abc import Iterator
from pathlib import PurePosixPath

from tunelathe.data.erasing.logs import LogFiles
from tunelathe.data.log_files import is_log
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.environment import home
from tunelathe.pipeline.records import RunRecord
from tunelathe.upkeep.forget.copies import DEPLOYED
from tunelathe.upkeep.forget.receipt import Receipt
from tunelathe.upkeep.forget.search import SOURCES, Search
from tunelathe.upkeep.roots import History
from tunelathe.working_folders import abandoned_in

_MOST_NAMED = 10


def notices_of(receipt: Receipt) -> Iterator[str]:
    for version in (version for version in receipt.versions if version.files == "kept"):
        yield (
            f"{version.version} learned those rows, and keeps serving as {' and '.join(version.aliases)} until it is "
            "replaced. Run its recipe again, and use `promote` if the gate holds that run back. Then run this command "
            "once more, which removes the old weights and labels."
        )
    if any(place.kind == DEPLOYED for place in receipt.places):
        yield "A deployment's copy of your files holds a text. Take it out of those files, and run `deploy` again."


def out_of_reach(search: Search, history: History, logs: list[LogFiles], *, is_remote: bool) -> Iterator[str]:
    def listed(names: list[str], opening: str) -> str:
        return _listed(list(map(search.texts.redacted, names)), opening)

    own, read_logs = _origins(search)
    yield f"Your own files{listed(own, ', such as ')}. Later runs leave those rows out, but the files keep them."
    yield "Earlier exports, reports and predictions that were written elsewhere, and backups of the store."
    if unsearched := sorted(read_logs - {log.url for log in logs}):
        yield f"Request logs that runs have read{listed(unsearched, ': ')}. Give each with --log."
    elif not logs:
        yield "Request logs, since none was given with --log."
    if packed := [f"{log.url}/{name}" for log in logs for name in log.packed]:
        yield f"Compressed files of a log{listed(packed, ': ')}. Unpack them first."
    imported = [f"{log.name}@{n}" for log in history.logs for n, version in log.stored.items() if version.run is None]
    if imported:
        yield f"Whatever imported versions have learned{listed(imported, ': ')}."
    if any(_is_in_a_name(search, record) for record in history.records.values()):
        yield "The names and paths of recipes and files, which the records of runs keep."
    if search.learned and set(home().glob("scratch/*")) - set(abandoned_in(home() / "scratch")):
        yield "The copy of a version that a running server has loaded, until that server is restarted."
    yield "What endpoints, fallbacks and notifiers were sent, and the Hub's cache of data sets."
    if os.environ.get("PREFECT_API_URL"):
        yield "The logs and artifacts of a Prefect server, unless `tunelathe up` runs it from this home."
    if is_remote:
        yield "The TUNELATHE_HOME of each other machine. Run this command there too."
        yield "The old versions of objects, in a bucket that keeps them."


def _origins(search: Search) -> tuple[list[str], set[str]]:
    """Where the sources came from that hold a text, and where the logs are that any run has read."""
    own: set[str] = set()
    logs = set()
    for trace in search.traces:
        holding = {name for folder in trace.named(SOURCES) for name in search.occurrences(folder)}
        holding = {name.removesuffix(SAVED_SUFFIX) for name in holding}
        for name, file in trace.record.pins.get("data", {}).get("files", {}).items():
            location = file["location"]
            if is_log(name):
                logs.add(location.removesuffix(f"/{PurePosixPath(name).name}"))
            elif any(each == name or each.startswith(f"{name}/") or name.startswith(f"{each}.") for each in holding):
                own.add(location)
    return sorted(own), logs


def _is_in_a_name(search: Search, record: RunRecord) -> bool:
    files = record.pins.get("data", {}).get("files", {}).values()
    return search.texts.are_in_value([record.name, record.recipe_file, *(file["location"] for file in files)])


def _listed(names: list[str], opening: str) -> str:
    more = f" and {len(names) - _MOST_NAMED:,} more" if len(names) > _MOST_NAMED else ""
    return f"{opening}{', '.join(names[:_MOST_NAMED])}{more}" if names else ""
