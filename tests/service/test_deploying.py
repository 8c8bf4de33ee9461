"""`deploy` and `trigger` on a server that others use too, and what differs on Prefect Cloud."""

import json
import threading
import uuid
from types import SimpleNamespace

import pytest
import yaml
from prefect import flow, get_client
from prefect.runtime import flow_run
from prefect.settings import temporary_settings
from prefect.states import Completed, Scheduled

from tests.support import services
from tests.support.projects import command, document
from tests.support.serving import eventually
from tests.support.web import web_server
from tunelathe.flows.client import connect, run_url
from tunelathe.flows.events import emit_from_server
from tunelathe.gate import decision
from tunelathe.pipeline.records import RunRecord, StepRecord
from tunelathe.pipeline.run import Observer
from tunelathe.site.model import Site
from tunelathe.tasks.children import Children
from tunelathe.tasks.cloud import poll_seconds
from tunelathe.tasks.page import SUMMARY, Page, PageObserver, read_artifacts, summary_in
from tunelathe.work.step import FINETUNE

CLOUD = "https://api.prefect.cloud/api/accounts/a/workspaces/w"


@pytest.fixture
def api(prefect):
    with services.client(prefect.api_url) as client:
        yield client


@pytest.fixture
def deploy(project, tmp_path, prefect):
    def deployed(pool, name, store, *options, **settings):
        site = {"store": store, "pools": {pool: {}}, "deployments": {name: str(project.recipe)}} | settings
        (tmp_path / "site.yaml").write_text(yaml.safe_dump(site))
        return command("deploy", "--site", tmp_path / "site.yaml", *options)

    return deployed


def test_another_sites_names_are_refused_unless_its_store_has_moved(deploy, api, tmp_path):
    def store():
        variables = api.get("/deployments/name/tunelathe-retrain/ours").json()["job_variables"]
        return variables["env"]["TUNELATHE_STORE"]

    assert deploy("our-pool", "ours", "first").returncode == 0
    assert deploy("our-pool", "left-behind", "first").returncode == 0

    for pool, name, held in [
        ("our-pool", "theirs", "the pool our-pool"),
        ("their-pool", "ours", "the deployment ours"),
    ]:
        done = deploy(pool, name, "second")
        assert done.returncode == 2
        assert all(words in done.stderr for words in (f"{held}, with the store {tmp_path / 'first'}", "--take-over"))
    assert (store(), (tmp_path / "second").exists()) == (str(tmp_path / "first"), False)
    assert deploy("their-pool", "theirs", "second").returncode == 0

    assert "Took over the deployment ours" in deploy("our-pool", "ours", "moved", "--take-over").stdout
    assert store() == str(tmp_path / "moved")
    assert deploy("our-pool", "ours", "moved").returncode == 0


def test_deployments_beyond_the_first_page_are_seen(deploy, api):
    assert deploy("paged", "zz-last", "store").returncode == 0
    last = api.get("/deployments/name/tunelathe-retrain/zz-last").json()
    with connect() as client:
        for number in range(201):
            client.create_deployment(
                name=f"many-{number}", **{k: last[k] for k in ("flow_id", "tags", "job_variables")}
            )

    assert deploy("paged", "zz-last", "store").stdout.count("is not in the site file") == 201
    assert document("trigger", "zz-last")["flow_run"]


def test_new_answers_after_drift_are_an_event_that_starts_the_deployment(deploy, api, project):
    project.recipe.write_text(project.recipe.read_text() + "defer: {max_error: 0.1}\n")
    assert deploy("drifting", "drifts", "store", notify=[{"when": "drift", "url_env": "UNSET"}]).returncode == 0
    deployment = api.get("/deployments/name/tunelathe-retrain/drifts").json()["id"]

    assert emit_from_server("kinds", "resampled", {"version": "kinds@1"}) == []

    (automation,) = (each for each in api.post("/automations/filter").json() if "drifts after" in each["name"])
    query = {"filter": {"event": {"name": automation["trigger"]["expect"]}}}
    (event,) = eventually(lambda: api.post("/events/filter", json=query).json()["events"])
    assert automation["trigger"]["match"].items() <= event["resource"].items()
    assert [action["deployment_id"] for action in automation["actions"]] == [deployment]


def test_a_notifier_needs_its_address_and_goes_when_the_site_drops_it(deploy, api, monkeypatch):
    def kept():
        names = [automation["name"] for automation in api.post("/automations/filter").json()]
        return [name for name in names if "report told" in name], len(api.post("/block_documents/filter").json())

    notify = [{"url_env": "HOOK"}]
    assert "HOOK, which is not set" in deploy("telling", "told", "store", notify=notify).stderr
    monkeypatch.setenv("HOOK", "hush")
    done = deploy("telling", "told", "store", notify=notify)
    assert (done.returncode, "HOOK holds no notifier's address" in done.stderr, "hush" in done.stderr) == (
        2,
        True,
        False,
    )
    assert api.get("/work_pools/telling").status_code == 404

    monkeypatch.setenv("HOOK", "http://127.0.0.1:1/hush")
    assert deploy("telling", "told", "store", notify=notify).returncode == 0
    assert kept() == (["tunelathe: report told to HOOK"], 1)
    assert deploy("telling", "told", "store").returncode == 0
    assert kept() == ([], 0)


