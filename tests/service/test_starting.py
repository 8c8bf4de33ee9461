"""Every way of starting a deployed run."""

import json
import os
import re
import subprocess
import uuid
from datetime import UTC, datetime

import httpx
import pytest

from tests.support import needs
from tests.support.cluster import PASSWORD, UNSCORED, eventually
from tests.support.listeners import TOKEN, mlflow_server
from tests.support.projects import Project, cli, ran, rows, steps, write_jsonl
from tests.support.ui import browser_page

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("cluster")]


def test_an_api_run_trains_on_the_gpu_pool_and_equals_a_local_run(cluster, tmp_path, tiny_model, local_runner):
    flow_run = cluster.start({"train": {"seed": 1}}, key="first")
    assert cluster.start({"train": {"seed": 2}}, key="first") == flow_run
    local = Project(tmp_path / "local", tiny_model, **UNSCORED).run({"train.seed": 1})

    result = cluster.result(flow_run)

    assert {name: step["pool"] for name, step in steps(result).items() if step["pool"]} == {"adapter": "gpus"}
    assert [child["work_pool_name"] for child in cluster.children(flow_run)] == ["gpus"]
    assert steps(result)["model"]["outputs"] == steps(local)["model"]["outputs"]
    assert cluster.artifacts(flow_run)["training"] == 100

    done = cluster.cli(
        "trigger", "kinds", "--set", "train.seed=1", "--wait", "--json", "--site", cluster.folder / "site.yaml"
    )
    again = json.loads(done.stdout)
    assert (done.returncode, again["status"], ran(again)) == (0, "completed", set())
    assert again.keys() == local.keys()
    assert not cluster.children(again["flow_run"])


def test_predict_asks_on_the_pool_that_trains(cluster, tmp_path, tiny_model):
    data, site = write_jsonl(tmp_path / "in.jsonl", rows([1])), cluster.folder / "site.yaml"
    options = ("--output", tmp_path / "out.jsonl", "--site", site, "--set", "benchmark.max_new_tokens=2", "--json")
    done = cluster.cli("predict", tiny_model, data, *options)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert (result["rows"], [step["pool"] for step in result["steps"] if step["pool"]]) == (5, ["gpus"])


def test_deploying_again_changes_nothing(cluster):
    def everything():
        return {
            kind: sorted(x["id"] for x in cluster.post(f"/{kind}/filter"))
            for kind in ("deployments", "work_pools", "automations")
        } | {"countdowns": sorted(x["trigger"]["id"] for x in cluster.post("/automations/filter"))}

    before = everything()
    others = {each["name"] for each in cluster.post("/deployments/filter")} - {"kinds", *cluster.site["pools"]}
    # Deployments that other tests have left are named, since this site lacks them.
    assert {notice.split("'")[1] for notice in cluster.deploy()["notices"]} <= others
    assert everything() == before


@pytest.mark.long
def test_a_schedule_starts_by_itself_and_a_second_tick_trains_nothing(cluster, tiny_model):
    def upload(name, numbers):
        body = "".join(json.dumps(row) + "\n" for row in rows(numbers))
        cluster.s3.client().put_object(Bucket=cluster.bucket[5:], Key=f"tickets/{name}", Body=body.encode())

    upload("monday.jsonl", range(50, 54))
    Project(cluster.folder / "nightly", tiny_model, data={"train": f"{cluster.bucket}/tickets/", "holdout": 0})
    cluster.deploy(nightly={"recipe": "nightly/recipe.yaml", "cron": "* * * * * */15", "timezone": "Europe/Berlin"})
    query = {"deployments": {"id": {"any_": [cluster.deployment("nightly (scheduled)")]}}, "sort": "START_TIME_ASC"}
    query["flow_runs"] = {"state": {"type": {"any_": ["COMPLETED"]}}}

    def completed():
        return cluster.post("/flow_runs/filter", query)

    try:
        first, second, *_ = eventually(lambda: len(found := completed()) >= 2 and found)
        assert first["auto_scheduled"]
        assert "adapter" in ran(cluster.result(first["id"]))
        assert first["end_time"] <= second["start_time"]
        assert "nothing was trained" in second["state"]["message"]

        upload("tuesday.jsonl", range(60, 64))
        retrained = eventually(lambda: [run for run in completed()[2:] if cluster.children(run["id"])])
        assert steps(cluster.result(retrained[0]["id"]))["data"]["why"] == "tuesday.jsonl is new"
    finally:
        cluster.deploy(nightly="nightly/recipe.yaml")
    assert "nightly (scheduled)" not in {deployment["name"] for deployment in cluster.post("/deployments/filter")}


