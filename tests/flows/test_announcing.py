"""What the notifiers, Prefect and MLflow hear of runs on this machine, and of aliases moved by hand."""

import json
import logging
import shutil
import sys
import time
from pathlib import Path

import httpx
import pytest
import requests
import yaml

import tunelathe
from tests.support import listeners
from tests.support.cluster import eventually
from tests.support.listeners import TOKEN
from tests.support.projects import command, document, steps, write_jsonl
from tunelathe.pipeline.records import RunRecord, find_run
from tunelathe.process import free_port
from tunelathe.report.message import failure_message
from tunelathe.report.notify import send
from tunelathe.report.tracking import track
from tunelathe.site.model import Mlflow, Site
from tunelathe.store.store import open_store

HOSTILE = "<!channel> <@U123> <at>boss</at> @everyone [bank](http://evil) {{ 7 * 7 }}"


@pytest.fixture
def hook(monkeypatch):
    with listeners.webhook() as hook:
        for name, url in {"HOOK": hook.url, "BROKEN": hook.broken, "DOWN": hook.down}.items():
            monkeypatch.setenv(name, url)
        yield hook


def site_file(folder, **settings):
    (folder / "site.yaml").write_text(yaml.safe_dump(settings))
    return folder / "site.yaml"


def events(prefect, name, count):
    query = {"filter": {"resource": {"id": [f"tunelathe.model.{name}"]}, "order": "ASC"}}

    def found():
        return httpx.post(f"{prefect.api_url}/events/filter", json=query).json()["events"]

    return eventually(lambda: len(seen := found()) >= count and seen, 60)


@pytest.mark.slow
def test_a_promotion_a_refusal_and_a_failure_reach_everyone_once(project, prefect, hook, tmp_path, home):
    with listeners.mlflow_server(tmp_path) as mlflow:
        notify = [{"url_env": "DOWN", "when": "promoted"}, {"url_env": "HOOK"}, {"url_env": "HOOK", "when": "failed"}]
        site = site_file(tmp_path, notify=notify, mlflow={"uri": mlflow.url})
        run = ("run", project.recipe, "--site", site, "--set", "name=heard", "--set")
        promoted = document(*run, "gate={}")
        again = document(*run, "gate={}")
        refused = document(*run, "gate.at_least=0.5", "--set", "train={epochs: 1, learning_rate: 1e-6}", code=3)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("tunelathe.tasks.stages.execute", lambda *_: 1 / 0)
            failed = document(*run, "train.seed=5", code=1)
        store = open_store()
        assert track(Mlflow(uri=mlflow.url), store, find_run(store, promoted["run"])) == []  # as a retried run does
        copies = mlflow.runs("heard")
        copy = copies[promoted["run"]]
        curve = mlflow.get("metrics/get-history", run_id=copy["run_id"], metric_key="train/loss")["metrics"]
        summary = json.loads(mlflow.artifact(copy, "summary.json"))

    assert [post["title"] for post in hook.posts] == [
        f"tunelathe: heard {end}" for end in ("was promoted", "was refused", "failed")
    ]
    score = promoted["tuned"]["quality"]["exact_match"]
    scores = f"exact_match: baseline (tf-idf) 100.0%, base 0.0%, tuned {score:.1%}"
    for post, result, words in zip(
        hook.posts,
        (promoted, refused, failed),
        (f"now heard@production.\n{scores}", "below the 50.0%", "ZeroDivisionError"),
        strict=True,
    ):
        assert words in post["text"]
        assert post["text"].endswith(f"{prefect.url}/v2/runs/flow-run/{result['flow_run']}")
    assert any("The notifier in DOWN did not take" in text for text in document("show", promoted["run"])["notices"])
    assert not any(TOKEN.encode() in path.read_bytes() for path in (home / "store").rglob("*.json"))

    assert {name: copy["status"] for name, copy in copies.items()} == {
        result["run"]: "FAILED" if result is failed else "FINISHED" for result in (promoted, again, refused, failed)
    }
    assert (copy["params"]["train.epochs"], copy["metrics"]["tuned/exact_match"]) == ("8", score)
    assert [point["value"] for point in curve] == steps(promoted)["adapter"]["metrics"]["losses"]
    assert summary["tuned"]["quality"] == promoted["tuned"]["quality"]
    assert copy["tags"]["tunelathe.verdict"] in Path(copy["tags"]["tunelathe.report"]).read_text()
    assert copies[refused["run"]]["tags"]["tunelathe.verdict"].startswith("Refused")

    assert [(event["event"], event["payload"]["run"]) for event in events(prefect, "heard", 2)] == [
        ("tunelathe.model.promoted", promoted["run"]),
        ("tunelathe.model.refused", refused["run"]),
    ]


