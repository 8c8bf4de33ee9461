"""What the server last saw of the registry, so that no request waits for the store."""

import time
from typing import Any

from tunelathe.registry.reference import ResolvedReference
from tunelathe.serve.errors import ApiError
from tunelathe.serve.served import name_of
from tunelathe.store.registry import Log, last_change, model_names, read_log
from tunelathe.store.store import Store

_MOST_TIME_LISTING = 0.01
"""The share of the server's time that may go to listing the registry's names."""


class RegistryView:
    """The names in the registry, and the history of the one that is served."""

    def __init__(self, store: Store, name: str, reference: str) -> None:
        self._store = store
        self._followed = reference.partition("/")[0]
        self._log = Log(name=name)
        self._names = frozenset[str]()
        self._listing_due = 0.0

    def refresh(self) -> int:
        """Read what has changed, and return how many changes the served name has had."""
        changes = last_change(self._store, self._log.name)
        if changes != len(self._log.changes):
            self._log = read_log(self._store, self._log.name)
        began = time.monotonic()
        if began >= self._listing_due:
            self._names = frozenset(model_names(self._store))
            self._listing_due = began + min(60, (time.monotonic() - began) / _MOST_TIME_LISTING)
        return changes

    def check(self, model: Any, served: ResolvedReference) -> None:
        """Refuse a request whose `model` is a name or a version of the registry that is not served."""
        if not isinstance(model, str) or model in (name_of(served), self._followed, self._log.name):
            return
        name, is_version, rest = model.partition("@")
        if name not in self._names and name != self._log.name:
            return  # such as the name of the hosted model that a client was written for
        if not (is_version and name == self._log.name and self._means(rest, served)):
            message = f"This server answers as {name_of(served)}, and not as {model:.200}. Check the URL and `model`."
            raise ApiError(404, message, param="model", code="model_not_found")

    def _means(self, written: str, served: ResolvedReference) -> bool:
        """Whether what follows the @ of a reference names the served version."""
        label, _, part = written.partition("/")
        version = self._log.versions.get(self._log.numbers.get(label, 0))
        is_served = version is not None and (
            version.number == served.version.number or version.digest == served.version.digest
        )
        is_engine = part == "engine" and served.version.engine is not None
        return is_served and (part in ("", served.version.title) or is_engine)