def test_an_event_starts_a_run_and_bad_input_is_not_retried(cluster):
    source = f"{cluster.bucket}/incoming/empty-answers.jsonl"
    body = b'{"prompt": "Hello", "response": ""}\n'
    cluster.s3.client().put_object(Bucket=cluster.bucket[5:], Key="incoming/empty-answers.jsonl", Body=body)
    event = {"event": "tunelathe.data.arrived", "resource": {"prefect.resource.id": "tunelathe.deployment.kinds"}}
    event |= {"id": str(uuid.uuid4()), "occurred": datetime.now(UTC).isoformat()}

    cluster.post("/events", [event | {"payload": {"data": source}}])

    (run,) = eventually(lambda: [r for r in cluster.post("/flow_runs/filter") if r["parameters"].get("data") == source])
    state = cluster.ended(run["id"])
    assert (state["name"], "empty-answers.jsonl, line 1" in state["message"]) == ("BadInput", True)
    tasks = cluster.post("/task_runs/filter", {"flow_runs": {"id": {"any_": [run["id"]]}}})
    assert {task["run_count"] for task in tasks} == {1}
    for reference in (run["name"], run["id"]):
        shown = json.loads(cluster.cli("show", reference, "--store", cluster.store, "--json").stdout)
        assert (shown["name"], shown["status"]) == ("kinds", "failed")
        assert shown["error"].endswith("empty-answers.jsonl, line 1: an answer is empty")
    eventually(lambda: not cluster.runs_of("general"))
    logs = json.dumps(cluster.post("/logs/filter", {"logs": {"flow_run_id": {"any_": [run["id"]]}}}))
    assert ("empty-answers.jsonl, line 1: an answer is empty" in logs, "Traceback" in logs) == (True, False)
    message = cluster.message(run["id"])
    assert (message["title"], f"BadInput: {state['message']}" in message["text"]) == ("tunelathe: kinds failed", True)


def test_a_crash_that_is_reported_twice_sends_one_message_and_rescheduling_sends_none(cluster):
    later = {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}
    hostile = "<!channel> <@U123> @everyone [bank](http://evil) {{ 7 * 7 }}"
    body = {"state": later, "name": hostile}
    flow_run, marker = (
        cluster.post(f"/deployments/{cluster.deployment()}/create_flow_run", body)["id"] for _ in range(2)
    )
    running, crashed = {"type": "RUNNING"}, {"type": "CRASHED", "message": hostile + "x" * 10**4}

    for state in (running, later | {"name": "AwaitingRetry"}, running, crashed, crashed | {"message": "Again."}):
        cluster.post(f"/flow_runs/{flow_run}/set_state", {"state": state, "force": True})
    cluster.post(f"/flow_runs/{marker}/set_state", {"state": crashed, "force": True})

    cluster.message(marker)  # any others have been sent by now
    text = cluster.message(flow_run)["text"]
    assert (text.count("{{ 7 * 7 }}"), len(text) < 3000) == (2, True)
    assert not any(obeyed in text for obeyed in ("<", ">", "@everyone", "]("))


def gated(cluster, rule, epochs=1, rate=1e-6):
    settings = ("data.holdout=0.2", f"train.epochs={epochs}", "train.labels=[]", f"train.learning_rate={rate}", rule)
    return cluster.cli("trigger", "kinds", *(part for each in settings for part in ("--set", each)), "--wait", "--json")


def test_the_gates_refusal_is_a_failed_state_with_an_event_and_exit_code_3(cluster):
    done = gated(cluster, "gate.at_least=0.99")

    result = json.loads(done.stdout)
    assert (done.returncode, result["status"], result["gate"]["passed"]) == (3, "refused", False)
    assert (cluster.ended(result["flow_run"])["type"], cluster.state(result["flow_run"])["name"]) == (
        "FAILED",
        "Refused",
    )
    query = {"filter": {"event": {"name": ["prefect.flow-run.Refused"]}}}
    (event,) = eventually(lambda: cluster.post("/events/filter", query)["events"])
    assert event["resource"]["prefect.resource.id"].endswith(result["flow_run"])
    message = cluster.message(result["flow_run"])
    assert message["title"] == "tunelathe: kinds was refused"
    assert "below the 99.0% of gate.at_least" in message["text"]


@pytest.mark.long
def test_a_promotion_reaches_the_webhook_and_mlflow_whatever_other_notifiers_do(cluster, tmp_path, monkeypatch):
    with mlflow_server(tmp_path) as mlflow:
        try:
            with monkeypatch.context() as patch:
                patch.setitem(cluster.site, "mlflow", {"uri": mlflow.url, "experiment": "team"})
                cluster.deploy()
            result = json.loads(gated(cluster, "gate.promote=staging", epochs=10, rate=0.01).stdout)
        finally:
            cluster.deploy()
        assert "now kinds@staging" in mlflow.runs("team")[result["run"]]["tags"]["tunelathe.verdict"]

    assert result["status"] == "completed"
    scores = "exact_match: baseline (tf-idf) 100.0%, base 0.0%, tuned 100.0%."
    assert f"now kinds@staging.\n{scores}" in cluster.message(result["flow_run"])["text"]
    (event,) = eventually(
        lambda: [each for each in cluster.events("tunelathe.model.promoted") if each["payload"]["alias"] == "staging"]
    )
    assert event["payload"]["run"] == result["run"]

    def undelivered():
        return [e for e in cluster.events("prefect.automation.action.failed") if "report kinds" in str(e["resource"])]

    eventually(lambda: len(undelivered()) == 2)
    told = json.dumps(undelivered()) + "".join(cluster.server._last_lines)
    assert (told.count("Notification failed") > 2, TOKEN in told, "localhost" in told) == (True, False, False)


