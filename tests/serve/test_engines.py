"""`tunelathe serve` itself, on real engines: the gate's replies, following an alias, and stopping."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support.projects import command, document
from tests.support.serving import Api, clients_at_work, eventually, serving, stored_replies, user
from tunelathe.files import files_under
from tunelathe.pipeline.records import find_run
from tunelathe.release.reference import resolve
from tunelathe.store.registry import update
from tunelathe.store.store import open_store

pytestmark = pytest.mark.slow


def engines_of(api):
    engines = []
    for child in psutil.Process(api.program.pid).children():
        with contextlib.suppress(psutil.NoSuchProcess):  # a replaced one may end at any moment
            if child.name() != "sh":  # a watchdog
                engines.append(child)
    return engines


@pytest.mark.parametrize("name", ["onnx-none", "gguf-f16", "model"])
def test_only_the_users_message_gets_the_gates_reply(trained, store, tmp_path, name):
    scored = stored_replies(trained.id, name.replace("model", "tuned"), tmp_path)
    with serving(f"{trained.id}/{name}") as api:
        for stream in (False, True):
            assert {question: api.reply(question, stream=stream) for question in scored} == scored
        spelt_out = api.ask([{"role": "system", "content": trained.system}, *user("Hi")], max_tokens=1)
        assert api.ask("Hi", max_tokens=1).usage == spelt_out.usage

        def sampled(seed):
            return (
                api.openai.completions.create(model="any", prompt="7", temperature=2, seed=seed, max_tokens=8)
                .choices[0]
                .text
            )

        assert sampled(1) == sampled(1) != sampled(2)


@pytest.mark.parametrize(
    ("recipe", "verdict", "served"),
    [
        ({}, {"engine": "onnx-none"}, "onnx-none"),
        ({"gate": {"engine": "fastest"}}, {"engine": "gguf-f16"}, "gguf-f16"),
        ({"gate": {"engine": "gguf-f16"}}, None, "gguf-f16"),
        ({"gate": {"engine": "fastest"}}, None, "onnx-none"),
        ({"gate": None}, None, "onnx-none"),
    ],
)
def test_a_run_alone_means_what_its_gate_judged(trained, store, monkeypatch, recipe, verdict, served):
    record = find_run(open_store(), trained.id)
    record = record.model_copy(update={"recipe": record.recipe | recipe, "gate": verdict})
    monkeypatch.setattr("tunelathe.release.reference.find_run", lambda *_: record)
    assert resolve(open_store(), trained.id).version.title == served


def test_what_worked_in_llama_server_still_does(trained, store):
    with serving(f"{trained.id}/gguf-f16", LLAMA_API_KEY="secret", LLAMA_ARG_CTX_SIZE="256") as keyless:
        assert keyless.http.post("/tokenize", json={"content": "pear"}).status_code == 401
        api = Api(keyless.url, "secret")
        api.http.headers["authorization"] = "Bearer secret"

        assert api.http.post("/tokenize", json={"content": "7"}).json()["tokens"]
        assert api.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 256
        completed = api.http.post("/completion", json={"prompt": "31 Is the", "n_predict": 1, "temperature": 0})
        assert completed.json().get("tokens_predicted") == 1, completed.text
        assert api.reply("31 Is the pear", extra_body={"grammar": 'root ::= "plum"'}) == "plum"
        twice = api.ask("31 Is the pear", n=2, logprobs=True)
        assert [(choice.message.content, bool(choice.logprobs)) for choice in twice.choices] == [("fruit", True)] * 2
        assert api.reply("31 Is the pear", logprobs=True, stream=True) == "fruit"
        assert twice.model == "gguf-f16"
        assert api.post(temprature=1).status_code == 400

        engines_of(keyless)[0].kill()
        eventually(lambda: any("Now serving" in line for line in keyless.lines))
        assert api.reply("31 Is the tiger") == "animal"


def test_the_onnx_worker_outlasts_a_reply_cut_short_and_is_replaced_when_it_dies(trained, store):
    with serving(f"{trained.id}/onnx-none") as api:
        for _ in range(5):
            assert api.reply("31 Is the pear", stop=["f"]) == ""
            assert api.reply("31 Is the tiger") == "animal"

        engines_of(api)[0].kill()
        eventually(lambda: any("Now serving" in line for line in api.lines))
        assert api.reply("31 Is the pear") == "fruit"


def test_an_alias_is_followed_and_no_request_fails(trained, store, store_url, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELATHE_STORE", store_url)
    if store_url != str(store):
        storage = open_store().storage
        for name, path in files_under(store).items():
            storage.upload(path, name)
    scored = stored_replies(trained.id, "onnx-none", tmp_path)
    moves = [["promote", f"{trained.id}/gguf-f16"], ["rollback", "kinds"]] * 2
    with serving("kinds@production") as api:
        with clients_at_work(api, list(scored)) as answered:
            for move in moves:
                name = f"kinds@{document(*move)['version']}"
                eventually(lambda name=name: answered and {each[1] for each in answered[-8:]} == {name})
        eventually(lambda: len(engines_of(api)) == 1)

    assert {version for _, version, _ in answered} == {"kinds@1", "kinds@2"}
    assert all(reply == scored[question] for question, _, reply in answered)


def test_a_store_that_is_away_or_a_version_that_cannot_load_changes_nothing(trained, store):
    with serving("kinds@production") as api:
        away = store.rename(store.with_name("away"))
        eventually(lambda: api.health()["status"] == "degraded")
        assert api.reply("31 Is the pear") == "fruit"
        away.rename(store)
        eventually(lambda: api.health()["status"] == "ok")

        version = resolve(open_store(), f"{trained.id}/gguf-f16").version
        (listing,) = store.rglob(f"*{version.digest[4:]}*")
        hidden = listing.rename(store.with_name("hidden"))
        update(open_store(), "kinds", lambda log: log.promotion(version, "production", "A test."))
        assert "kinds@2/gguf-f16 cannot be loaded" in eventually(lambda: api.health().get("problems"))[0]
        assert api.ask("31 Is the pear").model == "kinds@1"
        assert api.metric("tunelathe_load_failures_total", version="kinds@2") >= 1
        hidden.rename(listing)
        eventually(lambda: api.health()["status"] == "ok")
        assert api.ask("31 Is the pear").model == "kinds@2"


@pytest.mark.parametrize("name", ["onnx-none", "gguf-f16"])
def test_sigterm_lets_requests_finish_and_leaves_nothing(trained, store, home, name):
    with serving(f"{trained.id}/{name}") as api, ThreadPoolExecutor(1) as pool:
        server = psutil.Process(api.program.pid)
        (engine,) = engines_of(api)
        engine.suspend()
        reply = pool.submit(api.reply, "31 Is the pear")
        eventually(lambda: api.metric("tunelathe_requests_in_flight"))
        server.send_signal(signal.SIGTERM)
        with pytest.raises(httpx.TransportError):
            eventually(lambda: not api.health())
        engine.resume()

        assert reply.result() == "fruit"
        api.program.wait()
    assert not engine.is_running()
    assert not list((home / "scratch").iterdir())


def test_commands_say_how_to_serve(trained, store):
    hint = f"tunelathe serve kinds@production --store {store}"
    for arguments in (["show", trained.id], ["promote", f"{trained.id}/model"], ["rollback", "kinds"]):
        assert hint in command(*arguments).stdout, arguments