def test_clouds_link_and_pace(monkeypatch):
    flow_run = uuid.uuid4()
    monkeypatch.setenv("PREFECT_API_URL", CLOUD)
    assert run_url(flow_run) == f"https://app.prefect.cloud/account/a/workspace/w/runs/flow-run/{flow_run}"
    with temporary_settings({"api.url": CLOUD}):
        assert poll_seconds() == 10
    assert poll_seconds() == 1


def test_a_refused_login_to_cloud_names_its_api_key(monkeypatch):
    with web_server() as web, temporary_settings({"cloud.api_url": f"{web.url}/api"}):
        web.route = lambda _: (401, {}, b"{}")
        monkeypatch.setenv("PREFECT_API_URL", f"{web.url}/api/accounts/a/workspaces/w")
        assert "Set PREFECT_API_KEY" in command("trigger", "nightly").stderr


def summary_of(metrics, server):
    training = StepRecord.of(FINETUNE, stage="finetune", key="k", status="ran", seconds=1, metrics=metrics)
    recipe = {"train": {"learning_rate": 1e-3, "max_steps": None}}
    record = RunRecord(recipe=recipe, run="1", name="kinds", steps=[training])
    run = SimpleNamespace(record=record, store=SimpleNamespace(url="s3://b"), observer=Observer())
    sent = {}
    with temporary_settings({"api.url": server}):
        PageObserver(run, SimpleNamespace(put=lambda key, _kind, data, _text: sent.update({key: data}))).refresh()
    assert training.metrics == metrics
    return sent[SUMMARY]


@pytest.mark.parametrize("server", [CLOUD, "http://127.0.0.1:1/api"])
def test_a_large_summary_fits_clouds_artifacts(server):
    sent = summary_of({"large": [1 / 3] * 400_000, "tokens": 7}, server)
    summary = summary_in(sent)
    assert (len(json.dumps(sent)) < 5e6) == ("tunelathe show" in str(summary["notices"])) == (server == CLOUD)
    assert summary["steps"][0]["metrics"]["tokens"] == 7


def test_a_long_trainings_losses_are_thinned():
    summary = summary_in(summary_of({"losses": [1 / 3] * 100_000}, "http://127.0.0.1:1/api"))
    assert (len(summary["steps"][0]["metrics"]["losses"]), "one in 10" in summary["notices"][-1]) == (10_000, True)


def test_an_artifact_over_the_limit_of_an_event_is_updated_and_so_is_the_next(prefect):
    @flow
    def paged():
        for text in ("short", "x" * 2_000_000):
            with Page(uuid.UUID(flow_run.id)) as page:
                page.put(SUMMARY, "markdown", text, "")
                page.put("next", "markdown", text[:9], "")
        with get_client(sync_client=True) as client:
            return {key: len(each.data) for key, each in read_artifacts(client, uuid.UUID(flow_run.id)).items()}

    with connect():
        assert paged() == {SUMMARY: 2_000_000, "next": 9}


def test_a_pool_may_not_have_a_name_that_prefect_keeps(deploy):
    done = deploy("Prefect-gpu", "reserved", "store")
    assert (done.returncode, "Rename 'Prefect-gpu'" in done.stderr) == (2, True)


def test_a_step_waits_for_a_paused_pool_and_says_so(monkeypatch):
    child = SimpleNamespace(id=uuid.uuid4(), state=Scheduled())
    said = []

    def read_flow_run(_):
        child.state = Completed() if len(said) == 3 else child.state
        return child

    client = SimpleNamespace(read_flow_run=read_flow_run, read_work_pool=lambda _: SimpleNamespace(status="PAUSED"))
    run = SimpleNamespace(stopping=threading.Event(), site=Site(dispatch={"worker_wait_seconds": 0.001}))
    monkeypatch.setattr("tunelathe.tasks.children.poll_seconds", lambda: 0.01)
    children = Children(client, run, SimpleNamespace(name="adapter", place=SimpleNamespace(pool="gpus")), [child])

    children.wait(said.append, lambda: None)

    assert (children.completed, set(map(str, said))) == (True, {"waiting, since the pool gpus is paused"})


@pytest.mark.parametrize("order", ["delete", "CANCELLING"])
def test_a_run_checks_that_it_is_still_wanted_just_before_it_promotes(project, api, monkeypatch, order):
    real = decision._reference_after

    def ordered_meanwhile(candidate, evidence):
        address = f"/flow_runs/{evidence.run.record.flow_run}"
        api.delete(address) if order == "delete" else api.post(f"{address}/set_state", json={"state": {"type": order}})
        return real(candidate, evidence)

    monkeypatch.setattr(decision, "_reference_after", ordered_meanwhile)
    monkeypatch.setattr("tunelathe.tasks.orders.poll_seconds", lambda: 600)  # so that only that check can see it
    done = command("run", project.recipe, "--set", "gate={}")

    assert (done.returncode, "stopped in Prefect" in done.stderr) == (1, True)
    assert (document("models")["models"], document("show", "latest")["status"]) == ([], "cancelled")