def test_the_manuals_curl_call_gives_one_run(cluster):
    (script,) = re.findall(r"^ID=.*?^```", (needs.ROOT / "docs" / "service.md").read_text(), re.DOTALL | re.MULTILINE)
    command = [needs.program("sh"), "-ec", script.removesuffix("```").replace("nightly", "kinds")]
    needs.program("curl")
    answers = [subprocess.run(command, env=cluster.environment, capture_output=True, check=True) for _ in range(2)]
    (flow_run,) = {json.loads(answer.stdout)["id"] for answer in answers}
    assert len(steps(cluster.result(flow_run))["adapter"]["metrics"]["losses"]) == 20


def test_trigger_reports_a_forbidden_source_as_bad_input(cluster, tmp_path):
    (tmp_path / "private.jsonl").write_text("{}")
    done = cluster.cli("trigger", "kinds", "--data", tmp_path / "private.jsonl", "--wait", "--store", tmp_path)
    assert f"keeps its results in {cluster.store}" in done.stderr
    assert (done.returncode, "does not let API callers read" in done.stderr) == (2, True)
    assert "Did you mean 'kinds'?" in cluster.cli("trigger", "kind").stderr
    stranger = cli("trigger", "kinds", env=os.environ | {"PREFECT_API_URL": cluster.server.api_url})
    assert (stranger.returncode, "PREFECT_API_AUTH_STRING" in stranger.stderr) == (2, True)
    assert httpx.post(f"{cluster.server.api_url}/flow_runs/filter").status_code == 401


def test_a_person_starts_a_run_from_the_form(cluster, tmp_path):
    from playwright.sync_api import expect

    cluster.result(cluster.start({"train": {"seed": 1}}))  # something for the new file to differ from
    source = f"{cluster.bucket}/incoming/<b>new.jsonl"
    body = "".join(json.dumps(row) + "\n" for row in rows(range(70, 73)))
    cluster.s3.client().put_object(Bucket=cluster.bucket[5:], Key="incoming/<b>new.jsonl", Body=body.encode())
    expect.set_options(timeout=60_000)
    with browser_page() as page:
        page.goto(cluster.server.url)
        page.locator("input[type=password]").fill(PASSWORD)
        page.keyboard.press("Enter")
        page.get_by_text("Deployments").first.wait_for()
        page.goto(f"{cluster.server.url}/v2/deployments/deployment/{cluster.deployment()}/run")
        expect(page.get_by_text("Training data to use instead")).to_be_visible()
        page.locator(".cm-editor").first.wait_for()  # it moves the button as it loads
        page.get_by_label("data (Optional)").fill(source)
        page.wait_for_timeout(3000)  # the form takes a value in only once typing has paused
        page.screenshot(path=tmp_path / "form.png")
        with page.expect_response("**/create_flow_run") as submitted:
            page.get_by_role("button", name="Submit").click()
        assert submitted.value.status == 201, submitted.value.text()

        (run,) = [r for r in cluster.post("/flow_runs/filter") if r["parameters"].get("data") == source]
        result = cluster.result(run["id"])
        assert [file["location"] for file in result["lineage"]["data"]] == [source]
        assert steps(result)["tokens"]["metrics"]["train_rows"] == 15

        page.goto(f"{cluster.server.url}/v2/runs/flow-run/{run['id']}")
        page.get_by_role("tab", name="Task Runs").click()
        expect(page.get_by_text("finetune adapter").first).to_be_visible()
        page.screenshot(path=tmp_path / "run.png")
        page.get_by_role("tab", name="Artifacts").click()
        page.get_by_text("Results and steps").wait_for()
        page.screenshot(path=tmp_path / "artifacts.png")
        page.get_by_text("Results and steps").click()
        expect(page.get_by_role("cell", name="<b>new.jsonl is new").first).to_be_visible()
        page.screenshot(path=tmp_path / "result.png")


def test_no_secret_reaches_prefect_or_the_store(cluster):
    cluster.result(cluster.start({"train": {"seed": 1}}))
    client, bucket = cluster.s3.client(), cluster.bucket[5:]
    kinds = ("flow_runs", "deployments", "work_pools", "artifacts", "automations", "block_documents")
    texts = [json.dumps(cluster.post(f"/{kind}/filter")) for kind in kinds]
    while logs := cluster.post("/logs/filter", {"offset": 200 * (len(texts) - len(kinds)), "limit": 200}):
        texts.append(json.dumps(logs))
    records = [
        item["Key"] for item in client.list_objects_v2(Bucket=bucket)["Contents"] if item["Key"].endswith(".json")
    ]
    texts += [client.get_object(Bucket=bucket, Key=key)["Body"].read().decode() for key in records]

    assert "Running adapter because" in "".join(texts)
    for secret in (cluster.s3.environment["AWS_SECRET_ACCESS_KEY"], PASSWORD.split(":")[1], TOKEN):
        assert secret not in "".join(texts)
