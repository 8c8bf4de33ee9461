"""Numbered versions of a model, and the aliases that point at them.

Each name has a log of changes, in numbered files that are only ever created. To make a change is to create the next
file, which just one process can do, so every change was decided in full knowledge of those before it.
"""

import contextlib
import getpass
import platform
import re
import uuid
from collections.abc import Callable
from typing import Any, Literal

from pydantic import Field

from tunelathe.environment import now
from tunelathe.errors import DamagedStoreError, InputError, suggestion
from tunelathe.recipe.gate import NOT_AN_ALIAS
from tunelathe.store.store import Record, Store
from tunelathe.store.version import Version

FOLDER = "registry"
_WORD = r"[A-Za-z0-9][A-Za-z0-9._-]{0,79}"


def _who() -> str:
    with contextlib.suppress(KeyError, OSError):
        return f"{getpass.getuser()}@{platform.node()}"
    return platform.node()


class Change(Record):
    id: str = Field(default_factory=lambda: uuid.uuid4().hex)
    action: Literal["add", "promote", "rollback", "remove", "forget"]
    """`remove` drops a version's files, and `forget` marks it as having learned rows that were erased."""
    version: int
    alias: str | None = None
    replaced: int | None = None
    added: Version | None = None
    reference: int | None = None
    """The earlier version that later ones must not fall behind either. None where that is this one."""
    who: str = Field(default_factory=_who)
    when: str = Field(default_factory=now)
    why: str

    @property
    def summary(self) -> str:
        if self.action == "add":
            return f"added version {self.version}"
        if self.action == "remove":
            return f"removed the files of version {self.version}"
        if self.action == "forget":
            return f"erased rows that version {self.version} had learned"
        verb = "rolled back" if self.action == "rollback" else "moved"
        return (
            f"{verb} {self.alias} {f'from version {self.replaced} ' if self.replaced else ''}to version {self.version}"
        )


class Log(Record):
    """A model's changes, in order.

    Also stored whole, as a summary that saves reading each change. The numbered files alone are the truth.
    """

    name: str
    changes: list[Change] = []

    @property
    def versions(self) -> dict[int, Version]:
        return {change.version: change.added for change in self.changes if change.added}

    @property
    def aliases(self) -> dict[str, int]:
        return {change.alias: change.version for change in self.changes if change.alias}

    @property
    def removed(self) -> dict[int, Change]:
        """The versions whose files are gone."""
        return {change.version: change for change in self.changes if change.action == "remove"}

    @property
    def forgotten(self) -> set[int]:
        """The versions that learned rows which have since been erased."""
        return {change.version for change in self.changes if change.action == "forget"}

    @property
    def stored(self) -> dict[int, Version]:
        """The versions that have their files."""
        removed = self.removed
        return {number: version for number, version in self.versions.items() if number not in removed}

    @property
    def usable(self) -> dict[int, Version]:
        """The versions to which an alias may be moved."""
        forgotten = self.forgotten
        return {number: version for number, version in self.stored.items() if number not in forgotten}

    @property
    def needed(self) -> dict[int, str]:
        """The versions whose files must stay, each with the reason."""
        references = {self.reference(alias): f"the gate's reference for {alias}" for alias in self.aliases}
        return references | {number: f"{self.name}@{alias}" for alias, number in self.aliases.items()}

    @property
    def numbers(self) -> dict[str, int]:
        """The version that each word after an @ names."""
        versions = self.versions
        return self.aliases | {"latest": len(versions)} | {f"{v}{n}": n for n in versions for v in ("", "v")}

    def describe(self, number: int) -> dict[str, Any]:
        first = next(change for change in self.changes if change.version == number)
        assert first.added is not None
        return (
            first.added.model_dump(exclude={"number"})
            | {
                "name": self.name,
                "version": number,
                "digest": first.added.digest,
                "aliases": [alias for alias, held in self.aliases.items() if held == number],
                "rolled_back": any(c.action == "rollback" and c.replaced == number for c in self.changes),
                "removed": number in self.removed,
                "forgotten": number in self.forgotten,
            }
            | first.model_dump(include={"who", "when", "why"})
        )

    def reference(self, alias: str) -> int:
        """The last version that was put there by hand, or was proven better than the reference before it."""
        current = (alias, self.aliases[alias], "promote")
        change = next(each for each in reversed(self.changes) if (each.alias, each.version, each.action) == current)
        return change.reference if change.reference and change.reference in self.usable else change.version

    def number_of(self, candidate: Version) -> int | None:
        """A run that makes a removed or forgotten version's files again has made a new version."""
        return next((number for number, each in self.usable.items() if each.identity == candidate.identity), None)

    def promotion(self, candidate: Version, alias: str | None, why: str) -> Change | None:
        """The change that adds a version and moves an alias to it, or None when that would change nothing."""
        known, current = self.number_of(candidate), self.aliases.get(alias or "")
        if known and (alias is None or known == current):
            return None
        number = known or len(self.versions) + 1
        added = None if known else candidate.model_copy(update={"number": number})
        action: Literal["add", "promote"] = "promote" if alias else "add"
        return Change(action=action, version=number, alias=alias, replaced=current, added=added, why=why)

    def rollback(self, alias: str, why: str) -> Change:
        held: list[int] = []
        for change in self.changes:
            if change.alias == alias:
                held = [*held, change.version] if change.action == "promote" else _without(held, change.replaced)
        if not held:
            raise InputError(f"{self.name} has no alias '{alias}'. `tunelathe models {self.name}` lists its versions.")
        current = self.aliases[alias]
        earlier = _without(held, current)
        usable = [number for number in earlier if number in self.usable]
        if not usable:
            cause = ", since each was removed or had learned forgotten rows" if earlier else ""
            raise InputError(
                f"{self.name}@{alias} has no earlier version to go back to{cause}. "
                "Put another there with `tunelathe promote`."
            )
        return Change(action="rollback", version=usable[-1], alias=alias, replaced=current, why=why)

    def removal(self, number: int, why: str) -> Change | None:
        """The change that gives up a version's files, or None if they are gone or must stay."""
        if number in self.removed or number in self.needed:
            return None
        return Change(action="remove", version=number, why=why)


