"""Cancel, Pause, Resume, Delete and Retry, pressed in a browser under `up` while a run is training."""

import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import eventually
from tests.support.projects import ran, rows, steps, write_jsonl
from tests.support.ui import browser_page, press, running_up

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("up")]
HERE, POOL = [], ["gpu"]
FOR_EVER = 99_999
_seeds = itertools.count(1)


@pytest.fixture(scope="module")
def service(tmp_path_factory, tiny_model):
    with running_up(tmp_path_factory.mktemp("up"), tiny_model) as service:
        yield service


@pytest.fixture
def choose(service):
    with browser_page() as page:
        yield lambda button, flow_run: press(page, service.url, flow_run, button)


def start_training(service, labels, epochs):
    """A run under a name of its own, so that it would be its first version."""
    seed = next(_seeds)
    train = {"seed": seed, "epochs": epochs, "labels": labels}
    flow_run = service.start({"name": f"model{seed}", "train": train, "benchmark": {"labels": []}})
    service.training(flow_run)
    return flow_run, f"model{seed}"


def until_it_trains_again(service, flow_run):
    before = service.artifacts(flow_run)["training"]
    lines = len(service.logs(flow_run))
    service.until(flow_run, "Running")
    eventually(lambda: any("loss" in log["message"] for log in service.logs(flow_run)[lines:]))
    assert service.artifacts(flow_run)["training"] >= before


def versions(service, name):
    return [len(model["versions"]) for model in service.document("models")["models"] if model["name"] == name]


@pytest.mark.parametrize("labels", [HERE, POOL], ids=["here", "on a pool"])
def test_pause_stops_it_resume_continues_it_once_and_retry_then_does_nothing(service, choose, labels, tiny_model):
    flow_run, name = start_training(service, labels, epochs=150)

    choose("Pause", flow_run)
    service.until_idle()
    assert (service.state(flow_run)["name"], versions(service, name)) == ("Suspended", [])
    assert service.document("show", flow_run)["status"] == "interrupted"

    choose("Resume", flow_run)
    assert service.ended(flow_run)["name"] == "Completed"
    result = service.document("show", flow_run)
    assert 0 < steps(result)["adapter"]["metrics"]["resumed_from_step"] < 1500
    trainings = [child["state_name"] for child in service.children(flow_run) if "finetune" in child["name"]]
    assert trainings == (["Cancelled", "Completed"] if labels else [])
    assert service.message(flow_run)["title"] == f"tunelathe: {name} was promoted"

    service.until_idle()
    assert service.document("import", tiny_model, f"{name}@production")["version"] == 2
    choose("Retry", flow_run)
    said = service.ended(flow_run)["message"]
    assert ("Nothing was done" in said, f"{name}@production is now version 2" in said) == (True, True)
    service.until_idle()
    assert (versions(service, name), len(service.hook.about(flow_run))) == ([2], 1)
    shown = [name for name in service.state_names(flow_run) if name not in ("Pending", "Submitting", "Running", "Late")]
    assert shown == ["Scheduled", "Suspended", "Resuming", "Completed", "AwaitingRetry", "Completed"]


@pytest.mark.parametrize("labels", [HERE, POOL], ids=["here", "on a pool"])
def test_cancel_is_no_crash_retry_trains_on_and_delete_stops_it(service, choose, labels):
    flow_run, name = start_training(service, labels, FOR_EVER)

    choose("Cancel", flow_run)
    service.until(flow_run, "Cancelled")
    service.until_idle()
    for each in (flow_run, *(child["id"] for child in service.children(flow_run))):
        assert service.state_names(each)[-1] == "Cancelled"
        assert "Crashed" not in service.state_names(each)
    assert any("was cancelled" in log["message"] for log in service.logs(flow_run))

    with contextlib.suppress(AssertionError):  # Prefect's runner may mark it again, which would undo a Retry
        eventually(lambda: "cancelled successfully" in service.state(flow_run)["message"], 15)
    choose("Retry", flow_run)
    until_it_trains_again(service, flow_run)
    children = [child["id"] for child in service.children(flow_run)]

    choose("Delete", flow_run)
    service.until_idle()
    assert [service.state(child)["name"] for child in children] == ["Cancelled"] * (2 if labels else 0)
    assert service.document("show", flow_run)["status"] == "cancelled"
    assert (versions(service, name), service.hook.about(flow_run)) == ([], [])


