"""What worked in 0.1.0 (commit 1ccd1e4) works today: its commands, Python calls, JSON, deployments and store."""

import json
import re
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.usage import RECORDED_IN, RECORDING, STORE, use
from tests.support import needs
from tests.support.projects import document, steps
from tunelathe.pipeline.deployed import Deployed, InUse, read_deployed
from tunelathe.store.store import open_store

RELEASED = json.loads(RECORDING.read_bytes())
GIVEN_UP = {
    "Read `timings` or `cached_tokens`": r"serve: (chat|completions) \.timings",
    "promoting any first version": r"run student --site site.yaml (exit code 0|\.gate\.version)",
    "the recorded `holdout` is then null": r"show \S+ \.lineage\.recipe\.data\.holdout: number",
    "such as `/slots`": "serve: the engine's slots status 200",
    "Call `/tokenize`": "serve: the engine's tokenize status 200",
    "Read llama.cpp's own fields": r"serve: models \.(models|data\[\]\.(meta|aliases|tags))",
}
"""A pattern for the facts that no longer hold, by the words of their row in the changelog."""


@pytest.fixture
def released_store(tmp_path):
    needs.program("llama-server")
    with tarfile.open(STORE) as archive:
        archive.extractall(tmp_path, filter="data")
    return open_store(tmp_path / "store")


@pytest.mark.slow
def test_its_documented_use_gives_all_that_it_gave(tiny_model, prefect, tmp_path, monkeypatch):
    needs.program("llama-server")
    monkeypatch.chdir(tmp_path)

    today = use(tiny_model, prefect.api_url)["facts"]

    lost = {
        f"{subject} {fact}" for subject, facts in RELEASED["facts"].items() for fact in set(facts) - set(today[subject])
    }
    lost = {fact for fact in lost if ".figures.lost.gguf-" not in fact}  # timing decides which engine loses
    explained = [set(filter(re.compile(pattern).match, lost)) for pattern in GIVEN_UP.values()]
    assert all(explained)
    assert lost == set().union(*explained)


@pytest.mark.parametrize("words", GIVEN_UP)
def test_each_difference_is_in_the_changelog(words):
    assert words in (needs.ROOT / "CHANGELOG.md").read_text()


def test_its_store_opens_whole(released_store, tmp_path, monkeypatch):
    monkeypatch.setenv("TUNELATHE_STORE", released_store.url)

    assert document("verify")["damaged"] == []
    runs = document("runs")["runs"]
    assert {run["name"] for run in runs} == {"router", "student"}
    for run in runs:
        assert document("show", run["run"])["status"] == run["status"]
        assert (
            run["run"]
            in Path(document("report", run["run"], "-o", tmp_path / f"{run['run']}.html")["path"]).read_text()
        )
    models = {model["name"]: model for model in document("models")["models"]}
    assert models.keys() == {"base", "router", "student"}
    for reference in ("router@1", "router@1/model", "router@production"):  # ONNX, torch, and an imported GGUF file
        assert document("chat", reference, "-p", "31 Is the pear")["messages"][-1]["content"] == "fruit"
    student = document("show", "student@production")
    assert [each["chosen"] for each in student["candidates"]].count(True) == 1
    assert "model.gguf" in document("export", "student@production", tmp_path / "out")["files"]


@pytest.mark.slow
@pytest.mark.xdist_group("cluster")
def test_its_deployment_runs_on_its_store_and_trains_nothing(cluster, released_store):
    store = released_store
    (digest,) = store.read(InUse, "deployments/nightly.json").digests
    moved = read_deployed(store, digest).model_dump_json().replace(str(RECORDED_IN / "store"), store.url)
    store.write(f"deployed/{digest}.json", Deployed.model_validate_json(moved))
    settings = dict(RELEASED["deployment"])
    variables = settings.pop("variables") | {"TUNELATHE_STORE": store.url, "TUNELATHE_DEPLOYED": digest}
    settings |= {"name": "released", "work_pool_name": "general", "job_variables": {"env": variables}}
    deployment = cluster.post(
        "/deployments/", settings | {"flow_id": cluster.get("/flows/name/tunelathe-retrain")["id"]}
    )

    overrides = {"engines": [], "gate": {"engine": "model", "promote": None}, "benchmark": {"concurrency": []}}
    parameters = {"recipe": "nightly", "data": "", "model": "", "overrides": overrides}
    flow_run = cluster.post(f"/deployments/{deployment['id']}/create_flow_run", {"parameters": parameters})["id"]

    state = cluster.ended(flow_run)
    assert state["name"] == "Completed", state["message"]
    result = document("show", flow_run, "--store", store.url)
    assert (steps(result)["adapter"]["status"], result["gate"]["passed"]) == ("cached", True)
