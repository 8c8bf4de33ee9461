"""The request log and feedback, and the training rows that they make."""

import asyncio
import json
import math
import shutil
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest

from tests.support.erasing import holders
from tests.support.outage import outage_in_mid_upload
from tests.support.projects import command, document, rows
from tests.support.serving import eventually, logged, user
from tests.support.stages import run_stage
from tests.support.templates import calling, tool
from tunelathe.data.erasing.logs import LogFiles
from tunelathe.data.fetch import pin_data
from tunelathe.data.stored_rows import StoredRows
from tunelathe.errors import TransientError
from tunelathe.recipe.data import Data
from tunelathe.serve.log_places import open_place
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import Entry, RequestLog
from tunelathe.site.access import Access
from tunelathe.store.store import open_storage
from tunelathe.work.kinds import Split


@pytest.fixture(autouse=True)
def _flush_often(monkeypatch):
    monkeypatch.setattr("tunelathe.serve.request_log.FLUSH_SECONDS", 0.05)


def training_rows(source, folder, between=lambda: None):
    data = Data(train=source, holdout=0)
    work = pin_data(data, Access(), [])
    between()
    files = run_stage(work, {}, folder)[0].outputs
    rows = run_stage(Split(data=data, objective="sft"), files, folder)[0].outputs["rows"]
    return list(StoredRows(rows).examples("training"))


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
    monkeypatch.setattr("tunelathe.serve.feedback._LOOKS", 1)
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


def test_an_erased_line_stays_erased_and_no_other_is_lost(scripted, store_url, monkeypatch):
    monkeypatch.setattr("tunelathe.serve.feedback._LOOKS", 1)
    api, storage = scripted(log=store_url), open_storage(store_url)

    def ask_and_approve(text):
        key = api.ask(text).id
        assert api.feedback(key, good=True).is_success
        return key

    def is_written(count):
        return len(logged(store_url)) == count

    erased, kept = ask_and_approve("Orla"), ask_and_approve("before")
    eventually(lambda: is_written(2))
    opened = {name: storage.read(name) for name in storage.names("")}
    during = ask_and_approve("while the editor is open")
    eventually(lambda: is_written(3))
    for name, content in opened.items():  # as an editor does, it replaces each file with what it had read
        storage.write(name, b"\n".join(line for line in content.splitlines() if b"Orla" not in line))
    after = ask_and_approve("after")

    assert api.feedback(erased, good=True).status_code == 404
    api.stop()
    for suffix in (".requests.jsonl", ".feedback.jsonl"):
        assert sorted(line["id"] for line in logged(store_url, suffix)) == sorted([kept, during, after])


def test_a_new_log_is_its_owners_alone_and_has_few_files(scripted, tmp_path):
    api = scripted(log=tmp_path / "log")
    for _ in range(3):
        key = api.ask("Hi").id
        eventually(lambda key=key: any(path.stat().st_size for path in tmp_path.glob("log/*.requests.jsonl")))
        assert api.feedback(key, good=True).is_success
    api.stop()

    modes = [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "log", *tmp_path.glob("log/*"))]
    assert modes == [0o700, 0o600, 0o600]


def test_a_reply_that_outlasts_its_file_is_found_by_another_server(bucket):
    with RequestLog(bucket, Metrics()) as log:
        streams = [Entry(log, Metrics(), "chatcmpl", "kinds@1", {"number": number}) for number in range(4)]
        keys = [stream.id for stream in streams]  # a stream has its id long before its end
        for count, stream in enumerate(streams, 1):
            asyncio.run(stream.write({}))
            eventually(lambda count=count: len(logged(bucket)) == count)

    other = RequestLog(bucket, Metrics())
    assert [other.find(key)["request"]["number"] for key in keys] == [0, 1, 2, 3]


