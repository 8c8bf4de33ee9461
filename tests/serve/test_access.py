"""Who can use the server, and what becomes of clients that say nothing."""

import contextlib
import socket
import time

import httpx
import openai
import pytest

from tests.support.serving import Api, eventually
from tunelathe.errors import InputError
from tunelathe.inference.session import Capacity
from tunelathe.serve import app

PAGE = {"origin": "https://page.example"}


def test_a_key_guards_all_but_the_probes(scripted, monkeypatch):
    monkeypatch.setenv("TUNELATHE_API_KEY", "old,new")
    monkeypatch.setenv("LLAMA_API_KEY", "theirs")
    api = scripted()

    with pytest.raises(openai.AuthenticationError):
        Api(api.url, "theirs").ask("Hi")
    assert api.feedback("any", good=True).status_code == api.http.get("/props").status_code == 401
    assert api.http.options("/v1/chat/completions", headers=PAGE).status_code == 401
    assert api.http.get("/v1/models", headers={"x-api-key": "new"}).status_code == 401
    assert Api(api.url, "new").reply("Hi") == "Hello there."
    assert api.health().keys() == {"status", "model", "traffic", "drift"}
    assert api.metric("tunelathe_serving", version="kinds@3") == 1
    keyed = api.http.get("/v1/models", headers=PAGE | {"host": "models.example", "authorization": "Bearer new"})
    assert (keyed.status_code, keyed.headers.get("access-control-allow-origin")) == (200, None)


def test_without_a_key_no_web_page_is_answered(scripted):
    api = scripted()
    routes = [("POST", "/v1/chat/completions"), ("OPTIONS", "/v1/completions"), ("GET", "/health"), ("GET", "/props")]
    for headers in (PAGE, {"origin": "null"}, {"origin": "http://127.0.0.1:1"}, {"host": "page.example:8000"}):
        assert {api.http.request(*route, headers=headers).status_code for route in routes} == {403}, headers
    assert api.http.get("/v1/models", headers={"origin": api.url.removesuffix("/v1")}).is_success


@pytest.mark.parametrize(
    ("host", "variables", "words"),
    [
        *((host, {}, "Anyone who can reach") for host in ("0.0.0.0", "::", "0", "")),
        ("0.0.0.0", {"TUNELATHE_API_KEY": " , "}, "Anyone who can reach"),
        ("127.0.0.1", {"LLAMA_API_KEY": "theirs"}, "Set TUNELATHE_API_KEY instead"),
    ],
)
def test_a_server_that_would_be_open_does_not_start(monkeypatch, host, variables, words):
    monkeypatch.setattr("tunelathe.serve.app.check_port", None)  # it would be the first to bind
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(InputError, match=words):
        app.serve(None, None, "latest", host, 0, log=None, queue=1, size=Capacity(), on_ready=None)


@pytest.fixture
def connect():
    def connected(api, sent=b""):
        connection = stack.enter_context(socket.create_connection(("127.0.0.1", httpx.URL(api.url).port), timeout=30))
        connection.sendall(sent)
        return connection

    with contextlib.ExitStack() as stack:
        yield connected


def is_closed(connection):
    connection.setblocking(False)
    try:
        while connection.recv(2**16):
            pass
    except BlockingIOError:
        return False
    except ConnectionError:
        pass
    return True


def test_a_connection_that_sends_no_whole_request_is_closed(scripted, connect, monkeypatch):
    monkeypatch.setattr("tunelathe.serve.connections._HEAD_SECONDS", 0.3)
    api = scripted()
    whole = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
    silent, half, idle, answered = (connect(api, sent) for sent in (b"", whole[:30], whole, whole))
    assert answered.recv(2**16).startswith(b"HTTP/1.1 200")
    answered.sendall(whole[:30])

    def trickles_in_vain():
        with contextlib.suppress(ConnectionError):
            answered.sendall(b"a")
        return is_closed(answered)

    eventually(trickles_in_vain, 30)
    eventually(lambda: is_closed(silent) and is_closed(half), 30)
    api.model.before_step = lambda: time.sleep(0.05)
    assert api.reply("Hi") == "Hello there."  # which takes longer than the limit
    assert not is_closed(idle)


def test_the_oldest_silent_connections_make_way_for_new_ones(scripted, connect, monkeypatch):
    monkeypatch.setattr("tunelathe.serve.connections._MOST_SPARE_CONNECTIONS", 10)
    api = scripted(waiting=0)
    bodiless = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n"
    crowd = [connect(api, sent) for sent in (b"", bodiless) * 15]

    assert api.health()["status"] == "ok"
    eventually(lambda: list(map(is_closed, crowd)) == [True] * 21 + [False] * 9, 5)
    for connection in crowd:
        connection.close()
