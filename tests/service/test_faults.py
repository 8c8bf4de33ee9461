"""Workers, parents and the server are killed while a step is training."""

import time

import psutil
import pytest

from tests.support.cluster import alive, eventually, kill
from tests.support.projects import steps

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


def start_training(cluster, seed, epochs=200):
    eventually(lambda: not cluster.runs_of("general") and not cluster.runs_of("gpus"))
    flow_run = cluster.start({"train": {"seed": seed, "epochs": epochs}})
    cluster.training(flow_run)
    return flow_run


def replace_worker(cluster, pool):
    kill([psutil.Process(cluster.workers[pool].pid), *cluster.runs_of(pool)])
    cluster.workers[pool].stop()
    cluster.start_worker(pool)


@pytest.mark.long
def test_a_step_whose_worker_is_killed_is_retried_and_a_parent_is_reported(cluster):
    # The parent's worker goes first, so that both runs wait for the reaper at once.
    orphan = cluster.start({"train": {"seed": 10, "labels": ["h100"]}})
    eventually(lambda: cluster.children(orphan))
    replace_worker(cluster, "general")
    flow_run = start_training(cluster, 11)

    replace_worker(cluster, "gpus")

    # While the dead run waits to be reaped, another finds that its pool has no worker at all.
    stranded = cluster.start({"train": {"seed": 12, "labels": ["h100"]}})
    message = cluster.ended(stranded)["message"]
    assert "the pool idle has no live worker" in message
    assert "general (no labels); gpus (gpu); idle (gpu, h100)" in message
    assert [child["state_type"] for child in cluster.children(stranded)] == ["CANCELLED"]

    assert steps(cluster.result(flow_run))["adapter"]["pool"] == "gpus"
    assert [child["state_type"] for child in cluster.children(flow_run)] == ["CRASHED", "COMPLETED"]

    assert "Crashed: its worker stopped answering." in cluster.message(orphan)["text"]
    assert "no live worker" in cluster.message(stranded)["text"]
    assert not any(cluster.hook.about(run) for run in (flow_run, *(each["id"] for each in cluster.children(flow_run))))


@pytest.mark.long
def test_a_killed_and_retried_parent_starts_no_second_child(cluster):
    flow_run = start_training(cluster, 13)
    (child,) = cluster.children(flow_run)
    trainers = cluster.runs_of("gpus")

    def logged(text):
        logs = cluster.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [flow_run]}}})
        return sum(text in log["message"] for log in logs)

    for process in trainers:  # so that the child is sure to be alive when the parent comes back
        process.suspend()
    try:
        kill(cluster.runs_of("general"))
        assert cluster.ended(flow_run)["type"] == "CRASHED"
        time.sleep(10)  # the worker may say so once more, which would undo a quicker retry
        cluster.set_state(flow_run, "SCHEDULED")
        eventually(lambda: logged(child["id"]) == 2)
    finally:
        for process in trainers:
            process.resume()

    assert cluster.result(flow_run)["status"] == "completed"
    assert [run["id"] for run in cluster.children(flow_run)] == [child["id"]]
    assert "Crashed" in cluster.message(flow_run)["text"]


def test_cancelling_the_parent_leaves_no_process(cluster):
    flow_run = start_training(cluster, 14, epochs=99_999)
    processes = cluster.runs_of("general") + cluster.runs_of("gpus")

    cluster.set_state(flow_run, "CANCELLING")

    assert cluster.ended(flow_run)["type"] == "CANCELLED"
    eventually(lambda: not alive(processes), 120)
    assert [child["state_type"] for child in cluster.children(flow_run)] == ["CANCELLED"]
    assert not cluster.hook.about(flow_run)


@pytest.mark.long
def test_a_server_restart_loses_no_run(cluster):
    flow_run = start_training(cluster, 15)

    psutil.Process(cluster.server.pid).kill()
    cluster.server.stop()
    cluster.start_server()

    assert cluster.result(flow_run)["status"] == "completed"
    assert len(cluster.children(flow_run)) == 1
