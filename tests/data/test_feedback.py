"""The rows that a request log makes, beside a recipe's other sources."""

import tracemalloc

import pytest

from tests.support.data import read
from tests.support.projects import write_jsonl
from tests.support.templates import tool
from tunelathe.data.rows import source_rows
from tunelathe.files import files_under
from tunelathe.recipe.data import Source

TEACHER = {"endpoint": "big"}


def entry(number, question, system=None, **more):
    messages = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": question}]
    time = f"2026-03-01T00:00:00.{number:06}+00:00"
    return {"id": f"reply-{number}", "time": time, "request": {"messages": messages}} | more


def corrected(number, question, answer, system=None, **more):
    return entry(number, question, system, answer=answer and {"role": "assistant", "content": answer}, **more)


@pytest.fixture
def log(tmp_path):
    def write(*entries, kind="feedback", server=0):
        write_jsonl(tmp_path / "log" / f"20260301-000000-{server:08x}.{kind}.jsonl", entries)
        return str(tmp_path / "log")

    return write


def test_a_conversation_gives_one_row_with_its_last_answer(log):
    log(corrected(1, "A", "first"), corrected(4, "A", "last", "Old."), corrected(5, "A", None), corrected(6, "B", "b"))
    place = log(
        corrected(2, "A", "second"),
        corrected(3, "B", "kept"),
        corrected(7, "B", None, id="reply-6"),
        server=1,
    )
    assert read(place, system="Route.").texts == [["Route.", "B", "kept"], ["Route.", "A", "last"]]


def test_a_teacher_is_asked_once_and_not_about_what_was_corrected(log):
    log(*(entry(n, question) for n, question in enumerate("ABAB")), kind="requests")
    found = read({"source": log(corrected(9, "A", "right", id="reply-0")), "teacher": TEACHER})
    assert [(e.messages[0]["content"], e.is_taught) for e in found.examples] == [("B", True), ("A", False)]


@pytest.mark.parametrize("columns", [{"prompt": "ticket", "response": "queue"}, {"prompt": 0, "response": 1}])
def test_a_log_keeps_its_own_shape(log, tmp_path, columns):
    (tmp_path / "a.csv").write_text("ticket,queue\nB,b\n")
    found = read([{"source": str(tmp_path / "a.csv"), "header": True}, log(corrected(1, "A", "a"))], columns=columns)
    assert found.texts == [["B", "b"], ["A", "a"]]


@pytest.mark.parametrize("is_in_rows", [False, True])
def test_feedback_takes_the_recipes_prompt_and_ends_no_default(log, tmp_path, is_in_rows):
    row = {"prompt": "B", "response": "b", "tools": [tool("clock")]} | ({"system": "Route."} if is_in_rows else {})
    sources = [log(corrected(1, "A", "a", "Be a pirate.")), str(write_jsonl(tmp_path / "a.jsonl", [row]))]
    found = read(sources, system=None if is_in_rows else "Route.")
    assert found.texts[0] == ["Route.", "A", "a"]
    assert (found.report["defaults"]["system"], found.report["defaults"]["tools"]) == ("Route.", [tool("clock")])


def test_feedback_keeps_its_prompt_where_the_rows_have_several(log, tmp_path):
    rows = [{"system": system, "prompt": "B", "response": "b"} for system in ("Translate.", "")]
    place = log(corrected(1, "A", "a", "Translate."), corrected(2, "A", "b", "Route."))
    found = read([str(write_jsonl(tmp_path / "a.jsonl", rows)), place], system="Route.")
    assert found.texts[2:] == [["Translate.", "A", "a"], ["Route.", "A", "b"]]


def test_the_first_requests_of_a_long_log_are_read_in_order_without_the_rest(log, tmp_path):
    def peak(requests):
        for server in range(2):
            log(*(entry(n, f"{n} {'x' * 300}") for n in range(server, requests, 2)), kind="requests", server=server)
        tracemalloc.start()
        rows = source_rows(files_under(tmp_path / "log"), Source(source="log", teacher=TEACHER), [])
        assert [next(rows)[2]["messages"][0]["content"][0] for _ in range(4)] == list("0123")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(10_000) < 1.2 * peak(2000)