def _without(held: list[int], number: int | None) -> list[int]:
    return [each for each in held if each != number]


def is_reference(text: str) -> bool:
    return re.fullmatch(f"{_WORD}@{_WORD}", text) is not None


def check_names(name: str, alias: str | None = None) -> None:
    for word in (name, *([] if alias is None else [alias])):
        if not re.fullmatch(_WORD, word):
            raise InputError(f"The name {word!r} must start with a letter or digit, and hold only those and . _ -")
    if alias and NOT_AN_ALIAS.fullmatch(alias):
        raise InputError(f"'{alias}' already names a version, so it cannot be an alias. Use a word such as staging.")


def model_names(store: Store) -> list[str]:
    return sorted({name.split("/")[1] for name in store.storage.walk(FOLDER) if name.count("/") == 2})


def change_file(name: str, number: int) -> str:
    return f"{FOLDER}/{name}/{number:06d}.json"


def summary_file(name: str) -> str:
    return f"{FOLDER}/{name}/summary"


def last_change(store: Store, name: str) -> int:
    files = store.storage.names(f"{FOLDER}/{name}")
    return max((int(file[:-5]) for file in files if re.fullmatch(r"\d+\.json", file)), default=0)


def read_log(store: Store, name: str) -> Log:
    check_names(name)
    log = store.read_if_whole(Log, summary_file(name)) or Log(name=name)
    wanted = [change_file(name, number + 1) for number in range(len(log.changes), last_change(store, name))]
    found = store.read_all(Change, wanted)
    if lost := [file for file in wanted if file not in found]:
        raise DamagedStoreError(f"{store.url}/{lost[0]} is missing. Bring it back from a backup of the store.")
    log.changes += found.values()
    return log


def existing_log(store: Store, name: str) -> Log:
    if (log := read_log(store, name)).changes:
        return log
    names = model_names(store)
    hint = suggestion(name, names) if names else "A recipe's `gate`, `tunelathe promote` or `import` adds one."
    raise InputError(f"The registry in {store.url} has no model '{name}'. {hint}")


def find_version(store: Store, reference: str) -> tuple[Log, Version]:
    """Find a version that has its files, by NAME@ALIAS, NAME@NUMBER or NAME@latest."""
    log, version = find_in_history(store, reference)
    if version.number in log.removed:
        cause = ", since it had learned rows that were forgotten" if version.number in log.forgotten else ""
        raise InputError(
            f"The files of {log.name}@{version.number} were removed on {log.removed[version.number].when[:10]}{cause}. "
            f"`tunelathe models {log.name}` lists the other versions."
        )
    return log, version


def refuse_forgotten(log: Log, version: Version) -> None:
    """Refuse to spread a version that learned forgotten rows, to another alias or to another model."""
    if version.number in log.forgotten:
        raise InputError(
            f"{log.name}@{version.number} learned rows that were forgotten, so it may only serve until it is replaced. "
            "Train a new version from the base model."
        )


def find_in_history(store: Store, reference: str) -> tuple[Log, Version]:
    """Find a version, whether or not it still has its files."""
    name, _, label = reference.partition("@")
    log = existing_log(store, name)
    versions = log.versions
    if label not in log.numbers:
        known = ", ".join([*log.aliases, "latest"])
        raise InputError(f"There is no {reference}. After the @, write {known}, or a number up to {len(versions)}.")
    return log, versions[log.numbers[label]]


def append(store: Store, log: Log, change: Change) -> bool:
    """Add a change to the log. If someone else changed the log since it was read, write nothing and return False."""
    if store.create(change_file(log.name, len(log.changes) + 1), change).id != change.id:
        return False
    log.changes.append(change)
    store.write(summary_file(log.name), log)
    return True


def update(store: Store, name: str, decide: Callable[[Log], Change | None]) -> tuple[Log, Change | None]:
    while True:
        log = read_log(store, name)
        if (change := decide(log)) is None or append(store, log, change):
            return log, change
