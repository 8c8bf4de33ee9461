"""Finds which of a fallback's logged answers may be learned: those of one task, as the fallback now gives them."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tunelathe.data.example import LoggedRow, PassedOverError, RowError
from tunelathe.data.log_files import Line, conversation_of, in_order, row_of
from tunelathe.data.seen import folded
from tunelathe.data.traffic import RANDOM_MARKS, WHOLE_ENDINGS, task_of
from tunelathe.data.values import plain_json
from tunelathe.errors import InputError
from tunelathe.recipe.data import Source
from tunelathe.work.defaults import Traffic

_RECENT_REQUESTS = 5000
_FEWEST_CONFIRMATIONS = 2
_MOST_CONTRADICTED = 0.2
_LISTED_TASKS = 5


@dataclass
class _Change:
    """A moment from which the fallback answers otherwise, and what became of the small model's sure answers then."""

    time: str
    confirmed: Counter[str] = field(default_factory=Counter)
    contradicted: Counter[str] = field(default_factory=Counter)

    def spares(self, answer: str) -> bool:
        """Whether the fallback still gives an answer where it used to."""
        confirmed = self.confirmed[folded(answer)]
        contradicted = self.contradicted[folded(answer)]
        return confirmed >= _FEWEST_CONFIRMATIONS and contradicted <= _MOST_CONTRADICTED * (confirmed + contradicted)


class _Last(NamedTuple):
    """Of one conversation, the line of its last whole answer, and when it was last drawn at random."""

    place: tuple[str, int]
    drawn: str


class LogSurvey:
    """Chooses a log's task, reads that task's requests, and then says which row each line makes."""

    def __init__(self, paths: dict[str, Path], source: Source) -> None:
        self._source = source
        self._tasks = Counter[str]()
        self._changes: list[_Change] = []
        self._alarmed: set[str] = set()
        self._models: set[tuple[str, ...]] = set()
        self._model: tuple[str, ...] = ()
        """The endpoint, the model and the revision that answered last."""
        self._last: dict[bytes, _Last] = {}
        self.traffic: Traffic | None = None
        """None for the log of servers that had no fallback."""
        if task := self._chosen_task(paths):
            for line in _records(paths):
                self._add(line, task)
            self.traffic = Traffic(task=task, changed=self._changes[-1].time if self._changes else None)

    def _chosen_task(self, paths: dict[str, Path]) -> str | None:
        recent: deque[str] = deque(maxlen=_RECENT_REQUESTS)
        for *_, record in _records(paths):
            if _is_marked(record) and "audit_of" not in record:
                recent.append(_task(record))
                self._tasks[recent[-1]] += 1
        if not recent:
            return None
        task = self._source.task or Counter(recent).most_common(1)[0][0]
        if task not in self._tasks:
            raise InputError(f"The log has no request of the task {task}. `tunelathe traffic` lists its tasks.")
        return task

    def _add(self, line: Line, task: str) -> None:
        record = line.record
        if "alarm" in record:
            if record["alarm"].get("task") in (None, task) and record["model"] not in self._alarmed:
                self._alarmed.add(record["model"])  # each server notes it
                self._changes.append(_Change(line.time))
        elif _is_marked(record) and _has_whole_answer(record) and _task(record) == task:
            self._add_answer(line)

    def _add_answer(self, line: Line) -> None:
        record = line.record
        self._model = _model_of(record)
        if self._models and self._model not in self._models:
            self._changes.append(_Change(line.time))
        self._models.add(self._model)
        conversation = conversation_of(row_of(record["request"], self._source.system))
        earlier = self._last.get(conversation)
        drawn = line.time if record["mark"] in RANDOM_MARKS else earlier.drawn if earlier else ""
        self._last[conversation] = _Last((line.name, line.number), drawn)
        if self._changes and record.get("guess"):
            change = self._changes[-1]
            if record.get("disagreed"):
                change.contradicted[folded(str(record["guess"]))] += 1
            else:
                change.confirmed[folded(_text_of(record))] += 1

    @property
    def notices(self) -> list[str]:
        if self.traffic is None:
            return []
        notices = []
        task = self.traffic.task
        if len(self._tasks) > 1:
            others = [f"{each} ({count:,})" for each, count in self._tasks.most_common(_LISTED_TASKS) if each != task]
            notices.append(
                f"The log holds {len(self._tasks):,} tasks, and only {task} is learned, with {self._tasks[task]:,} "
                f"requests. The source's `task` names another, such as {', '.join(others)}."
            )
        if self.traffic.changed:
            notices.append(
                f"The fallback's answers changed at {self.traffic.changed[:19]} UTC. Earlier ones neither calibrate "
                "nor judge, and teach only where it has since been seen to give the same."
            )
        if self._model and not self._is_teacher(self._model):
            notices.append(f"The log's answers are from the endpoint {self._model[0]}, so the teacher is asked anew.")
        return notices

    def is_of_task(self, record: dict[str, Any]) -> bool:
        return self.traffic is None or _task(record) == self.traffic.task

    def row(self, line: Line) -> LoggedRow | RowError | None:
        """A request's row, or why it is left out. None if it has nothing to add, as one that was answered here."""
        record = line.record
        if "alarm" in record or ("mark" in record and "fallback" not in record):
            return None
        if "unread" in record["request"]:
            return PassedOverError("it holds more than text")
        row = row_of(record["request"], self._source.system)
        if self.traffic is None:
            return row
        if not self.is_of_task(record):
            return PassedOverError("it is a request of another task")
        row.traffic = self.traffic
        later = [change for change in self._changes if change.time > line.time]
        if "mark" not in record:
            return PassedOverError("it was asked before the fallback's answers changed") if later else row
        if not _has_whole_answer(record):
            return PassedOverError("the fallback's answer is not whole")
        last = self._last[conversation_of(row)]
        if last.place != (line.name, line.number):
            return None
        is_outdated = bool(later) or _model_of(record) != self._model
        if is_outdated and not all(change.spares(_text_of(record)) for change in later or self._changes[-1:]):
            return PassedOverError("the fallback's answers have changed since")
        row.only_teaches = is_outdated or not last.drawn or last.drawn < (self.traffic.changed or "")
        row.answer = record.get("reply") if self._is_teacher(_model_of(record)) else None
        return row

    def _is_teacher(self, model: tuple[str, ...]) -> bool:
        return self._source.teacher is not None and self._source.teacher.endpoint == model[0]


def _records(paths: dict[str, Path]) -> Iterator[Line]:
    return (line for line in in_order(paths) if isinstance(line.record, dict))


def _is_marked(record: dict[str, Any]) -> bool:
    """Whether it is a conversation that a server with a fallback has logged."""
    return "mark" in record and "alarm" not in record and "unread" not in record["request"]


def _has_whole_answer(record: dict[str, Any]) -> bool:
    """Where the caller began the answer, the fallback's is only the rest."""
    is_begun = record["request"]["messages"][-1].get("role") == "assistant"
    return "fallback" in record and record.get("finish_reason") in WHOLE_ENDINGS and not is_begun


def _task(record: dict[str, Any]) -> str:
    request = record["request"]
    return str(request.get("task") or task_of(request["messages"], plain_json(request.get("tools"))))


def _model_of(record: dict[str, Any]) -> tuple[str, ...]:
    return tuple(str(record["fallback"].get(key)) for key in ("endpoint", "model", "revision"))


def _text_of(record: dict[str, Any]) -> str:
    return str((record.get("reply") or {}).get("content") or "")
