"""Logs, traces and labelling tools' exports give the conversations and labels that they hold."""

import json

import pytest

from tests.support.data import read
from tests.support.projects import write_jsonl
from tests.support.templates import tool
from tunelathe.data.shapes import Shaper
from tunelathe.recipe.data import Source

BRIEF = {"role": "system", "content": "Be brief."}
ASK = {"role": "user", "content": "When is the ferry?"}
SAID = {"role": "assistant", "content": "Noon."}
REQUEST = {"model": "large", "temperature": 0, "messages": [BRIEF, ASK]}
TEXTS = ["Be brief.", "When is the ferry?", "Noon."]


def completion(ending="stop"):
    return {"id": "1", "object": "chat.completion", "choices": [{"message": SAID, "finish_reason": ending}]}


@pytest.fixture
def rows(tmp_path):
    return lambda *values, **options: read(write_jsonl(tmp_path / "a.jsonl", values), **options)


@pytest.mark.parametrize("written", [lambda value: value, json.dumps], ids=["objects", "text"])
@pytest.mark.parametrize("names", [("request", "response"), ("input", "output"), ("sent", "got")])
@pytest.mark.parametrize(
    "pair",
    [
        (REQUEST, completion()),
        (REQUEST, SAID),
        ({"url": "/v1/chat/completions", "body": REQUEST}, {"status_code": 200, "body": completion()}),
        (REQUEST, {"model": "large", "message": SAID, "done": True}),
        (
            {"model": "large", "system": "Be brief.", "messages": [ASK]},
            SAID | {"id": "1", "type": "message", "content": [{"type": "text", "text": "Noon."}], "usage": {"n": 1}},
        ),
        (
            {"systemInstruction": {"parts": [{"text": "Be brief."}]}, "contents": [ASK]},
            {"candidates": [{"content": {"role": "model", "parts": [{"text": "Noon."}]}, "finishReason": "STOP"}]},
        ),
        (
            {"model": "large", "instructions": "Be brief.", "input": ASK["content"]},
            {"object": "response", "output": [SAID | {"type": "message", "content": [{"text": "Noon."}]}]},
        ),
    ],
)
def test_a_request_and_its_response_are_one_conversation(rows, pair, names, written):
    found = rows({"id": 1} | dict(zip(names, map(written, pair), strict=True)))
    assert (found.texts, found.notices) == ([TEXTS], "")


@pytest.mark.parametrize("row", [lambda turns: {"request": {"messages": turns}}, lambda turns: {"messages": turns}])
def test_only_the_response_of_a_longer_request_is_trained(rows, row):
    (example,) = rows(row([ASK, SAID | {"content": "Two."}, ASK]) | {"result": completion()}).examples
    assert [(turn["content"], turn.get("weight")) for turn in example.messages[1::2]] == [("Two.", 0), ("Noon.", None)]


def test_a_request_brings_its_tools(rows):
    (example,) = rows({"request": REQUEST | {"tools": [tool("clock")]}, "response": "Noon."}).examples
    assert (example.tools, example.messages[-1]) == ([tool("clock")], SAID)


@pytest.mark.parametrize(
    "failed", [completion("length"), {"error": {"message": "Busy."}}, {"status_code": 500, "body": "Oops"}, None]
)
def test_a_request_that_got_no_whole_reply_is_counted_and_teaches_nothing(rows, failed):
    found = rows(*({"request": REQUEST, "response": response} for response in (failed, completion(), failed)))
    assert (found.texts, list(found.rejected), found.report["problems"]) == ([TEXTS], [1, 3], [])


