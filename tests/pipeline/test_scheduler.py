"""Scheduling and retries."""

import threading
import time
from collections import Counter

import pytest

from tests.support.cluster import eventually
from tunelathe.errors import DamagedStoreError, InputError, TransientError, TunelatheError
from tunelathe.pipeline.records import RunRecord
from tunelathe.pipeline.run import Observer
from tunelathe.recipe.load import load_recipe
from tunelathe.runs.driver import begin, drive
from tunelathe.site.model import Site
from tunelathe.store.store import Manifest, open_store

SITE = Site(pools={"a": {"labels": ["a"]}, "b": {"labels": ["b"], "concurrency": 3}})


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


class Rehearsal:
    """Takes a run through the scheduler with the work left out. `waits` holds a step until another has ended."""

    def __init__(self, project, engines, waits=None, failing=()):
        recipe = load_recipe(project.recipe, {"engines": [{"name": n, "labels": engines[n]} for n in engines]})
        self.run = begin(RunRecord(run="a-run", name=""), recipe, SITE, open_store(), SITE.access(), Observer())
        self.ended = {step.name: threading.Event() for step in self.run.steps.values()}
        self.waits, self.failing, self.running, self.company = waits or {}, failing, set(), {}
        drive(self.run, self)
        self.statuses = {step.name: step.status for step in self.run.record.steps}

    def perform(self, step):
        run = self.run
        run.start(step)
        self.running.add(step.name)
        assert step.name not in self.waits or self.ended[self.waits[step.name]].wait(30)
        time.sleep(0.02)
        self.company[step.name] = self.running - {step.name}
        self.running.remove(step.name)
        if step.name in self.failing:
            raise TunelatheError("It broke.")
        outputs = {o.name: step.name for each in run.steps.values() for o in (each.reads | each.diagnostics).values()}
        facts = {"identity": {}, "metrics": {"chosen": "epochs=1"}, "tools": {}, "created": "", "seconds": 0}
        run.succeed(step, Manifest(key=step.name, outputs=outputs, run=run.id, **facts))
        self.ended[step.name].set()


@pytest.mark.parametrize("slow_labels", [["b"], []], ids=["on another pool", "in the parent"])
def test_one_engine_is_measured_while_another_is_built(project, slow_labels):
    measured = "quick:quality" if slow_labels else "quick:replies"  # scoring takes its turn in the parent
    done = Rehearsal(project, {"slow": slow_labels, "quick": ["a"]}, waits={"slow": measured})

    assert done.statuses == dict.fromkeys(done.ended, "ran")
    assert "slow" in done.company[measured]
    assert done.company["slow:speed"] == done.company["quick:speed"] == done.company["tuned:speed"] == set()


def test_training_shares_a_pool_only_if_that_says_how_many_steps_it_holds(project):
    project.recipe.write_text(project.recipe.read_text().replace("epochs:", "labels: [a]\n  epochs:"))
    alone = Rehearsal(project, {})
    assert alone.company["adapter"] <= {"data:baseline", "data:review"}  # which the parent does
    assert list(alone.statuses).index("adapter") < list(alone.statuses).index("base:replies")


def test_the_base_model_is_scored_during_training_and_its_failure_loses_none(project):
    project.recipe.write_text(project.recipe.read_text().replace("epochs:", "labels: [b]\n  epochs:"))
    done = Rehearsal(project, {}, waits={"adapter": "base:likelihood"}, failing=["base:replies"])
    assert (done.statuses["base:replies"], done.statuses["model"], len(done.run.errors)) == ("failed", "ran", 1)


def test_a_failed_engine_loses_only_its_own_steps(project):
    done = Rehearsal(project, {"bad": ["a"], "good": ["b"]}, failing=["bad"])
    assert {name for name in done.ended if done.statuses.get(name) != "ran"} == {
        *("bad", "bad:replies", "bad:quality", "bad:fidelity", "bad:speed")
    }


def test_a_failure_on_a_pool_ends_the_run(project):
    project.recipe.write_text(project.recipe.read_text() + "convert: {labels: [a]}\n")
    with pytest.raises(TunelatheError, match="It broke"):
        Rehearsal(project, {}, failing=["model"])


def test_a_result_made_from_files_that_were_since_made_again_is_dropped(project):
    class Repairing(Rehearsal):
        tries = Counter()

        def perform(self, step):
            self.tries[step.name] += 1
            if step.name == "reader" and self.tries["reader"] == 1:
                eventually(lambda: "slow" in self.running, pause=0.01)
                raise DamagedStoreError("The merged model is damaged.")
            super().perform(step)

    done = Repairing(project, {"slow": ["a"], "reader": ["b"]}, waits={"slow": "reader"})

    assert done.statuses == dict.fromkeys(done.ended, "ran")
    assert (done.tries["model"], done.tries["slow"]) == (2, 2)


@pytest.mark.parametrize(("labels", "company"), [("a", set()), ("b", {"epochs=2:adapter"})])
def test_candidates_train_side_by_side_where_the_pool_says_how_many_it_holds(project, labels, company):
    text = project.recipe.read_text().replace("epochs:", f"labels: [{labels}]\n  epochs:")
    project.recipe.write_text(text + "search: {train.epochs: [1, 2]}\n")
    done = Rehearsal(project, {}, waits={"epochs=2:adapter": "epochs=1:adapter"})
    assert done.company["epochs=1:adapter"] == company
