import pytest
import yaml

from tests.support.endpoint import endpoint, is_control, question
from tests.support.projects import KINDS, rows, write_jsonl


@pytest.fixture
def big():
    """An endpoint that knows every kind but the plum's."""
    kinds = KINDS | {"plum": "animal"}
    with endpoint(lambda body: "{}" if is_control(body) else kinds[question(body).split()[-1]]) as served:
        yield served


@pytest.fixture
def site(tmp_path, monkeypatch, big):
    """Works in a folder that has rows.jsonl, under a site that has `big`. Call it to change that site."""

    def write(allow=None, endpoints=None, **settings):
        endpoints = {"big": {"url": big.url, "model": "some-model"} | settings} | (endpoints or {})
        (tmp_path / "site.yaml").write_text(yaml.safe_dump({"endpoints": endpoints, "allow": allow or {}}))

    write()
    write_jsonl(tmp_path / "rows.jsonl", rows([31, 42]))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNELATHE_SITE", str(tmp_path / "site.yaml"))
    return write
