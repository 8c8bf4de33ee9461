"""The rows that a fallback's logged answers make, and the job that each may have."""

import itertools

import pytest

from tests.support.data import read
from tests.support.projects import write_jsonl
from tunelathe.data.traffic import task_of
from tunelathe.errors import InputError
from tunelathe.serve.log_summary import summary_of


class Log:
    def __init__(self, folder):
        self.folder = folder
        self._lines = {"requests": [], "feedback": []}
        self._clock = itertools.count()

    def write(self, file="requests", **line):
        number = next(self._clock)
        self._lines[file].append({"id": f"reply-{number}", "time": f"2026-03-01T00:00:00.{number:06}+00:00"} | line)

    def add(self, question, answer, mark="passed_on", system="Route.", model="large", **more):
        line = {"model": "router@1", "request": request(question, system), "mark": mark, "finish_reason": "stop"}
        line |= {"reply": {"role": "assistant", "content": answer}}
        line |= {"fallback": {"endpoint": "big", "model": model}} if mark != "answered" else {}
        self.write(**line | more)

    def read(self, holdout=0, **source):
        for kind, lines in self._lines.items():
            write_jsonl(self.folder / f"20260301-000000-00000000.{kind}.jsonl", lines)
        return read({"source": str(self.folder), "teacher": {"endpoint": "big"}} | source, holdout=holdout)


def request(question, system):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    return {"messages": messages, "task": task_of(messages, None)}


def said(text):
    return {"role": "assistant", "content": text}


def rows_of(found):
    return [(*(turn["content"] for turn in row.messages[1:]), row.only_teaches) for row in found.examples]


@pytest.fixture
def log(tmp_path):
    return Log(tmp_path / "log")


def test_only_the_fallbacks_last_whole_answer_is_learned(log):
    log.add("passed", "a")
    log.add("answered", "own", "answered")
    log.add("deferred", "b", "deferred")
    log.add("audited", "old", "audited")
    log.add("audited", "new", "deferred")
    log.add("audited", "ne", finish_reason="length")
    log.add("begun", '"a"}', request={"messages": [*request("begun", "Route.")["messages"], said("{")]})
    log.add("corrected", "wrong", "deferred")
    log.write("feedback", request=request("corrected", "Route."), answer=said("right"))
    assert rows_of(log.read()) == [
        ("passed", "a", False),
        ("deferred", "b", True),
        ("audited", "new", False),
        ("corrected", "right", True),
    ]


def test_only_a_random_sample_is_held_out(log):
    for number in range(40):
        log.add(f"{number}", "a", ("passed_on", "deferred")[number % 2])
    report = log.read(holdout=0.999).report
    assert (report["eval_rows"], report["train_rows"], report["teaching_rows"]) == (20, 20, 20)


def test_one_task_is_learned_and_the_others_are_counted(log):
    for question, system in zip("ABC", ["Translate.", "Route.", "Route."], strict=True):
        log.add(question, "a", system=system)
    log.add("E", "e", system="Summarize.", model="another")
    log.write("feedback", request=request("D", "Translate."), answer={"role": "assistant", "content": "d"})
    routing, translating = (request("", system)["task"] for system in ("Route.", "Translate."))

    found = log.read()

    assert [row[0] for row in rows_of(found)] == ["B", "C"]
    assert found.report["defaults"]["traffic"]["task"] == routing
    assert found.rejected == dict.fromkeys([1, 4], "it is a request of another task")
    assert f"{translating} (1)" in str(found.report["notices"])
    assert [row[0] for row in rows_of(log.read(task=translating))] == ["A", "D"]
    with pytest.raises(InputError, match="tunelathe traffic"):
        log.read(task="00000000-00000000")


@pytest.mark.parametrize("model", ["large", "larger"])
def test_answers_from_before_a_change_only_teach_and_only_where_they_are_confirmed(log, model):
    for label in ("kept", "renamed", "unseen"):
        log.add(f"old {label}", label)
    if model == "large":
        log.write(model="router@1", alarm={"task": None})
    for number in range(2):
        log.add(f"kept {number}", "kept", model=model, guess="kept", disagreed=False)
        log.add(f"renamed {number}", "other", model=model, guess="renamed", disagreed=True)
        log.write(**{"model": "router@1", "alarm": {"task": None}} if model == "large" else {"request": {"prompt": ""}})

    found = log.read()

    assert [row for row in rows_of(found) if row[2]] == [("old kept", "kept", True)]
    assert (len(found.examples), found.report["problems"]) == (5, [])
    assert found.report["defaults"]["traffic"]["changed"].endswith("000003+00:00")


def test_another_teacher_does_not_take_the_fallbacks_answers(log):
    log.add("A", "a")
    found = log.read(teacher={"endpoint": "other"})
    assert rows_of(found) == [("A", "(the teacher's answer)", False)]
    assert "asked anew" in str(found.report["notices"])


def test_feedback_takes_no_row_out_of_the_sample_and_has_no_answer_paid_for_again(log):
    log.add("approved before the change", "old")
    log.write("feedback", request=request("approved before the change", "Route."), answer=said("old"), kind="good")
    log.write(model="router@1", alarm={"task": None})
    log.add("approved before the change", "new")
    for question, answer, reply_id in [("corrected", said("right"), "a"), ("bad", None, "b"), ("bad here", None, "c")]:
        log.add(question, "logged", id="b" if reply_id == "b" else "other")
        log.write("feedback", request=request(question, "Route."), answer=answer, id=reply_id)
    assert rows_of(log.read()) == [
        ("approved before the change", "new", False),
        ("corrected", "right", False),
        ("bad here", "logged", False),
    ]


@pytest.mark.parametrize(
    "edit", [{"fallback": None}, {"reply": "[erased]"}, {"usage": 3}, {"request": {"messages": [{}, 1]}}]
)
def test_a_line_that_was_edited_is_named(log, edit):
    log.add("A", "a")
    log.add("B", "b", **edit)
    assert log.read().rejected == {2: "not a line of a request log"}
    summary = summary_of(str(log.folder))
    assert (summary["tasks"][0]["requests"], "line 2: not a line" in summary["notices"][0]) == (1, True)
