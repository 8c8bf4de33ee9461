"""The request log and feedback, and the training rows that they make."""

import json
import shutil

import pytest

from tests.support.projects import command, document, rows
from tests.support.serving import eventually, user
from tests.support.stages import run_stage
from tests.support.templates import calling, tool
from tunelathe.data.fetch import pin_data
from tunelathe.data.prepare import prepare
from tunelathe.recipe.data import Data
from tunelathe.site.access import Access
from tunelathe.store.store import open_storage


def logged(place, suffix=".requests.jsonl"):
    storage = open_storage(str(place), "The log")
    names = [name for name in storage.names("") if name.endswith(suffix)]
    return [json.loads(line) for name in names for line in storage.read(name).splitlines()]


def training_rows(source, folder, between=lambda: None):
    data, found = Data(train=source, holdout=0), []
    work = pin_data(data, Access(), [])
    between()
    files = run_stage(work, {}, folder)[0].outputs["files"]
    prepare(files, data, "sft", None, lambda row, _: found.append(row.example))
    return found


def said(example):
    return [(turn["role"], turn["content"]) for turn in example.messages]


def test_only_corrected_and_approved_replies_become_rows_from_any_server(scripted, store_url, tmp_path):
    one, other = (scripted(log=store_url, system="Route it.") for _ in range(2))
    ids = {name: one.ask(name).id for name in ("approved", "bad", "ignored", "withdrawn")}
    ids["corrected"] = next(iter(list(other.ask("corrected", stream=True)))).id

    assert other.feedback(ids["approved"], good=True).json()["kind"] == "good"
    for server, name, fields in [
        (one, "bad", {"good": False}),
        (one, "withdrawn", {"good": True}),
        (other, "withdrawn", {"good": False}),
        (other, "corrected", {"correction": "First try."}),
        (one, "corrected", {"correction": "Goodbye."}),
    ]:
        assert server.feedback(ids[name], **fields).is_success

    assert sorted(map(said, training_rows(store_url, tmp_path))) == [
        [("system", "Route it."), ("user", "approved"), ("assistant", "Hello there.")],
        [("system", "Route it."), ("user", "corrected"), ("assistant", "Goodbye.")],
    ]
    one.stop()
    other.stop()
    assert {line["id"]: line["reply"]["content"] for line in logged(store_url)} == dict.fromkeys(
        ids.values(), "Hello there."
    )


def test_earlier_replies_in_a_conversation_are_not_trained_on(scripted, tmp_path):
    api = scripted(log=tmp_path / "log")
    key = api.ask([*user("A"), {"role": "assistant", "content": "Wrong."}, *user("B")], tools=[tool("clock")]).id
    assert api.feedback(key, correction=calling({"name": "clock", "arguments": "{}"})).is_success

    (example,) = training_rows(str(tmp_path / "log"), tmp_path)

    assert [turn.get("weight") for turn in example.messages] == [None, 0, None, None]
    assert example.messages[-1]["tool_calls"][0]["function"]["name"] == example.tools[0]["function"]["name"] == "clock"


def test_feedback_that_arrives_during_a_run_waits_for_the_next(scripted, store_url, tmp_path):
    api = scripted(log=store_url)
    api.feedback(api.ask("before").id, good=True)
    found = training_rows(store_url, tmp_path, lambda: api.feedback(api.ask("during").id, good=True))
    assert [example.messages[0]["content"] for example in found] == ["before"]


def test_feedback_that_could_not_be_trained_on_is_refused(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("tunelathe.serve.request_log._LOOKS", 1)
    api = scripted(log=tmp_path / "log")
    whole, cut = api.ask("Hi").id, api.ask("Hi", max_tokens=1).id
    text = api.openai.completions.create(model="any", prompt="Hi").id
    for key, fields, status in [
        (whole, {}, 400),
        (whole, {"good": "yes"}, 400),
        (whole, {"good": True, "correction": "A"}, 400),
        (whole, {"corection": "A"}, 400),
        (whole, {"correction": " "}, 400),
        (whole, {"correction": "A<|im_end|>"}, 400),
        (whole, {"correction": {"role": "user", "content": "A"}}, 400),
        (cut, {"good": True}, 400),
        (text, {"good": True}, 400),
        (whole + "0", {"good": True}, 404),
        ("../other", {"good": True}, 404),
    ]:
        assert api.feedback(key, **fields).status_code == status, fields
    assert logged(tmp_path / "log", ".feedback.jsonl") == []


def test_without_the_flag_nothing_is_kept(scripted):
    api = scripted()
    assert "--log" in api.feedback(api.ask("Hi").id, good=True).json()["error"]["message"]


def test_a_log_that_is_away_fails_no_request_and_loses_none(scripted, tmp_path):
    log = tmp_path / "log"
    api = scripted(log=log)
    shutil.rmtree(log)
    log.write_text("in the way")

    key = api.ask("Hi").id
    eventually(lambda: api.health()["status"] == "degraded")
    assert api.feedback(key, good=True).status_code == 503
    log.unlink()

    eventually(lambda: api.health()["status"] == "ok")
    assert [line["id"] for line in logged(log)] == [key]


@pytest.mark.parametrize("name", ["", "*.jsonl"])
def test_a_log_with_no_feedback_adds_no_rows(scripted, project, name):
    api = scripted(log=project.folder / "log")
    api.ask("Hi")
    api.stop()
    sources = json.dumps(["train.jsonl", f"log/{name}"])

    shown = document("data", project.recipe, "--set", f"data.train={sources}")

    assert shown["train_rows"] == len(rows(range(10, 26)))
    assert "no corrected or approved reply" in str(shown["notices"])


def test_the_file_of_all_replies_is_refused_as_data(scripted, project):
    api = scripted(log=project.folder / "log")
    api.ask("Hi")
    api.stop()
    (path,) = (project.folder / "log").glob("*.requests.jsonl")
    done = command("data", project.recipe, "--set", f"data.train={path}")
    assert done.returncode == 2
    assert "nobody has approved" in " ".join(done.stderr.split())
