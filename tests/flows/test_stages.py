"""Scheduling and retries, with the work itself replaced."""

import threading
import time

import pytest

from tunelathe.errors import InputError, TransientError
from tunelathe.flows.stages import run_stage
from tunelathe.pipeline.observer import Observer
from tunelathe.pipeline.run import Run
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import Site
from tunelathe.store.store import Manifest, open_store
from tunelathe.work.base import STAGES


def test_a_transient_fault_is_retried_after_a_pause(project, prefect, monkeypatch):
    from tunelathe.data import fetch

    real, times = fetch.fetch_data, []

    def away_once(*arguments):
        times.append(time.monotonic())
        if len(times) == 1:
            raise TransientError("away")
        return real(*arguments)

    monkeypatch.setattr(fetch, "fetch_data", away_once)

    assert project.run(until="fetch")["status"] == "completed"
    assert len(times) == 2
    assert times[1] - times[0] >= 2


def test_pools_need_a_server(project, tmp_path):
    (tmp_path / "site.yaml").write_text("pools: {gpus: {labels: [gpu]}}")
    with pytest.raises(InputError, match="pool gpus, which takes a Prefect server"):
        project.run(site=tmp_path / "site.yaml")


def test_engines_build_side_by_side_and_speed_is_measured_alone(project):
    site = Site(pools={"a": {"labels": ["a"]}, "b": {"labels": ["b"]}})
    engines = [{"backend": "onnx", "name": name, "labels": [name]} for name in "ab"]
    run = Run.begin(load_recipe(project.recipe, {"engines": engines}), site, open_store(), Observer())
    both_building, running, company = threading.Barrier(2, timeout=30), set(), {}

    def task(run, name):
        run.start(run.steps[name])
        running.add(name)
        if run.steps[name].stage == "build":
            both_building.wait()
        time.sleep(0.05)
        company[name] = running - {name}
        running.remove(name)
        outputs = {output.name: name for step in run.steps.values() for output in (step.reads | step.aids).values()}
        run.succeed(
            run.steps[name],
            Manifest(key=name, identity={}, outputs=outputs, metrics={}, tools={}, created="", seconds=0, run=run.id),
        )

    for task.name in STAGES:
        run_stage(run, task)

    assert {step.name: step.status for step in run.record.steps} == dict.fromkeys(run.steps, "ran")
    assert company["a:speed"] == company["b:speed"] == set()