def test_unknown_ids_hold_no_thread_while_they_are_looked_for(scripted, tmp_path, monkeypatch):
    monkeypatch.setattr("tunelathe.serve.feedback._LOOKS", 2)
    monkeypatch.setattr("tunelathe.serve.feedback.FLUSH_SECONDS", 2)
    api = scripted(log=tmp_path / "log")
    key, looked = api.ask("Hi").id, []
    find = RequestLog.find
    monkeypatch.setattr(RequestLog, "find", lambda log, key: (looked.append(key), find(log, key))[1])

    with ThreadPoolExecutor(60) as pool:  # more than the server has threads
        unknown = [pool.submit(api.feedback, f"{key}{number:x}", good=True) for number in range(60)]
        eventually(lambda: len(set(looked)) == 60)
        assert api.feedback(key, good=True).is_success
        assert not any(each.done() for each in unknown)
    assert {each.result().status_code for each in unknown} == {404}


def test_an_answer_that_is_no_label_is_refused_unless_it_is_meant_to_be_new(scripted, tmp_path):
    api = scripted(log=tmp_path / "log", labels={"animal": True, "fruit": True})
    key = api.ask("Hi").id
    calls = calling({"name": "clock", "arguments": "{}"}, content="fruit")
    for fields in ({"correction": "Fruit"}, {"correction": {"content": "frut"}}, {"correction": calls}, {"good": True}):
        refused = api.feedback(key, **fields)
        assert (refused.status_code, refused.json()["error"]["labels"]) == (400, ["animal", "fruit"]), fields
        assert "animal, fruit" in refused.json()["error"]["message"]

    for fields in ({"correction": " fruit\n"}, {"correction": "plant", "new_label": True}, {"good": False}):
        assert api.feedback(key, **fields).is_success
    answers = [line["answer"] for line in logged(tmp_path / "log", ".feedback.jsonl")]
    assert [answer and answer["content"] for answer in answers] == ["fruit", "plant", None]


def test_each_tag_of_a_correction_is_checked_and_their_list_is_stored_in_one_spelling(scripted, tmp_path):
    api = scripted(log=tmp_path / "log", labels={"animal": True, "fruit": True})
    api.model.script = "fruit"
    assert api.feedback(api.ask("Hi").id, correction=["fruit"]).status_code == 400  # as plain labels are answered
    api.model.script = '["fruit","animal"]'
    key = api.ask("Hi").id
    assert "Did you mean 'fruit'" in api.feedback(key, correction=["animal", "frut"]).json()["error"]["message"]
    assert "Give a JSON list" in api.feedback(key, correction="fruit").json()["error"]["message"]

    new = {"correction": '["plant", "fruit", "plant"]', "new_label": True}
    for fields in ({"good": True}, {"correction": []}, new):
        assert api.feedback(key, **fields).is_success
    answers = [line["answer"]["content"] for line in logged(tmp_path / "log", ".feedback.jsonl")]
    assert answers == ['["animal", "fruit"]', "[]", '["fruit", "plant"]']


def test_a_label_that_few_rows_have_is_taken_but_never_named(scripted, tmp_path):
    api = scripted(log=tmp_path / "log", labels={"billing": True, "call Ada Byron back": False})
    key = api.ask("Hi").id
    refused = api.feedback(key, correction="call Ada back")
    assert (refused.status_code, refused.json()["error"]["labels"]) == (400, ["billing"])
    assert "Byron" not in refused.text
    assert api.feedback(key, correction="call Ada Byron back").is_success


def test_a_correction_that_is_no_message_is_the_json_answer(scripted, tmp_path):
    api = scripted(log=tmp_path / "log")
    key = api.ask("Hi").id
    answers = [
        '{"name": "Café", "price": 1.50, "area": null}',
        '{"role": "chef", "name": "Ada"}',
        '{"title": "A", "content": "B"}',
        '{"text": "A"}',
        '["tea", "cake"]',
        "{}",
        "3",
    ]
    for answer in [*answers, '{"role": "assistant", "content": {"a": 1}}']:
        body = f'{{"id": "{key}", "correction": {answer}}}'
        assert api.http.post("/v1/feedback", content=body.encode()).is_success, answer

    assert [line["answer"]["content"] for line in logged(tmp_path / "log", ".feedback.jsonl")] == [*answers, '{"a": 1}']


