"""Finds the files beside the steps' outputs that hold a text or may: each can be deleted without harm to a record."""

import functools
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.constraint import CONSTRAINT_FILE
from tunelathe.data.erasing.contents import contents
from tunelathe.environment import home
from tunelathe.errors import InputError
from tunelathe.files import files_under, read_json
from tunelathe.models.folder import TEMPLATE
from tunelathe.pipeline.deployed import Deployed
from tunelathe.pipeline.handover import StoredRequest
from tunelathe.store.answers import answers_by_file, keep_only
from tunelathe.store.scratch import scratch_folder
from tunelathe.store.storage import Stat
from tunelathe.store.store import Store, manifest_file
from tunelathe.upkeep.forget.redaction import redacted_record
from tunelathe.upkeep.forget.search import Search
from tunelathe.upkeep.forget.taught import answer_in, answers_only_to_them
from tunelathe.upkeep.gc import Files
from tunelathe.upkeep.home import Garbage
from tunelathe.upkeep.roots import History, keys_of

DEPLOYED = "deployed files"
_OF_A_MODEL = re.compile(r"\.(safetensors|bin|gguf|model|tiktoken)$|(^|/)(tokenizer\.json|vocab\.\w+|merges\.txt)$")
"""A vocabulary has most names in it, and is nobody's data."""
_WITH_DEFAULTS = (TEMPLATE, "Modelfile")


class Copies:
    def __init__(self, store: Store, files: Files, history: History, search: Search) -> None:
        self._store = store
        self._files = files
        self._history = history
        self._search = search
        self._texts = search.texts

    def __iter__(self) -> Iterator[Garbage]:
        yield from self._of_runs()
        yield from self._records()
        yield from self._uploads()
        yield from self._answers()
        yield from self._at_home()
        for upload in self._store.storage.unfinished():  # no run is at work, so nobody will finish one
            if not upload.name.startswith(("leases/", "registry/")):
                yield Garbage("abandoned uploads", upload.name, upload.stat.size, upload.discard)

    def _stored(self, kind: str, files: Iterable[tuple[str, Stat]]) -> Iterator[Garbage]:
        for name, stat in files:
            yield Garbage(kind, name, stat.size, functools.partial(self._store.storage.delete, name))

    def _of_runs(self) -> Iterator[Garbage]:
        """Reports, logs and checkpoints. A report shows pieces of earlier runs' rows too, so all of that name go."""
        touched = [trace.record for trace in self._search.traces if trace.erased]
        names = {record.name for record in touched}
        subjects = {record.run for record in self._history.records.values() if record.name in names}
        subjects.update(*map(keys_of, touched))
        for folder, kind in (("reports", "reports"), ("logs", "logs of steps"), ("checkpoints", "checkpoints")):
            for name, stat in self._files[folder].items():
                is_touched = Path(name.split("/")[1]).stem in subjects
                is_text = folder != "checkpoints" or name.endswith(".jsonl")
                if is_touched or (is_text and self._texts.are_in(self._store.storage.read(name) or b"")):
                    yield from self._stored(kind, [(name, stat)])

    def _records(self) -> Iterator[Garbage]:
        """Those that quote a text, of the records that a run or `deploy` writes again."""
        keys = (key for record in self._history.records.values() for key in keys_of(record))
        records: dict[str, dict[str, Any]] = {
            "steps": {manifest_file(key): each for key, each in self._history.manifests(keys).items()},
            "requests": self._store.read_all(StoredRequest, self._files["requests"]),
            "deployed": self._store.read_all(Deployed, self._files["deployed"]),
        }
        for folder, found in records.items():
            quoting = {name for name, each in found.items() if redacted_record(self._texts, each) is not each}
            files = (file for file in self._files[folder].items() if file[0] in quoting)
            yield from self._stored(DEPLOYED if folder == "deployed" else "steps", files)

    def _uploads(self) -> Iterator[Garbage]:
        """A source goes whole, since a run must not train on a part of it. What shows that it must goes last."""
        files = self._files["uploads"]
        holding = set()
        for name in (name for name in files if not _OF_A_MODEL.search(name)):
            with scratch_folder() as scratch:
                self._store.storage.download(name, scratch / "file")
                holding |= {name} if self._holds(scratch / "file", name) else set()
        sources = {name.split("/")[1] for name in holding}
        names = sorted((name for name in files if name.split("/")[1] in sources), key=holding.__contains__)
        return self._stored(DEPLOYED, ((name, files[name]) for name in names))

    def _answers(self) -> Iterator[Garbage]:
        """A teacher's answer is stored without its prompt, so one to such a row is known by its own text."""
        theirs = answers_only_to_them(self._store, self._search)
        for name, lines in answers_by_file(self._store):
            places = set(self._texts.places(lines))
            places |= {place for place, line in enumerate(lines) if theirs and answer_in(line) in theirs}
            if places:
                kept = [line for place, line in enumerate(lines) if place not in places]
                size = sum(len(lines[place]) for place in places)
                yield Garbage("stored answers", name, size, functools.partial(keep_only, self._store, name, kept))

    def _at_home(self) -> Iterator[Garbage]:
        """Downloads, engine folders, notes, and the constraints of running servers, which have read them already."""
        cache = home() / "cache"
        for folder in cache.glob("downloads/*/"):
            name = read_json(folder / "copy.json").get("name", "")
            if not _OF_A_MODEL.search(name) and any(self._holds(path, name) for path in folder.iterdir()):
                yield Garbage.at(folder, "cached files")
        for folder in home().glob("engines/*/"):  # whose template has the system prompt written into it
            templates = (path for path in files_under(folder).values() if path.name in _WITH_DEFAULTS)
            if any(self._texts.are_in(path.read_bytes()) for path in templates):
                yield Garbage.at(folder, "engine folders")
        notes = [*files_under(cache / "defaults").values(), *home().glob(f"scratch/*/constraint/{CONSTRAINT_FILE}")]
        yield from (Garbage.at(path, "cached files") for path in notes if self._texts.are_in(path.read_bytes()))

    def _holds(self, path: Path, name: str) -> bool:
        if not path.stat().st_size:
            return False
        try:
            return any(map(self._texts.are_in, contents(path, name, self._search.encodings)))
        except InputError:  # it is not in the format that its name says, as a download's own notes are not
            return self._texts.are_in(path.read_bytes())
