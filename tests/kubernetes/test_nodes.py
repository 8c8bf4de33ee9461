"""One training on two machines that share only S3 and Prefect, and a network between them."""

import json

import numpy as np
import pytest

from tests.support.cluster import eventually
from tests.support.kubernetes.installation import GPU_NODES
from tests.support.projects import steps

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.xdist_group("kubernetes")]
TRAIN = {"method": "full", "epochs": 20, "learning_rate": 1e-4, "checkpoint_steps": 10}


def start(kubernetes, sharding, key):
    """`beta` has no effect on this training, but gives it another key."""
    train = TRAIN | {"nodes": 2, "sharding": sharding, "beta": key}
    return kubernetes.start({"train": train, "gate": None, "data": {"eval": [], "holdout": 0}})


@pytest.fixture(scope="module")
def unbroken(kubernetes):
    """The training steps of two runs that each want the whole pool, while only half of it can be had."""
    with kubernetes.cordoned(GPU_NODES[1]):
        runs = {"ddp": start(kubernetes, "ddp", 1), "fsdp": start(kubernetes, "fsdp", 2)}

        def logs():
            return json.dumps(kubernetes.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [*runs.values()]}}}))

        eventually(lambda: "waiting for another run's nodes" in logs())
        eventually(lambda: sorted(len(kubernetes.children(run)) for run in runs.values()) == [0, 2])
    for run in runs.values():
        kubernetes.ended(run)
        assert [child["state_type"] for child in kubernetes.children(run)] == ["COMPLETED"] * 2
        assert {kubernetes.pods(child["id"])[0].node for child in kubernetes.children(run)} == set(GPU_NODES)
    return {name: steps(kubernetes.result(run))["adapter"] for name, run in runs.items()}


def test_two_nodes_give_one_process_s_losses(kubernetes, unbroken):
    settings = [f"--set=train.{key}={value}" for key, value in TRAIN.items()]
    settings += ["--set=gate=null", "--set=data.eval=[]", "--set=data.holdout=0"]
    done = kubernetes.cli("run", kubernetes.project.recipe, *settings, "--until", "finetune", "--json")
    alone = steps(json.loads(done.stdout))["adapter"]["metrics"]["losses"]

    for name, step in unbroken.items():
        error = np.abs(np.divide(step["metrics"]["losses"], alone) - 1).max()
        print(f"{name}: {len(alone)} losses, within {error:.1e}")
        assert error < 1e-5


def test_losing_either_node_or_the_link_ends_with_the_same_weights(kubernetes, unbroken):
    flow_run = start(kubernetes, "fsdp", 3)

    def next_attempt(number):
        eventually(lambda: len(kubernetes.children(flow_run)) > 2 * number)

    saved = 0
    for attempt, rank in enumerate((1, 0), 1):
        saved = kubernetes.checkpointed(saved)
        child = next(each for each in kubernetes.children(flow_run)[-2:] if each["name"].endswith(f"node {rank}"))
        kubernetes.pods(child["id"])[0].kill()
        next_attempt(attempt)
        saved = kubernetes.checkpointed() + 10
    saved = kubernetes.checkpointed(saved)
    with kubernetes.network.cut(*GPU_NODES):
        next_attempt(3)

    step = steps(kubernetes.result(flow_run))["adapter"]
    assert step["metrics"]["resumed_from_step"] >= saved
    assert step["outputs"] == unbroken["fsdp"]["outputs"]
    assert len(kubernetes.children(flow_run)) == 8
    assert any("cannot reach node 0" in child["state"]["message"] for child in kubernetes.children(flow_run))