def test_health_says_at_once_that_the_logs_bucket_is_away(scripted, bucket, s3_server, monkeypatch):
    with outage_in_mid_upload(s3_server.environment["AWS_ENDPOINT_URL"], 0) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        api = scripted(log=bucket)
        proxy.back_at = math.inf
        time.sleep(0.2)  # for the proxy to drop its connections
        key = api.ask("Hi").id
        eventually(lambda: api.health()["status"] == "degraded", 30)
        assert api.feedback(key, good=True).status_code == 503

        proxy.back_at = 1
        eventually(lambda: api.health()["status"] == "ok")
        assert [line["id"] for line in logged(bucket)] == [key]


def test_a_write_to_a_bucket_that_has_frozen_is_given_up(monkeypatch, bucket):
    monkeypatch.setattr("tunelathe.serve.log_places._WRITE_SECONDS", 0.1)
    monkeypatch.setattr("tunelathe.store.s3.S3Storage.check", lambda _: None)
    with socket.create_server(("127.0.0.1", 0)) as frozen:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{frozen.getsockname()[1]}")
        with pytest.raises(TransientError, match="Cannot reach"):
            open_place(bucket).add("name", b"line")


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


def test_a_user_is_forgotten_while_the_server_writes(scripted, store_url, home, tmp_path):
    api = scripted(log=store_url)
    theirs = api.ask("Where is my parcel?", user="customer-7").id
    api.feedback(theirs, correction="In Ulm.")
    api.http.post("/v1/responses", json={"input": "And the other?", "user": "customer-7"})
    api.feedback(api.ask("Hello", user="customer-71").id, good=True)

    def ask_on(number):
        return api.ask(f"Question {number}", user="customer-71").id

    with ThreadPoolExecutor(4) as pool:
        others = pool.map(ask_on, range(40))
        receipt = document("forget", "customer-7", "--log", store_url, "--yes")
    assert api.feedback(theirs, good=True).status_code == 404
    api.stop()

    assert sum(place["entries"] for place in receipt["places"] if place["kind"] == "request logs") >= 3
    assert holders([b"parcel", b"Ulm", b"the other", b'"customer-7"'], store_url, home) == []
    assert {line["id"] for line in logged(store_url)} > set(others)
    assert [said(row)[0] for row in training_rows(store_url, tmp_path)] == [("user", "Hello")]


def test_a_line_that_is_added_during_an_edit_is_kept(tmp_path):
    name = "20250102-030405-9f3a61c0.requests.jsonl"
    place = open_place(str(tmp_path))
    place.append(name, b"theirs\nfirst\n")
    looks = []

    with ThreadPoolExecutor(1) as server:

        def unwanted(lines):
            looks.append(server.submit(place.append, name, b"later\n") if len(looks) == 1 else None)
            time.sleep(0.1)  # in which an append that did not wait would reach the file that is being replaced
            return {lines.index(b"theirs\n")}

        LogFiles(open_storage(str(tmp_path))).remove(unwanted)

    assert (tmp_path / name).read_bytes() == b"first\nlater\n"
    assert stat.S_IMODE((tmp_path / name).stat().st_mode) == 0o600


def test_lines_that_wait_for_s3_are_forgotten_too(bucket, home):
    place = open_place(f"{bucket}/log")
    name = "20250102-030405-9f3a61c0.requests.jsonl"
    place.append(name, b'{"request": {"user": "customer-7"}}\n{"request": {}}\n')

    document("forget", "customer-7", "--yes")
    place.seal()
    place.settle()
    place.close()

    assert logged(f"{bucket}/log") == [{"request": {}}]


def test_lines_expire_only_if_that_is_asked_for(store_url):
    def line(days):
        return (
            json.dumps({"time": (datetime.now(UTC) - timedelta(days=days)).isoformat(), "days": days}).encode() + b"\n"
        )

    storage = open_storage(store_url)
    storage.write("20200102-030405-9f3a61c0.feedback.jsonl", line(40))
    storage.write("20200102-030405-9f3a61c0.requests.jsonl", line(31) + line(29))
    storage.write("notes.jsonl", line(40))
    with RequestLog(store_url, Metrics()):
        assert len(logged(store_url)) == 2

    with RequestLog(store_url, Metrics(), days=30):
        eventually(lambda: [each["days"] for each in logged(store_url)] == [29], 10)

    assert logged(store_url, ".feedback.jsonl") == [] and storage.exists("notes.jsonl")
    assert "--log-days needs a --log" in command("serve", "--log-days", 30).stderr