@pytest.mark.long
@pytest.mark.parametrize("last", ["Cancel", "Delete"])
def test_a_child_is_paused_and_resumed_and_ending_it_cancels_its_parent(service, choose, last):
    flow_run, name = start_training(service, POOL, FOR_EVER)
    (child,) = (each["id"] for each in service.children(flow_run))
    both = len(service.run_processes())

    choose("Pause", child)
    eventually(lambda: len(service.run_processes()) <= both / 2)
    assert [service.state(each)["name"] for each in (flow_run, child)] == ["Running", "Suspended"]
    lines = len(service.logs(child))
    choose("Resume", child)
    eventually(lambda: any("loss" in log["message"] for log in service.logs(child)[lines:]))

    choose(last, child)
    assert service.ended(flow_run)["name"] == "Cancelled"
    service.until_idle()
    assert (versions(service, name), service.hook.about(flow_run)) == ([], [])


def test_the_forms_data_may_be_a_file_beside_the_recipe_and_a_refusal_stands_out(service):
    write_jsonl(service.project.folder / "few.jsonl", rows([7]))
    refused = service.start({"name": "weak", "train": {"max_steps": 1, "labels": []}}, data="few.jsonl")
    missing, outside = (service.start(data=path) for path in ("absent.jsonl", "/etc/hostname"))

    assert service.ended(refused)["name"] == "Refused"
    assert service.document("show", refused)["lineage"]["data"][0]["location"].endswith("project/few.jsonl")
    assert "absent.jsonl" in service.ended(missing)["message"]
    assert f"allow.sources in {service.project.folder.parent / 'site.yaml'}" in service.ended(outside)["message"]
    service.until_idle()
    tasks = service.post("/task_runs/filter", {"flow_runs": {"id": {"any_": [refused]}}})
    assert {task["name"] for task in tasks if task["state_type"] == "FAILED"} == {"gate and promote"}
    warnings = [log["message"] for log in service.logs(refused) if log["level"] == 30]
    assert all(words in warnings[-1] for words in ("It scores 0.0% exact_match", "Refused", "The report is at"))
    assert any(log["message"] == "Running adapter because: first run" for log in service.logs(refused))


def test_the_server_waits_for_its_database_where_it_answered_503(service):
    later = {"state": {"type": "SCHEDULED", "state_details": {"scheduled_time": "2100-01-01T00:00:00Z"}}}
    address = f"/deployments/{service.deployment()}/create_flow_run"

    def create_and_delete(_):
        return service.http.delete(f"/flow_runs/{service.post(address, later)['id']}").status_code

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(create_and_delete, range(36))) == {204}


@pytest.mark.long
def test_a_tick_trains_on_rows_added_to_a_local_file_and_the_next_trains_nothing(tmp_path, tiny_model):
    with running_up(tmp_path, tiny_model, cron="* * * * * */10") as service:
        query = {"flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}, "parent_task_run_id": {"is_null_": True}}}

        def ticks():
            return service.post("/flow_runs/filter", query | {"sort": "START_TIME_ASC"})

        def trained():
            return [tick["id"] for tick in ticks() if "nothing was trained" not in tick["state"]["message"]]

        eventually(lambda: len(ticks()) >= 2)
        assert trained() == [ticks()[0]["id"]]
        write_jsonl(service.project.folder / "train.jsonl", rows(range(10, 27)))
        _, second = eventually(lambda: len(trained()) == 2 and trained())

        result = service.document("show", second)
        assert ("adapter" in ran(result), steps(result)["tokens"]["metrics"]["train_rows"]) == (True, 85)
