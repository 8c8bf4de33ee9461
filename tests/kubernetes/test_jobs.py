"""Runs on a real API server, scheduler and Job controller, with Prefect on PostgreSQL and its Kubernetes worker."""

import json
import time

import httpx
import pytest

from tests.support.cluster import eventually
from tests.support.kubernetes.installation import GPU_NODES
from tests.support.projects import steps

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("kubernetes")]


def test_a_run_goes_from_data_to_a_served_promotion(kubernetes):
    flow_run = kubernetes.start()
    (parent,) = eventually(lambda: kubernetes.pods(flow_run))
    first = eventually(lambda: [each for each in parent.processes() if "flow-run" in each.cmdline()[:4]])[0]
    assert (first.uids().real, first.cwd()) == (10001, "/srv/empty")

    result = kubernetes.result(flow_run)

    assert result["gate"]["promoted"]
    on_gpus = [step for step in result["steps"] if step["pool"] == "training"]
    pods = [pod for child in kubernetes.children(flow_run) for pod in kubernetes.pods(child["id"])]
    assert "adapter" in [step["name"] for step in on_gpus]
    assert len(pods) == len(on_gpus)
    assert {pod.node for pod in pods} <= set(GPU_NODES)

    jobs = json.dumps(kubernetes.jobs())
    assert kubernetes.password not in jobs
    assert kubernetes.s3.environment["AWS_SECRET_ACCESS_KEY"] not in jobs

    kubernetes.roll_out("serve")
    url, ask = f"http://{kubernetes.plane.address}:8000/v1/chat/completions", "31 Is the pear"
    login, body = {"Authorization": f"Bearer {kubernetes.api_key}"}, {"messages": [{"role": "user", "content": ask}]}
    answer = httpx.post(url, json=body, headers=login, trust_env=False, timeout=60).json()
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("router@1", "fruit")
    kubernetes.plane.kubectl("scale", "deployment/serve", "--replicas=0")


@pytest.mark.long
def test_evicted_killed_and_unschedulable_pods(kubernetes):
    """All at once, since each is mostly waiting."""
    nowhere = {"job_variables": {"node_selector": {"no-such": "node"}}}
    homeless = kubernetes.post(f"/deployments/{kubernetes.deployment()}/create_flow_run", nowhere)["id"]
    stranded = kubernetes.start({"train": {"seed": 1, "labels": ["h100"]}, "gate": None})
    training = {"seed": 2, "epochs": 60, "checkpoint_steps": 50}
    flow_run = kubernetes.start({"train": training, "gate": None, "data": {"eval": [], "holdout": 0}})
    saved = kubernetes.checkpointed()
    (child,) = kubernetes.children(flow_run)

    with kubernetes.cordoned(*GPU_NODES):
        kubernetes.evict(kubernetes.pods(child["id"])[0])
        evicted = time.monotonic()
        eventually(lambda: kubernetes.state(child["id"])["name"] == "InfrastructurePending")
        kubernetes.pods(flow_run)[0].kill()
        time.sleep(evicted + 105 - time.monotonic())  # by when a run that is really dead has been reaped

    assert steps(kubernetes.result(flow_run))["adapter"]["metrics"]["resumed_from_step"] > saved
    assert [each["id"] for each in kubernetes.children(flow_run)] == [child["id"]]
    assert len(kubernetes.pods(child["id"])) == len(kubernetes.pods(flow_run)) == 2

    state = kubernetes.ended(stranded)
    assert state["name"] == "Failed"
    assert "did not start on the pool h100s" in state["message"]
    assert "didn't match Pod's node affinity/selector" in state["message"]
    # Prefect has a worker delete the Job once its run has been Cancelling for 300 s.
    eventually(lambda: not any(kubernetes.jobs(each["id"]) for each in kubernetes.children(stranded)), 300 + 60)
    assert "its pod did not start" in kubernetes.ended(homeless)["message"]


def test_the_workers_were_refused_nothing(kubernetes):
    requests = [json.loads(line) for line in kubernetes.plane.audit_log.read_text().splitlines()]
    assert {each["user"]["username"] for each in requests} == {"system:serviceaccount:tunelathe:worker"}
    assert [each["requestURI"] for each in requests if each["responseStatus"]["code"] == 403] == []
    refused = kubernetes.plane.kubectl("auth", "can-i", "--list", "--as=system:serviceaccount:tunelathe:worker")
    assert "secrets" not in refused
