"""Remembers the texts that were forgotten, each by a salted hash from which it cannot be read back."""

from tunelathe.store.store import Record, Store
from tunelathe.work.base import Fingerprint

FORGOTTEN = "forgotten"


class StoredFingerprint(Record):
    fingerprint: Fingerprint


def fingerprints_in(store: Store) -> list[Fingerprint]:
    return [each.fingerprint for each in store.read_all(StoredFingerprint, store.storage.walk(FORGOTTEN)).values()]


def fingerprint_file(fingerprint: Fingerprint) -> str:
    return f"{FORGOTTEN}/{fingerprint.digest[:16]}.json"


def remember(store: Store, fingerprint: Fingerprint) -> None:
    store.mark_format()
    store.write(fingerprint_file(fingerprint), StoredFingerprint(fingerprint=fingerprint))
