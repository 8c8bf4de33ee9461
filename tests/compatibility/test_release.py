"""What worked in release 0.1 (commit 286d625) works today: its commands, Python calls, JSON and deployments."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.compatibility.usage import use
from tests.support import needs
from tests.support.projects import document, steps
from tunelathe.pipeline.deployed import Deployed, InUse, read_deployed
from tunelathe.store.store import open_store

pytestmark = pytest.mark.slow
RELEASED = json.loads(Path(__file__).with_name("release-0.1.json").read_bytes())


def test_its_documented_use_gives_all_that_it_gave(tiny_model, prefect, tmp_path, monkeypatch):
    needs.program("llama-server")
    monkeypatch.chdir(tmp_path)

    today = use(tiny_model, prefect.api_url)["facts"]

    lost = {subject: set(facts) - set(today.get(subject, ())) for subject, facts in RELEASED["facts"].items()}
    assert {subject: facts for subject, facts in lost.items() if facts} == {}


@pytest.mark.xdist_group("cluster")
def test_its_deployment_runs_on_its_store_and_trains_nothing(cluster, tmp_path):
    needs.program("llama-server")
    with tarfile.open(needs.ROOT / "tests" / "store" / "format-1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    store = open_store(tmp_path / "store")
    (digest,) = store.read(InUse, "deployments/kinds.json").digests
    moved = read_deployed(store, digest).model_dump_json().replace("/tmp/kinds/store", store.url)  # where it was made
    store.write(f"deployed/{digest}.json", Deployed.model_validate_json(moved))
    settings = dict(RELEASED["deployment"])
    variables = settings.pop("variables") | {"TUNELATHE_STORE": store.url, "TUNELATHE_DEPLOYED": digest}
    settings |= {"name": "released", "work_pool_name": "general", "job_variables": {"env": variables}}
    deployment = cluster.post(
        "/deployments/", settings | {"flow_id": cluster.get("/flows/name/tunelathe-retrain")["id"]}
    )

    parameters = {"recipe": "kinds", "data": "", "model": "", "overrides": {"benchmark": {"concurrency": []}}}
    flow_run = cluster.post(f"/deployments/{deployment['id']}/create_flow_run", {"parameters": parameters})["id"]

    state = cluster.ended(flow_run)
    assert state["name"] == "Completed", state["message"]
    result = document("show", flow_run, "--store", store.url)
    assert (steps(result)["adapter"]["status"], result["gate"]["passed"]) == ("cached", True)
