import hashlib
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.data import read, scratch, settings
from tests.support.web import web_server
from tunelathe.data.fetch import gather, pin_data
from tunelathe.download.cache import CachedUrl
from tunelathe.errors import InputError, TransientError
from tunelathe.recipe.data import Data
from tunelathe.site.access import Access
from tunelathe.work.base import Context

OLD, NEW = (b'{"prompt": "p", "response": "%s"}\n' % word * 100 for word in (b"old", b"new"))


@pytest.fixture
def web():
    with web_server() as server:
        server.files["/rows.jsonl"] = OLD
        server.rows = f"{server.url}/rows.jsonl"
        yield server


def answers(source, **options):
    return [texts[1] for texts in read(source, **options).texts]


def test_a_url_is_revalidated_and_can_be_forced(web):
    assert answers(web.rows) == answers(web.rows) == ["old"] * 100
    assert (len(web.requests), web.sent) == (2, len(OLD))
    answers({"source": web.rows, "force_download": True})
    assert web.sent == 2 * len(OLD)
    web.files["/rows.jsonl"] = NEW
    assert answers(web.rows) == ["new"] * 100


@pytest.mark.parametrize(("ranges", "sent"), [(True, len(OLD)), (False, len(OLD) + 1000)])
def test_an_interrupted_download_resumes_or_restarts(web, ranges, sent):
    web.ranges, web.cuts = ranges, [lambda: 1000]
    assert answers(web.rows) == ["old"] * 100
    assert web.sent == sent


def test_a_file_that_changes_meanwhile_is_not_spliced(web):
    web.cuts = [lambda: web.files.update({"/rows.jsonl": NEW}) or 1000]
    assert answers(web.rows) == ["new"] * 100


def test_racers_download_once(web):
    with ThreadPoolExecutor(4) as pool:
        copies = pool.map(lambda _: CachedUrl(web.rows, print, lambda *_: None).refresh([]), range(4))
    assert {copy.sha256 for copy in copies} == {hashlib.sha256(OLD).hexdigest()}
    assert web.sent == len(OLD)


def test_a_wrong_digest_is_refused(web):
    with pytest.raises(InputError, match=hashlib.sha256(OLD).hexdigest()):
        read({"source": web.rows, "sha256": "0" * 64})


def test_offline_and_outages_use_the_last_copy_and_say_so(web, monkeypatch):
    read(web.rows)
    web.route = lambda request: (503, {}, b"")
    assert "HTTP 503, so the last good copy" in read(web.rows).notices
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "last good copy" in read(web.rows).notices
    assert len(web.requests) == 2


def test_a_proxy_is_used(web, monkeypatch):
    with web_server() as proxy:
        proxy.files[web.rows] = NEW
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy.url)
        assert answers(web.rows) == ["new"] * 100


def test_redirects_get_no_token_leak_no_signature_and_are_checked(web, monkeypatch, caplog, home):
    caplog.set_level(logging.INFO)
    with web_server() as front:
        front.route = lambda request: (302, {"Location": f"{web.rows}?Signature=hush"}, b"")
        monkeypatch.setenv("TUNELATHE_HTTP_TOKENS", f"{front.url}=hush")
        url, narrow = f"{front.url}/a.jsonl", Access(trusted=[], sources=[front.url])
        with pytest.raises(InputError, match="does not let") as refusal:
            read(url, access=narrow)
        assert not web.requests
        pins = pin_data(settings(url), Access(), [])
        with pytest.raises(InputError, match="does not let"):
            gather(pins, Context(scratch(), access=narrow))
    assert front.requests[0][2]["Authorization"] == "Bearer hush"
    assert web.requests[0][2]["Authorization"] is None
    assert "hush" not in pins.model_dump_json() + caplog.text + str(refusal.value)
    assert not any(b"hush" in path.read_bytes() for path in home.rglob("*") if path.is_file())


@pytest.mark.parametrize("address", ["me:hush@127.0.0.1/a.csv", "127.0.0.1/a.csv?X-Amz-Signature=hush"])
def test_a_recipe_cannot_hold_a_secret(address):
    with pytest.raises(InputError, match="TUNELATHE_HTTP_TOKENS") as refusal:
        settings(f"http://{address}")
    assert "hush" not in str(refusal.value)


def test_a_deployed_run_takes_the_last_copy_only_if_its_digest_is_pinned(web):
    def pin(access, **keys):
        return pin_data(Data(train={"source": web.rows} | keys), access, [])

    fresh, deployed = pin(Access()), Access(trusted=[web.rows])
    web.route = lambda request: (503, {}, b"")

    assert pin(Access()) == pin(deployed, sha256=hashlib.sha256(OLD).hexdigest()) == fresh
    with pytest.raises(TransientError):
        pin(deployed)
