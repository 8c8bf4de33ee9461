"""What users are told when the Hub refuses or fails, through its real clients against a server on loopback."""

import json
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import _http

from tests.support.web import web_server
from tunelathe.data.sources.hub import fetch_hub_files
from tunelathe.errors import InputError, TransientError
from tunelathe.models import hub
from tunelathe.recipe.data import Source
from tunelathe.work.base import Context
from tunelathe.work.kinds import HubCommit

PIN = HubCommit(repository="corp/thing", commit="a" * 40, files=[])
CALLS = {
    "pin": lambda folder: hub.pin_commit(PIN.repository, None, "model", []),
    "download": lambda folder: hub.download(PIN, "config.json"),
    "size": lambda folder: hub.size_of(PIN, "model.safetensors"),
    "range": lambda folder: hub.read_range(PIN, "model.safetensors", 0, 8),
    "data": lambda folder: fetch_hub_files(
        PIN.repository, PIN.commit, Source(source="hf://corp/thing"), "train", Context(folder)
    ),
}


@pytest.fixture
def server(tmp_path, monkeypatch):
    import datasets

    with web_server() as web:
        monkeypatch.setattr(constants, "ENDPOINT", web.url)
        monkeypatch.setattr(datasets.config, "HF_ENDPOINT", web.url)
        template = web.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(_http, "time", SimpleNamespace(sleep=lambda seconds: None))
        yield web


@pytest.mark.parametrize("call", CALLS)
def test_a_token_that_may_not_read_gated_repositories_is_named(server, tmp_path, call):
    server.route = lambda request: (403, {"X-Error-Message": "Enable access to public gated repositories."}, b"")

    with pytest.raises(InputError, match=r"^The Hub refused access.*403: Enable access.*set HF_TOKEN") as caught:
        CALLS[call](tmp_path)

    assert not isinstance(caught.value, TransientError)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(
    ("status", "code", "said", "message"),
    [
        (401, None, "Invalid credentials in Authorization header", "refused the token in HF_TOKEN"),
        (401, None, 'User Access Token "ci" is expired', "refused the token in HF_TOKEN"),
        (401, None, "Invalid username or password.", "is not on the Hugging Face Hub"),
        (402, "EgressLimitReached", "You've downloaded 9 TB.", r"402: You've downloaded 9 TB\)\. Raise"),
        (451, None, "Not in this country.", r"451: Not in this country\)"),
    ],
    ids=["revoked", "expired", "absent", "allowance", "other"],
)
def test_a_refusal_that_no_wait_cures_is_named(server, tmp_path, call, status, code, said, message):
    server.route = lambda request: (status, {"X-Error-Message": said} | ({"X-Error-Code": code} if code else {}), b"")

    with pytest.raises(InputError, match=message) as caught:
        CALLS[call](tmp_path)

    assert not isinstance(caught.value, TransientError)


@pytest.mark.parametrize("status", [408, 500, 503])
def test_a_fault_of_the_hubs_may_pass(server, tmp_path, status):
    server.route = lambda request: (status, {}, b"")

    with pytest.raises(TransientError, match=f"answered HTTP {status}"):
        CALLS["pin"](tmp_path)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("headers", [{"Retry-After": "120"}, {"RateLimit": '"api";r=0;t=120'}], ids=str)
def test_a_rate_limit_is_named_with_its_wait(server, tmp_path, call, headers):
    server.route = lambda request: (429, headers, b"")

    with pytest.raises(TransientError, match=r"rate limit was reached.*Try again in 120 s") as caught:
        CALLS[call](tmp_path)

    assert not isinstance(caught.value, InputError)


def test_the_last_known_commit_serves_under_a_rate_limit_and_the_notice_says_why(server):
    server.route, notices = lambda request: (200, {}, json.dumps({"id": "corp/thing", "sha": PIN.commit}).encode()), []
    hub.pin_commit(PIN.repository, None, "model", notices)
    server.route = lambda request: (429, {}, b"")

    assert hub.pin_commit(PIN.repository, None, "model", notices)[0] == PIN.commit
    assert notices[0].startswith("The Hub's rate limit was reached")


def test_a_failure_of_xet_storage_is_named_and_may_pass(tmp_path):
    def route(request):
        if "/resolve/" in request.path:
            xet = {"X-Xet-Hash": "b" * 64, "X-Xet-Refresh-Route": f"{web.url}/token"}
            return 200, {"X-Repo-Commit": PIN.commit, "ETag": '"abc"', "X-Linked-Size": "10"} | xet, b""
        login = {"X-Xet-Cas-Url": web.url, "X-Xet-Access-Token": "t", "X-Xet-Token-Expiration": int(time.time()) + 9999}
        return (200, login, b"") if request.path == "/token" else (503, {}, b"")

    # hf_xet reads its settings once for each process.
    program = f"from tunelathe.models.hub import *; download(HubCommit(**{PIN.model_dump()}), 'model.safetensors')"
    settings = {"HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1", "HF_XET_CLIENT_RETRY_BASE_DELAY": "1ms"}
    with web_server() as web:
        web.route = route
        settings |= {"HF_ENDPOINT": web.url, "HF_HOME": str(tmp_path), "HF_HUB_DISABLE_XET": "0", "HF_HUB_OFFLINE": "0"}
        done = subprocess.run(
            [sys.executable, "-c", program], env=os.environ | settings, capture_output=True, text=True, check=False
        )

    assert "TransientError: The Hub's Xet storage answered HTTP 503 for corp/thing. Try again" in done.stderr
    assert web.url not in done.stderr