def test_bad_input_sends_one_message_and_a_dead_notifier_is_named_only_by_its_variable(project, hook, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    site = site_file(tmp_path, notify=[{"url_env": name} for name in ("DOWN", "BROKEN", "UNSET", "HOOK")])
    write_jsonl(project.folder / "train.jsonl", [{"prompt": "Hello", "response": ""}])

    done = command("run", project.recipe, "--site", site)

    (post,) = hook.posts
    assert (done.returncode, post["title"]) == (2, "tunelathe: kinds failed")
    assert all("train.jsonl, line 1" in text for text in (post["text"], done.stderr))
    assert all(words in done.stderr for words in ("in DOWN did not", "in BROKEN did not", "UNSET, which is not set"))
    assert not any(part in caplog.text + done.stderr for part in (TOKEN, "localhost"))

    assert command("run", project.recipe, "--site", site, "--set", "train.epoch=1").returncode == 2
    assert len(hook.about("Did you mean 'epochs'?")) == 1


@pytest.mark.parametrize(
    "url",
    [
        "https://hooks.slack.com/services/T1/B2/c3",
        "https://prod-1.westus.logic.azure.com:443/workflows/w/triggers/manual/paths/invoke?api-version=1&sig=s",
        "https://chat.example/hooks/c3",
    ],
    ids=["slack", "teams", "plain"],
)
def test_users_text_mentions_nobody(url, monkeypatch):
    sent = []

    def answer(_session, request, **_):
        sent.append(request)
        response = requests.Response()
        response.status_code, response._content = 200, b"ok"
        return response

    monkeypatch.setattr(requests.Session, "send", answer)
    monkeypatch.setenv("HOOK", url)

    assert send(Site(notify={"url_env": "HOOK"}), failure_message("kinds", "1", HOSTILE + "x" * 10**5)) == []

    (request,) = sent
    assert request.url.startswith(url.partition("?")[0])
    assert "{{ 7 * 7 }}" in request.body
    assert not any(obeyed in request.body for obeyed in ("<", ">", "@everyone", "](", '"mention"'))
    assert len(request.body) < 4000


def test_a_site_file_holds_no_secret(tmp_path, project):
    secret = f"https://user:{TOKEN}@example.org/{TOKEN}"
    done = command(
        "run", project.recipe, "--site", site_file(tmp_path, notify=[{"url_env": secret}], mlflow={"uri": secret})
    )
    assert (done.returncode, TOKEN in done.stderr) == (2, False)
    assert all(remedy in done.stderr for remedy in ("Put the value in that variable", "MLFLOW_TRACKING_PASSWORD"))


def test_mlflow_that_is_down_or_missing_gives_a_notice_quickly(monkeypatch):
    import mlflow  # noqa: F401 - not to be timed

    settings, record = Mlflow(uri=f"http://127.0.0.1:{free_port()}"), RunRecord(run="1", name="kinds")
    start = time.monotonic()
    (notice,) = track(settings, open_store(), record)
    assert (settings.uri in notice and "Connection refused" in notice, time.monotonic() - start < 10) == (True, True)

    monkeypatch.setitem(sys.modules, "mlflow", None)
    assert "pip install mlflow-skinny" in track(settings, open_store(), record)[0]


def test_moving_an_alias_by_hand_emits_an_event(prefect, tiny_model, tmp_path, monkeypatch):
    other = shutil.copytree(tiny_model, tmp_path / "other")
    (other / "config.json").write_text(json.dumps(json.loads((other / "config.json").read_text()) | {"note": 1}))
    tunelathe.import_model(tiny_model, "moved", alias="production")
    tunelathe.import_model(other, "moved")
    for _ in range(2):  # the second changes nothing
        document("promote", "moved@2", "--why", "Faster.")
    document("rollback", "moved")

    assert [
        (event["event"], *(event["payload"][key] for key in ("version", "replaced", "why")))
        for event in events(prefect, "moved", 3)
    ] == [
        ("tunelathe.model.promoted", 1, None, "Imported."),
        ("tunelathe.model.promoted", 2, 1, "Faster."),
        ("tunelathe.model.rolled-back", 1, 2, "Rolled back by hand."),
    ]

    monkeypatch.setenv("PREFECT_API_URL", f"http://127.0.0.1:{free_port()}/api")
    moved = document("promote", "moved@2")
    assert (moved["changed"], "Cannot reach Prefect" in moved["notices"][0]) == (True, True)