def test_of_two_responses_the_user_chooses(rows):
    row = {"request": REQUEST, "first": completion(), "second": completion()}
    assert "any of 'first', 'second' could be the response" in rows(row).rejected[1]
    assert rows(row, columns={"response": "second"}).texts == [TEXTS]


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"question": "Which?", "choices": [{"text": "a"}, {"text": "b"}]}),
        json.dumps({"role": "engineer", "content": "Builds boats."}),
        json.dumps({"plan": "gold", "messages": [ASK]}),
        json.dumps({"messages": [ASK, SAID]}),
        json.dumps({"model": "Ferry 9", "input": "diesel", "berths": 4}),
        json.dumps({"error": "E42"}),
    ],
)
def test_other_json_stays_the_text_that_it_is(rows, text):
    assert rows({"prompt": text, "response": text}).texts == [[text, text]]


def judged(answer, **more):
    return {"text": "The kettle leaks.", "_task_hash": 1, "answer": answer} | more


@pytest.mark.parametrize("columns", [None, {"prompt": "text", "response": "label"}])
def test_only_what_prodigy_accepted_teaches_its_label(rows, columns):
    values = [judged(answer, label="RETURNS") for answer in ("reject", "accept", "ignore")]
    found = rows(*values, objective="sft", columns=columns)
    assert (found.texts, found.report["problems"]) == ([["The kettle leaks.", "RETURNS"]], [])
    assert found.rejected == {1: "its annotator rejected it", 3: "its annotator ignored it"}


def test_prodigys_choices_and_verdicts_that_are_wanted(rows):
    assert rows(judged("accept", accept=["RETURNS"], options=[{"id": "RETURNS"}])).texts[0][1] == "RETURNS"
    assert rows(judged("reject", label="A"), columns={"prompt": "text", "response": "answer"}).texts[0][1] == "reject"
    assert rows({"question": "Lend?", "answer": "reject"}).texts == [["Lend?", "reject"]]


def annotation(choice, **more):
    result = {"from_name": "queue", "to_name": "shown", "type": "choices", "value": {"choices": [choice]}}
    return {"result": [result]} | more


def task(*annotations):
    return {"id": 1, "data": {"body": "The kettle leaks.", "row": 4}, "annotations": list(annotations)}


@pytest.mark.parametrize(
    "columns", [None, {"prompt": "data.body", "response": "annotations.0.result.0.value.choices.0"}]
)
def test_label_studios_tasks_are_answered_by_their_annotations(rows, columns):
    found = rows(
        task(),
        task(annotation("other", was_cancelled=True), annotation("returns")),
        task(annotation("other"), annotation("returns", ground_truth=True)),
        task(annotation("other", was_cancelled=True)),
        columns=columns,
    )
    assert found.texts == [["The kettle leaks.", "returns"]] * 2
    assert (list(found.rejected), found.report["problems"]) == ([1, 4], [])


def test_an_annotation_that_has_two_readings_is_not_guessed(rows):
    assert "disagree" in rows(task(annotation("a"), annotation("b"))).rejected[1]
    both = annotation("returns")
    both["result"].append({"from_name": "draft", "type": "textarea", "value": {"text": ["Send it back."]}})
    assert "any of 'queue', 'draft' could be the response" in rows(task(both)).rejected[1]
    assert rows(task(both), columns={"response": "draft"}).texts == [["The kettle leaks.", "Send it back."]]


@pytest.mark.parametrize("written", [lambda value: value, json.dumps], ids=["objects", "text"])
@pytest.mark.parametrize(
    "fragment",
    [
        completion("abort"),
        completion("a reason of next year"),
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "No"}]}, "finishReason": "RECITATION"}]},
        {"candidates": [{"finishReason": "RECITATION"}]},
        {"promptFeedback": {"blockReason": "SAFETY"}},
        {"message": SAID, "done": False},
        {"model": "large", "response": "No", "done": False},
        {"type": "ai", "content": "No", "response_metadata": {"finish_reason": "length"}},
    ],
)
def test_only_known_endings_are_whole(rows, fragment, written):
    matched = {"choices": [{"message": SAID, "finish_reason": "stop", "stop_reason": 128009}]}
    found = rows(*({"request": REQUEST, "response": written(response)} for response in (fragment, matched)))
    assert (found.texts, list(found.rejected), found.report["problems"]) == ([TEXTS], [1], [])


