"""A server with a fallback: what it passes on, what it logs, and when it sounds the alarm."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.endpoint import chunks, completion, endpoint, question
from tests.support.listeners import webhook
from tests.support.projects import command, document
from tests.support.serving import eventually, logged, user
from tests.support.templates import tool
from tunelathe.data.constraint import Constraint
from tunelathe.data.traffic import task_of
from tunelathe.serve.app import HandBack
from tunelathe.site.model import Site
from tunelathe.work.certificate import Certificate
from tunelathe.work.defaults import Traffic

KEY = "sk-the-operators-own-secret"
SURE, UNSURE = -0.01, -1
SYSTEM = {"role": "system", "content": "Route it, and take care."}


@pytest.fixture
def big(monkeypatch):
    monkeypatch.setenv("BIG_KEY", KEY)
    monkeypatch.setattr("tunelathe.serve.watcher.POLL_SECONDS", 0.05)
    monkeypatch.setattr("tunelathe.serve.watcher._PAUSE_SECONDS", 0.01)
    monkeypatch.setattr("tunelathe.serve.follower._POLL_SECONDS", 0.05)
    with endpoint(lambda body: chunks("From ", "afar.") if body.get("stream") else "From afar.") as served:
        yield served


@pytest.fixture
def front(scripted, big, tmp_path):
    """Starts a server with `big` as its fallback. It also has the `events` that it emitted."""

    def start(audit=0, *, log=tmp_path / "log", reference="kinds@3", max_error=0.1, notify=(), endpoint=None, **more):
        events = []
        settings = {"url": big.url, "model": "large", "key_env": "BIG_KEY"} | (endpoint or {})
        site = Site(endpoints={"big": settings}, notify=list(notify))
        hand_back = HandBack("big", audit, lambda *event: events.append(event) or [])
        certificate = Certificate(max_error=max_error, threshold=0.5)
        served = {"site": site, "hand_back": hand_back, "reference": reference}
        api = scripted(log=log, served=served, **{"certificate": certificate} | more)
        api.events = events
        return api

    return start


def marks(tmp_path):
    return [line["mark"] for line in logged(tmp_path / "log") if "mark" in line]


def test_everything_is_passed_on_until_there_is_a_version(front, big, tmp_path):
    api = front(reference="router@production", system="Route it.")

    first = api.ask([SYSTEM, *user("A")], temperature=0.7, extra_headers={"X-Callers": "own"})

    assert (first.choices[0].message.content, first.model) == ("From afar.", "some-model-1")
    assert (first.deferred, first.confidence) == (True, None)
    assert big.bodies == [{"model": "large", "messages": [SYSTEM, *user("A")], "temperature": 0.7}]
    assert (big.headers[0]["Authorization"], big.headers[0]["X-Callers"]) == (f"Bearer {KEY}", None)
    (line,) = logged(tmp_path / "log")  # before the reply, and not a moment later
    assert (line["id"], line["mark"], line["reply"]["content"]) == (first.id, "passed_on", "From afar.")
    assert api.feedback(first.id, correction="Nearby.").is_success
    assert (api.health()["status"], api.health()["model"]) == ("ok", None)
    assert api.http.post("/v1/completions", json={"prompt": "A"}).status_code == 503

    api.register("router", 1)
    eventually(lambda: api.health()["model"] == "router@1")
    assert api.reply("A") == "Hello there."
    assert api.health()["traffic"] == {"answered": 1, "deferred": 1, "audited": 0, "disagreed": 0}


@pytest.mark.parametrize("stream", [False, True])
def test_only_what_is_deferred_goes_to_the_fallback_with_the_teachers_prompt(front, big, tmp_path, stream):
    api = front(system="Route it.")
    assert api.reply("A", stream=stream, temperature=1.5) == "Hello there."
    assert api.model.samplings[-1].temperature == 0
    api.model.logprob = UNSURE

    assert api.reply("B", stream=stream) == "From afar."

    assert [body["messages"] for body in big.bodies] == [[{"role": "system", "content": "Route it."}, *user("B")]]
    assert marks(tmp_path) == ["answered", "deferred"]
    last = list(api.ask("C", stream=True))[-1] if stream else api.ask("C")
    assert (last.deferred, last.model, last.id) == (True, "some-model-1", logged(tmp_path / "log")[-1]["id"])
    assert 0 < last.confidence < 0.5


@pytest.mark.parametrize("streams", [True, False])
def test_calls_come_through_both_apis_whole_and_streamed(front, big, tmp_path, streams):
    call = {"id": "call_1", "type": "function", "function": {"name": "clock", "arguments": '{"city": "Os\u2028lo"}'}}
    begun = call | {"index": 0, "function": {"name": "clock", "arguments": '{"city": '}}
    rest = {"index": 0, "function": {"arguments": '"Os\u2028lo"}'}}
    parts = chunks({"role": "assistant", "tool_calls": [begun]}, {"tool_calls": [rest]}, ending="tool_calls")
    whole = completion(None, "tool_calls", tool_calls=[call])
    big.reply = lambda body: parts if streams and body.get("stream") else whole
    api = front(reference="router@production")
    flat = {"type": "function", **tool("clock")["function"]}

    made = [api.ask("A", tools=[tool("clock")]).choices[0].message.tool_calls[0].function]
    deltas = [
        call
        for chunk in api.ask("A", tools=[tool("clock")], stream=True)
        for call in chunk.choices[0].delta.tool_calls or ()
    ]
    made += api.openai.responses.create(model="any", input="A", tools=[flat]).output
    with api.openai.responses.stream(model="any", input="A", tools=[flat]) as events:
        made += events.get_final_response().output

    assert {(each.name, each.arguments) for each in made} == {("clock", call["function"]["arguments"])}
    assert "".join(each.function.arguments for each in deltas) == call["function"]["arguments"]
    lines = logged(tmp_path / "log")
    assert [line["reply"]["tool_calls"] for line in lines] == [[call]] * 4
    assert len({line["request"]["task"] for line in lines}) == 1
    assert set(big.paths) == {"/v1/chat/completions"}


def test_what_the_small_model_cannot_read_or_do_is_passed_on(front, big, tmp_path):
    api = front()
    image = [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{'A' * 3 * 2**20}"}}]
    assert api.reply(user(image)) == api.reply("A", n=2) == api.reply("word " * 5000) == "From afar."
    assert marks(tmp_path) == ["passed_on", "deferred", "deferred"]
    assert "AAAA" not in json.dumps(logged(tmp_path / "log"))

    big.reply = lambda _: {"id": "resp_1", "object": "response", "output": []}
    assert api.openai.responses.create(model="any", input="A", tools=[{"type": "web_search"}]).id == "resp_1"
    assert big.paths[-1] == "/v1/responses"
    with pytest.raises(openai.BadRequestError, match="keeps no conversations"):
        api.openai.responses.create(model="any", input="A", previous_response_id="resp-1")


def test_a_version_answers_only_its_own_task(front, big, tmp_path):
    learned = front(system="Short.", traffic=Traffic(task=task_of([SYSTEM], None)))
    assert learned.reply([SYSTEM, *user("A")]) == "Hello there."
    assert "Short." in learned.last_prompt()
    assert "take care" not in learned.last_prompt()
    others = [{}, {"tools": [tool("clock")]}, {"response_format": {"type": "json_object"}}]
    for messages, more in zip([user("A"), *[[SYSTEM, *user("A")]] * 2], others, strict=True):
        assert learned.reply(messages, **more) == "From afar."
        assert big.bodies[-1]["messages"] == messages

    from_files = front(system="Route it.")
    assert from_files.reply([SYSTEM, *user("A")]) == from_files.reply("A", tools=[tool("clock")]) == "From afar."
    assert sorted(marks(tmp_path)) == ["answered", *["passed_on"] * 5]


FAULTS = {
    "throttled": ((429, {"retry-after": "7"}, f"Slow down, {KEY}."), 429),
    "broken": ((500, {}, "Oops."), 500),
    "no key": ((401, {}, f"Wrong key: {KEY[:9]}"), 502),
    "no JSON": (b"<html>", 502),
    "no completion": ({"choices": "none"}, 502),
    "broken off": (completion("From", "error"), 502),
    "an error with a 200": ({"error": {"message": "Busy."}}, 502),
}


@pytest.mark.parametrize("stream", [False, True])
def test_a_fallback_that_fails_leaves_the_guess_or_its_error(front, big, tmp_path, stream):
    api = front()
    api.model.logprob = UNSURE
    for name, (fault, status) in FAULTS.items():
        big.reply = lambda _, fault=fault: fault
        last = list(api.ask("A", stream=True))[-1] if stream else api.ask("A")
        assert (last.model, last.deferred, api.health()["status"]) == ("kinds@3", True, "degraded"), name
        refused = api.post(tools=[tool("clock")], stream=stream)  # which it has no guess for
        assert (refused.status_code, KEY[:9] in refused.text) == (status, False), name
        assert refused.headers.get("retry-after") == ("7" if status == 429 else None)

    big.reply = lambda _: "From afar."
    assert (api.reply("A"), api.health()["status"]) == ("From afar.", "ok")
    assert ["fallback" in line for line in logged(tmp_path / "log")] == [False] * len(FAULTS) + [True]


def test_a_request_that_the_fallback_rejects_gets_no_guess_and_is_sent_once(front, big):
    big.reply = lambda _: (400, {}, {"message": "Filtered.", "code": "content_filter"})
    api = front()
    api.model.logprob = UNSURE
    refused = api.post()
    assert (refused.status_code, refused.json()["error"]["code"]) == (400, "content_filter")
    assert (api.health()["status"], len(big.bodies)) == ("ok", 1)


def test_other_providers_spellings_are_sent_on_and_logged_rightly(front, big, tmp_path):
    def call(number, **more):
        return {"id": f"c{number}", "index": 0, "function": {"name": "clock", "arguments": {"n": number}}} | more

    thought = {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]}
    streams = [
        [{"choices": [], "model": ""}, *chunks(thought, "Yes.", ending=None)],
        chunks({"tool_calls": [call(1)]}, {"tool_calls": [call(2)]}, {"tool_calls": [call(2, function=None)]}),
        chunks("Yes.", ending="OTHER"),
    ]
    api = front(reference="router@production")
    for stream in streams:
        big.reply = lambda _, stream=stream: stream
        assert api.post(stream=True).text.count("data: {") == len(stream)
    text, calls, odd = logged(tmp_path / "log")
    assert (text["reply"]["content"], text["reply"]["reasoning_content"]) == ("Yes.", "Hm.")
    assert [each["function"]["arguments"] for each in calls["reply"]["tool_calls"]] == ['{"n": 1}', '{"n": 2}']
    assert [line["finish_reason"] for line in (text, calls, odd)] == ["stop", "tool_calls", "unusable"]


def test_asking_for_text_does_not_lift_the_constraint_that_was_certified(front):
    api = front()
    api.chat.constraint = Constraint.one_of(["Hello there."])
    api.ask("A", response_format={"type": "text"})
    assert api.model.samplings[-1].constraint == api.chat.constraint


def test_a_version_that_cannot_load_does_not_silence_the_alarm(front, monkeypatch):
    monkeypatch.setattr("tunelathe.serve.follower._RETRY_SECONDS", 0)
    api = front(1, reference="kinds@production")
    monkeypatch.setattr("tunelathe.serve.follower.LoadedVersion", lambda *_: 1 / 0)
    api.register("kinds", 4)
    eventually(lambda: api.metric("tunelathe_load_failures_total") > 2)
    audited(api, 8)
    assert eventually(lambda: api.events)[0][1] == "drifted"


def test_a_stream_that_breaks_off_ends_in_an_error_and_is_never_learned(front, big, tmp_path):
    big.reply = lambda _: chunks("From ", ending="error")
    with pytest.raises(openai.APIError, match="broke a reply off"):
        front(reference="router@production").reply("A", stream=True)
    assert logged(tmp_path / "log") == []


def test_64_slow_requests_wait_at_once_and_hold_up_no_answer(front, big):
    release = threading.Event()
    big.reply = lambda _: release.wait(60) and "From afar."
    api = front(audit=1, waiting=0)
    api.model.logprob = UNSURE
    with ThreadPoolExecutor(64) as pool:
        slow = [pool.submit(api.reply, "A") for _ in range(64)]
        try:
            eventually(lambda: big.most_at_once == 64)
            api.model.logprob = SURE
            assert api.reply("B") == "Hello there."
        finally:
            release.set()
    assert {each.result() for each in slow} == {"From afar."}


def test_a_silent_fallback_is_given_up(front, big):
    release = threading.Event()
    big.reply = lambda _: release.wait(60) and "Late."
    api = front(endpoint={"timeout_seconds": 0.2})
    api.model.logprob = UNSURE
    assert api.reply("A") == "Hello there."
    release.set()


def audited(api, count):
    before = api.health()["traffic"]["audited"]
    for number in range(count):
        api.ask(str(number))
    eventually(lambda: api.health()["traffic"]["audited"] == before + count)


def test_the_audit_reads_answers_as_training_does_and_says_what_was_saved(front, big, tmp_path):
    usage = {"usage": {"prompt_tokens": 20, "completion_tokens": 6}}
    big.reply = lambda body: completion('```json\n{"a": 1}\n```' if question(body) != "1" else '{"a": 2}') | usage
    api = front(audit=1)
    api.model.script = '{"a": 1}'
    audited(api, 3)
    api.model.logprob = UNSURE
    audited(api, 1)

    assert api.health()["traffic"] == {"answered": 3, "deferred": 1, "audited": 4, "disagreed": 1}
    assert len(big.bodies) == 4
    assert api.metric("tunelathe_answered_share", of="requests") == 0.75
    interval = [api.metric("tunelathe_disagreement", figure=name) for name in ("low", "share", "high")]
    assert interval == pytest.approx([0.0456, 0.25, 0.6994], abs=1e-4)
    summary = document("traffic", tmp_path / "log")
    assert summary["tokens"] == {
        kind: api.metric("tunelathe_traffic_tokens_total", kind=kind) for kind in summary["tokens"]
    }
    assert sum(summary["tokens"].values()) - summary["tokens"]["answered"] == pytest.approx(4 * 26, abs=1)
    assert "25.0% (4.6% to 69.9%)" in command("traffic", tmp_path / "log").stdout


def test_servers_share_their_evidence_over_a_restart_and_one_tells_of_the_alarm(front, store_url, monkeypatch):
    with webhook() as hook:
        monkeypatch.setenv("HOOK", hook.url)
        settings = {"log": store_url, "notify": [{"url_env": "HOOK"}], "reference": "kinds@production"}
        gone = front(1, **settings)
        audited(gone, 4)
        gone.stop()
        one, other = (front(1, **settings) for _ in range(2))
        audited(one, 3)
        assert not one.health()["drift"]  # it takes eight in a row

        audited(other, 1)

        eventually(lambda: one.health()["drift"] and other.health()["drift"])
        assert (one.health()["status"], one.metric("tunelathe_drift")) == ("degraded", 1)
        assert {api.reply("A") for api in (one, other)} == {"From afar."}
        for number in range(200):  # which is what a budget of 10% wants
            (one, other)[number % 2].ask("A")
        eventually(lambda: len(one.events + other.events) == 2)
        one.stop()
        other.stop()
        again = front(0, **settings)
        assert again.health()["drift"]
        again.register("kinds", 4)
        eventually(lambda: again.health()["model"] == "kinds@4")
        assert (again.health()["drift"], again.reply("A")) == (False, "Hello there.")
        again.stop()
    assert sorted(kind for _, kind, _ in one.events + other.events + again.events) == ["drifted", "resampled"]
    (message,) = hook.posts
    assert "kinds@3 has drifted" in message["title"]


def test_a_version_from_answers_before_an_alarm_inherits_it(front, monkeypatch):
    api = front(1, reference="kinds@production", traffic=Traffic(task=task_of([], None)))
    audited(api, 8)
    eventually(lambda: api.events)

    for number, run, has_drifted in [(4, "20200101-000000-0", True), (5, "29990101-000000-0", False)]:
        api.register("kinds", number, run=run)
        eventually(lambda number=number: api.health()["model"] == f"kinds@{number}")
        assert api.health()["drift"] == has_drifted


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--audit", "0.1"], "Add --fallback"),
        (["--fallback", "big"], "endpoint:big"),
        (["--fallback", "endpoint:big"], "no endpoint called 'big'"),
    ],
)
def test_a_wrong_option_is_named(options, said):
    done = command("serve", "router@production", "--port", "0", *options)
    assert (done.returncode, said in done.stderr) == (2, True)


def test_a_request_that_is_passed_on_is_logged_with_its_user(front, tmp_path):
    api = front(reference="router@production")

    api.ask("A", user="customer-7")
    api.ask(user([{"type": "image_url", "image_url": {"url": "data:,"}}]), user="customer-8")

    assert [line["request"]["user"] for line in logged(tmp_path / "log")] == ["customer-7", "customer-8"]
