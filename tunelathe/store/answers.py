"""Keeps endpoints' and teachers' answers, one to a file. They were paid for, so `gc` never removes them."""

import contextlib
from typing import Any

from tunelathe.errors import DamagedStoreError
from tunelathe.store.store import Record, Store

ANSWERS = "answers"


class StoredAnswer(Record):
    answer: dict[str, Any]


class StoredAnswers:
    def __init__(self, store: Store) -> None:
        self._store = store

    def get(self, key: str) -> dict[str, Any] | None:
        with contextlib.suppress(DamagedStoreError):  # it is asked again
            if stored := self._store.read(StoredAnswer, _file(key)):
                return stored.answer
        return None

    def __setitem__(self, key: str, answer: dict[str, Any]) -> None:
        self._store.write(_file(key), StoredAnswer(answer=answer))


def _file(key: str) -> str:
    return f"{ANSWERS}/{key[:2]}/{key}.json"