@pytest.mark.parametrize("place", [lambda end: {"finish_reason": end}, lambda end: {"meta": {"stopReason": end}}])
def test_a_flat_log_teaches_no_fragment(rows, place):
    values = [{"prompt": "p", "response": "r"} | place(ending) for ending in ("STOP", "length", "")]
    found = rows(*values)
    assert (len(found.rows), found.report["problems"]) == (2, [])
    assert found.rejected[2].startswith("its response is not whole") and found.rejected[2].endswith("is length)")
    assert len(rows(*values, columns={"weight": False}).rows) == 3


def typed(kind, content):
    return {"type": kind, "content": content, "additional_kwargs": {}, "response_metadata": {}, "id": "1"}


def stored(kind, content):
    return {"type": kind, "data": typed(kind, content)}


def serialized(kind, content):
    name = {"system": "System", "human": "Human", "ai": "AI"}[kind]
    return {"lc": 1, "type": "constructor", "id": ["langchain", f"{name}Message"], "kwargs": {"content": content}}


@pytest.mark.parametrize("written", [lambda value: value, json.dumps], ids=["objects", "text"])
@pytest.mark.parametrize("message", [typed, stored, serialized])
@pytest.mark.parametrize(
    "wrapped",
    [
        lambda turns: turns,
        lambda turns: {"messages": turns},
        lambda turns: {"args": [], "kwargs": {"messages": turns, "user_id": 7}},
        lambda turns: {"args": [turns], "kwargs": {}},
    ],
)
def test_traces_of_langchain_and_of_functions_are_conversations(rows, wrapped, message, written):
    *turns, reply = map(message, ("system", "human", "ai"), TEXTS)
    found = rows({"input": written(wrapped(turns)), "output": written(reply)})
    assert (found.texts, found.notices) == ([TEXTS], "")


def test_a_trace_that_is_no_plain_request_is_not_learned_as_json(rows):
    assert rows({"input": {"args": ["Why?"], "kwargs": {}}, "output": "So."}).texts == [["Why?", "So."]]
    assert "by its path" in rows({"input": {"args": ["Why?", "fr"], "kwargs": {}}, "output": "So."}).rejected[1]
    graph = {"input": {"messages": [BRIEF, ASK]}, "output": json.dumps({"messages": [BRIEF, ASK, SAID]})}
    assert "{messages: output.messages}" in rows(graph).rejected[1]
    assert rows(graph, columns={"messages": "output.messages"}).texts == [TEXTS]


def test_what_precedes_a_lone_closing_tag_is_reasoning(rows):
    logged = SAID | {"content": "It is nine.\n</think>\n\nNoon."}
    found = rows({"request": REQUEST, "response": logged}, {"prompt": "p", "response": logged["content"]})
    assert [row.messages[-1] for row in found.examples] == [SAID | {"reasoning_content": "It is nine."}] * 2
    assert rows({"prompt": "p", "response": "End with `</think>`."}).texts[0][1] == "End with `</think>`."


def asked(row):
    return Shaper(Source(source="a.jsonl"), None).question(row, "a.jsonl", 1).messages


@pytest.mark.parametrize(
    "row",
    [
        {"key": "1", "request": {"contents": [{"parts": [{"text": ASK["content"]}]}], "safetySettings": []}},
        {"contents": [{"parts": [{"text": ASK["content"]}]}]},
        {"url": "/v1/responses", "body": {"model": "m", "input": ASK["content"], "text": {"format": {"type": "text"}}}},
        {"data": [{"prompt": ASK["content"]}]},
        {"data": {"prompt": ASK["content"]}},
    ],
)
def test_batch_files_are_asked(row):
    assert asked(row) == [ASK]
