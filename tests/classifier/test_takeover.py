"""From a large model's traffic to a classifier that answers it, with real processes that get killed."""

import contextlib
import math
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import yaml

from tests.support.endpoint import endpoint, question
from tests.support.outage import outage_in_mid_upload
from tests.support.projects import rows
from tests.support.serving import eventually, logged, serving, user
from tunelathe.errors import InputError
from tunelathe.files import files_under

KEY = "sk-the-operators-own-secret"
SYSTEM = {"role": "system", "content": "Say what kind of thing it is."}


@pytest.fixture
def big(tmp_path, monkeypatch):
    known = {row["prompt"]: row["response"] for row in rows(range(10, 99))}
    with endpoint(lambda body: known.get(question(body), "Something else.")) as served:
        served.known = known
        site = {"endpoints": {"big": {"url": served.url, "model": "large", "key_env": "BIG_KEY"}}}
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
        monkeypatch.setenv("TUNELATHE_SITE", str(tmp_path / "site.yaml"))
        monkeypatch.setenv("BIG_KEY", KEY)
        yield served


def test_a_log_trains_a_version_that_takes_over_and_recovers_from_drift(project, big, tmp_path):
    log = tmp_path / "log"
    data = {"train": {"source": str(log), "teacher": {"endpoint": "big"}}, "eval": []}
    settings = {"data": data, "defer.max_error": 0.2, "gate": {}, "engines": [{"backend": "onnx"}]}
    settings |= {"benchmark.concurrency": []}
    with serving("kinds@production", "--fallback", "endpoint:big", "--audit", "1", "--log", log) as api:

        def ask(numbers):
            return [api.ask([SYSTEM, *user(row["prompt"])]) for row in rows(numbers)]

        ask(range(10, 12))
        with pytest.raises(InputError, match="Run again when the server has passed more on"):
            project.run(settings | {"model": "auto"})
        ask(range(12, 36))
        api.ask("Tell me a story.")
        paid = len(big.bodies)
        first = project.run(settings)
        assert (first["gate"]["promoted"], len(big.bodies)) == (True, paid)
        eventually(lambda: api.health()["model"] == "kinds@1")
        assert {reply.model for reply in ask([40])} == {"kinds@1"}
        assert api.reply("Tell me a story.") == "Something else."

        big.known |= {prompt: "plant" for prompt, label in big.known.items() if label == "fruit"}
        eventually(lambda: ask([41]) and api.health()["drift"])
        eventually(lambda: any("alarm" in line for line in logged(log)))
        with pytest.raises(InputError, match="now that the fallback's answers have changed"):
            project.run(settings)
        assert {reply.model for reply in ask(range(50, 76))} == {"some-model-1"}
        assert project.run(settings)["gate"]["promoted"]
        eventually(lambda: api.health()["model"] == "kinds@2")
        replies = ask([80])

        assert [reply.choices[0].message.content for reply in replies] == [
            big.known[row["prompt"]] for row in rows([80])
        ]
        assert ({reply.model for reply in replies}, api.health()["drift"]) == ({"kinds@2"}, False)
    assert not any(KEY.encode() in path.read_bytes() for path in files_under(tmp_path).values())
    assert KEY not in "".join(api.lines)


@pytest.mark.parametrize("is_on_s3", [False, True])
def test_no_acknowledged_request_is_lost_when_everything_dies(big, tmp_path, request, monkeypatch, is_on_s3):
    log = request.getfixturevalue("bucket") if is_on_s3 else tmp_path / "log"
    options = ("router@production", "--fallback", "endpoint:big", "--log", log)
    acknowledged, done = [], threading.Event()

    def work(stream):
        while not done.is_set():
            with contextlib.suppress(Exception):  # each kind of client error, since the server dies at any point
                reply = api.ask("A", stream=stream)
                acknowledged.append(
                    next(each for each in reply if each.choices[0].finish_reason).id if stream else reply.id
                )

    def after_more_replies():
        count = len(acknowledged)
        eventually(lambda: len(acknowledged) > count + 30)

    with contextlib.ExitStack() as stack:
        if is_on_s3:
            proxy = stack.enter_context(outage_in_mid_upload(os.environ["AWS_ENDPOINT_URL"], 0))
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        with serving(*options) as api, ThreadPoolExecutor(4) as pool:
            stack.callback(done.set)
            for number in range(4):
                pool.submit(work, bool(number % 2))
            try:
                after_more_replies()
                if is_on_s3:
                    proxy.back_at = math.inf
                answer, big.reply = big.reply, lambda _: (503, {}, "Gone.")
                with pytest.raises(openai.InternalServerError):
                    api.ask("A")
                big.reply = answer
                after_more_replies()
                os.kill(api.program.pid, signal.SIGKILL)
            finally:
                done.set()
        if is_on_s3:
            proxy.back_at = 1
            with serving(*options):  # which sends what the dead one has left
                pass
        ids = [line["id"] for line in logged(log)]
    assert set(acknowledged) <= set(ids)
    assert len(ids) == len(set(ids))
