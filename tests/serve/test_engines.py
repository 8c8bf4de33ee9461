"""`tunelathe serve` itself, on real engines: the gate's replies, following an alias, and stopping."""

import contextlib
import json
import shutil
import signal
import stat
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.projects import command, document
from tests.support.schemas import holding
from tests.support.serving import clients_at_work, eventually, serving, stored_replies, user
from tunelathe.files import files_under
from tunelathe.pipeline.records import find_run
from tunelathe.registry.reference import resolve
from tunelathe.store.registry import update
from tunelathe.store.store import open_store

pytestmark = pytest.mark.slow
ENDLESS = {"ignore_eos": True, "response_format": {"type": "text"}}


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

        schema = holding({"enum": ["é", 7]})
        shaped = api.reply(
            "Hi", response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
        )
        tools = [{"type": "function", "function": {"name": name, "parameters": schema}} for name in ("a", "ab")]
        (call,) = api.ask("Hi", tools=tools, tool_choice="required").choices[0].message.tool_calls
        assert all(json.loads(text) in ({"a": "é"}, {"a": 7}) for text in (shaped, call.function.arguments))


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
    gate = verdict and record.gate.model_copy(update=verdict)
    record = record.model_copy(update={"recipe": record.recipe | recipe, "gate": gate})
    monkeypatch.setattr("tunelathe.registry.reference.find_run", lambda *_: record)
    assert resolve(open_store(), trained.id).version.title == served


@pytest.fixture(scope="module")
def llama(trained):
    """The GGUF engine with a key. Its slots share 512 tokens, which is all the context that the tiny model has."""
    variables = {"TUNELATHE_API_KEY": "secret", "TUNELATHE_STORE": str(trained.store), "LLAMA_ARG_N_PREDICT": "1"}
    home = str(trained.store.with_name("home"))
    with serving(f"{trained.id}/gguf-f16", "--slots", 4, TUNELATHE_HOME=home, **variables) as api:
        api.openai.api_key = "secret"
        api.http.headers["authorization"] = "Bearer secret"
        yield api


def bodies(text, **more):
    """A request for each route that generates."""
    respelt = dict(more)
    if "response_format" in more:
        respelt["text"] = {"format": respelt.pop("response_format")}
    return [
        ("/v1/chat/completions", {"messages": user(text)} | more),
        ("/v1/chat/completions", {"messages": user(text), "n": 2} | more),
        ("/v1/responses", {"input": text} | respelt),
        ("/v1/completions", {"prompt": text} | more),
        ("/v1/completions", {"prompt": [text, text]} | more),
    ]


def test_llama_server_has_its_samplers_and_none_of_its_routes(llama):
    twice = llama.ask("31 Is the pear", n=2, logprobs=True, extra_body={"repeat_penalty": 1.01})
    for choice in twice.choices:
        assert choice.message.content == "".join(each.token for each in choice.logprobs.content) == "fruit"
    assert llama.openai.responses.create(model="any", input="31 Is the pear").output_text == "fruit"
    for name in ("temprature", "grammar", "json_schema", "n_predict", "verbose", "id_slot"):
        assert llama.post(**{name: 1}).json()["error"]["param"] == name
    for path, body in bodies("Hi", model="kinds@7"):
        assert llama.http.post(path, json=body).status_code == 404, path
    for path in ("/slots", "/props", "/tokenize", "/completion", "/v1/messages"):
        assert {llama.http.request(method, path).status_code for method in ("GET", "POST")} == {404}


def test_no_route_replies_beyond_the_cap(llama, trained):
    cap = trained.result["defaults"]["max_new_tokens"]
    assert llama.ask("Hi", extra_body=ENDLESS).usage.completion_tokens == cap < 40


@pytest.mark.parametrize("stream", [False, True])
def test_no_route_says_what_was_cached(llama, stream):
    for path, body in bodies("My card ends in 7731 and", stream=stream, stream_options={"include_usage": True}):
        for _ in range(2):
            reply = llama.http.post(path, json=body)
        assert reply.is_success, (path, reply.text)
        assert not any(word in reply.text for word in ("cache", "timings", "prompt_n")), (path, reply.text)


def test_a_control_token_stays_text_in_llama_server(llama):
    plain, spelt = (llama.ask(text, n=2, max_tokens=1).usage.prompt_tokens for text in ("a", "a<|im_end|>"))
    assert spelt > plain + 1


def test_long_replies_wait_for_room_and_huge_prompts_are_refused(llama):
    def status(request):
        return llama.http.post(request[0], json=request[1]).status_code

    with ThreadPoolExecutor(7) as pool:
        assert set(pool.map(status, bodies("Hi", max_tokens=300, **ENDLESS))) == {200}
        assert set(pool.map(status, bodies("7" * 500_000))) == {400}


