"""Stores that earlier releases wrote open whole. `make_fixture.py` made them, and they are never changed."""

import tarfile
from pathlib import Path

import pytest

from tests.support.projects import document
from tunelathe.files import files_under
from tunelathe.pipeline.deployed import InUse, read_deployed, requested_recipe
from tunelathe.store.store import FORMAT, open_store


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_store_of_each_format_opens(number, store_url, tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name(f"format-{number}.tar.xz")) as archive:
        archive.extractall(tmp_path / "old", filter="data")
    monkeypatch.setenv("TUNELATHE_STORE", store_url)
    store = open_store()
    for name, path in files_under(tmp_path / "old" / "store").items():
        store.storage.upload(path, name)

    assert document("gc", "--yes")["items"] == document("verify")["damaged"] == []
    second, first = document("runs")["runs"]
    assert [run["gate"]["version"] for run in (first, second)] == [1, 2]
    imported, kinds = document("models")["models"]
    assert (len(imported["versions"]), kinds["aliases"]) == (1, {"production": 1})
    assert [version["rolled_back"] for version in kinds["versions"]] == [False, True]
    assert document("show", "kinds@production")["lineage"]["recipe"]["train"]["epochs"] == 8
    assert "model.gguf" in document("export", "kinds@production", tmp_path / "out")["files"]
    assert document("chat", "kinds@production/model", "-p", "31 Is the pear")["messages"][-1]["content"] == "fruit"
    assert "Promoted" in Path(document("report", second["run"], "-o", tmp_path)["path"]).read_text()
    (digest,) = store.read(InUse, "deployments/kinds.json").digests
    assert requested_recipe(read_deployed(store, digest), "kinds", "", "", {})[0].gate.margin == 0.3
    assert document("promote", second["run"])["version"] == 2
