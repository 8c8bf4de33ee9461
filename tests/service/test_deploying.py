"""`deploy` and `trigger` on a server that others use too, and what differs on Prefect Cloud."""

import json
import uuid
from types import SimpleNamespace

import pytest
import yaml
from prefect.settings import temporary_settings

from tests.support import services
from tests.support.projects import command, document
from tests.support.web import web_server
from tunelathe.flows.client import connect, run_url
from tunelathe.pipeline.records import RunRecord, StepRecord
from tunelathe.pipeline.run import Observer
from tunelathe.tasks.cloud import poll_seconds
from tunelathe.tasks.page import SUMMARY, PageObserver, summary_in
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


@pytest.mark.parametrize("server", [CLOUD, "http://127.0.0.1:1/api"])
def test_a_long_trainings_summary_fits_clouds_artifacts(server):
    metrics = {"losses": [1 / 3] * 400_000, "tokens": 7}
    training = StepRecord.of(FINETUNE, stage="finetune", key="k", status="ran", seconds=1, metrics=metrics)
    record, sent = (
        RunRecord(
            recipe={"train": {"learning_rate": 1e-3, "max_steps": None}}, run="1", name="kinds", steps=[training]
        ),
        {},
    )
    run = SimpleNamespace(record=record, store=SimpleNamespace(url="s3://b"), observer=Observer())

    with temporary_settings({"api.url": server}):
        PageObserver(run, SimpleNamespace(put=lambda key, _kind, data, _text: sent.update({key: data}))).refresh()

    summary = summary_in(sent[SUMMARY])
    assert (len(json.dumps(sent[SUMMARY])) < 5e6) == ("tunelathe show" in str(summary["notices"])) == (server == CLOUD)
    assert (summary["steps"][0]["metrics"]["tokens"], len(training.metrics["losses"])) == (7, 400_000)