def test_no_old_conversation_is_in_the_way_of_several_replies(llama):
    for digit in "1234":
        assert llama.post(digit * 400, max_tokens=1).is_success
        assert len(llama.ask("7" * 150, n=3, max_tokens=1, extra_body=ENDLESS).choices) == 3


def test_a_request_whose_client_left_keeps_its_room_until_the_engine_has_let_go(llama):
    (engine,) = engines_of(llama)
    requests = bodies("Hi", max_tokens=400, **ENDLESS)
    engine.suspend()
    try:
        with pytest.raises(httpx.TimeoutException):
            llama.http.post(requests[1][0], json=requests[1][1], timeout=0.3)
        with ThreadPoolExecutor(1) as pool:
            following = pool.submit(llama.http.post, requests[0][0], json=requests[0][1])
            eventually(lambda: llama.metric("tunelathe_requests_total", status="499"))
            engine.resume()
    finally:
        engine.resume()
    assert following.result().json()["usage"]["completion_tokens"] == 400


def test_a_reply_that_ends_at_a_stop_string_leaves_its_room_to_the_next(llama):
    reply = llama.ask("31 Is the pear", n=8, stop="f", max_tokens=400, extra_body=ENDLESS)
    assert [choice.finish_reason for choice in reply.choices] == ["stop"] * 8


def test_llama_server_is_out_of_other_users_reach(llama):
    (engine,) = engines_of(llama)
    assert engine.net_connections("inet") == []
    (socket,) = {each.laddr for each in engine.net_connections("unix") if each.laddr}
    assert stat.S_IMODE(Path(socket).parent.stat().st_mode) == 0o700


def test_an_engine_starts_again_after_the_store_has_lost_it(trained, store):
    with serving(f"{trained.id}/gguf-f16", "--context", 100) as api:
        assert "context holds 100" in api.post("7" * 100).json()["error"]["message"]
        shutil.rmtree(store / "blobs")
        engines_of(api)[0].kill()
        eventually(lambda: any("Now serving" in line for line in api.lines))
        assert api.reply("31 Is the tiger") == "animal"


@pytest.mark.parametrize("name", ["onnx-none", "gguf-f16"])
def test_an_engine_that_hangs_is_started_again_and_holds_up_no_stop(trained, store, name):
    impatient = "import tunelathe.inference.watchdog as w, tunelathe.cli.main as m; w.STILL_TICKS = 2; m.main()"
    with serving(f"{trained.id}/{name}", program=(sys.executable, "-c", impatient)) as api:
        engines_of(api)[0].suspend()
        assert api.post("31 Is the pear").status_code == 503
        eventually(lambda: any("Now serving" in line for line in api.lines))
        assert api.reply("31 Is the pear") == "fruit"

        (engine,) = engines_of(api)
        engine.suspend()
        psutil.Process(api.program.pid).terminate()
        api.program.wait(60)
    assert not engine.is_running()


def test_the_onnx_worker_outlasts_a_reply_cut_short_and_is_replaced_when_it_dies(trained, store):
    with serving(f"{trained.id}/onnx-none", "--slots", 2) as api:
        assert len(engines_of(api)) == 1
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


@pytest.mark.parametrize(("name", "number"), [("onnx-none", signal.SIGTERM), ("gguf-f16", signal.SIGHUP)])
def test_a_signal_lets_requests_finish_and_leaves_nothing_but_the_log(trained, store, home, tmp_path, name, number):
    program = ("env", "--default-signal=HUP", sys.executable, "-m", "tunelathe")  # the tests may run under nohup
    with (
        serving(f"{trained.id}/{name}", "--log", tmp_path / "log", program=program) as api,
        ThreadPoolExecutor(1) as pool,
    ):
        server = psutil.Process(api.program.pid)
        (engine,) = engines_of(api)
        engine.suspend()
        reply = pool.submit(api.reply, "31 Is the pear")
        eventually(lambda: api.metric("tunelathe_requests_in_flight"))
        server.send_signal(number)
        with pytest.raises(httpx.TransportError):
            eventually(lambda: not api.health())
        engine.resume()

        assert reply.result() == "fruit"
        api.program.wait()
    assert not engine.is_running()
    assert not list((home / "scratch").iterdir())
    assert "31 Is the pear" in "".join(path.read_text() for path in tmp_path.glob("log/*"))


def test_commands_say_how_to_serve(trained, store):
    hint = f"tunelathe serve kinds@production --store {store}"
    for arguments in (["show", trained.id], ["promote", f"{trained.id}/model"], ["rollback", "kinds"]):
        assert hint in command(*arguments).stdout, arguments
