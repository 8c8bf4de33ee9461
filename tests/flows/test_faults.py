"""After each fault the same command must end with the weights of an undisturbed run, in a store that verifies.

`make test-faults` kills at every chosen moment. Otherwise a few are taken.
"""

import json
import os
import random
import signal
import time
from collections import Counter

import pytest

from tests.support import needs, victim
from tests.support.outage import outage_in_mid_upload
from tests.support.projects import Project, document, ran, steps
from tunelathe.work.base import STAGES

pytestmark = pytest.mark.slow

SETTINGS = {
    "train": {"epochs": 8, "learning_rate": 1e-2, "checkpoint_steps": 17},
    "engines": [{"backend": "gguf"}],
    "benchmark": {"concurrency": []},
    "gate": {},
}
POINTS = [(stage, number) for stage in STAGES for number in range(5)]
FEW = [("fetch", 3), ("finetune", 3), ("build", 4), ("gate", 1)]
_undisturbed = {}
long_on_s3 = pytest.mark.parametrize("store_url", ["folder", pytest.param("s3", marks=pytest.mark.long)], indirect=True)


@pytest.fixture
def faulty(tmp_path, tiny_model, local_runner, store_url):
    needs.program("llama-server")
    project, kind = Project(tmp_path / "project", tiny_model, **SETTINGS), store_url.startswith("s3://")
    if kind not in _undisturbed:
        _undisturbed[kind] = victim.run(project.recipe, f"{store_url}-undisturbed", tmp_path / "undisturbed.json")
    project.undisturbed = _undisturbed[kind]
    return project


def moment(project, stage, number):
    """Seeded, and within that fifth of the stage. The last few are left out, since a timer adds some to each run."""
    share = (number + random.Random(f"{stage}{number}").random()) / 5
    return stage, 1 + int(0.95 * share * project.undisturbed["moments"][stage])


def assert_whole(project, result, store):
    for name in ("adapter", "model", "gguf-q8_0"):
        assert steps(result)[name]["outputs"] == steps(project.undisturbed["result"])[name]["outputs"]
    assert (result["status"], result["gate"]["version"]) == ("completed", 1)
    assert document("verify", "--store", store)["damaged"] == []


@long_on_s3
@pytest.mark.parametrize(("stage", "number"), POINTS if os.environ.get("ALL_FAULTS") else FEW)
def test_killed(faulty, store_url, tmp_path, stage, number):
    killed = victim.run(faulty.recipe, store_url, tmp_path / "report", moment(faulty, stage, number))

    assert killed == {"exit": -signal.SIGKILL}
    assert "running" not in [run["status"] for run in document("runs", "--store", store_url)["runs"]]
    result = faulty.run(store=store_url)
    assert_whole(faulty, result, store_url)
    if (stage, number) == ("finetune", 3):
        assert steps(result)["adapter"]["metrics"]["resumed_from_step"] > 0


@long_on_s3
@pytest.mark.parametrize("stage", ["finetune", "convert"])
def test_a_full_disk(faulty, prefect, store_url, tmp_path, stage):
    stopped = victim.run(faulty.recipe, store_url, tmp_path / "report", moment(faulty, stage, 1), "full disk")
    assert stopped["error"].startswith("The disk is full")
    assert_whole(faulty, faulty.run(store=store_url), store_url)


@pytest.mark.parametrize("store_url", ["s3"], indirect=True)
def test_s3_away_for_30_seconds_in_mid_upload(faulty, store_url, monkeypatch):
    with outage_in_mid_upload(os.environ["AWS_ENDPOINT_URL"], 30) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.url)
        result = faulty.run(store=store_url)
        assert 0 < proxy.back_at < time.monotonic()
        assert_whole(faulty, result, store_url)


@long_on_s3
def test_four_identical_runs_do_the_work_once(faulty, store_url, tmp_path):
    reports = [tmp_path / f"report-{number}" for number in range(4)]
    for process in [victim.start(faulty.recipe, store_url, report) for report in reports]:
        process.join()

    results = [json.loads(report.read_text())["result"] for report in reports]
    done = Counter(name for result in results for name in ran(result))
    assert done == dict.fromkeys(steps(results[0]), 1) | {"gate": 4}
    assert sum(result["gate"]["promoted"] for result in results) == 1
    for result in results:
        assert_whole(faulty, result, store_url)


@long_on_s3
def test_gc_during_a_run(faulty, store_url, tmp_path):
    faulty.run({"train.seed": 1}, store=store_url, until="convert")
    process, removed = victim.start(faulty.recipe, store_url, tmp_path / "report"), []
    while len(document("runs", "--store", store_url)["runs"]) < 2:
        assert process.is_alive()
    while process.is_alive():
        removed += document("gc", "--yes", "--keep", 0, "--cache", "--store", store_url)["items"]
        time.sleep(0.7)

    assert "blobs" in {item["kind"] for item in removed}
    assert_whole(faulty, json.loads((tmp_path / "report").read_text())["result"], store_url)
