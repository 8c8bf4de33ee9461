import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import tunelathe
from tests.support.cluster import eventually
from tests.support.needs import ROOT
from tests.support.projects import Project, cli, command, document, ran, rows, steps, write_jsonl
from tunelathe.files import file_sha256
from tunelathe.planning.preview import SAMPLE_ROWS

ONNX = {"engines": [{"backend": "onnx", "quantization": "int8"}], "benchmark.concurrency": [1, 2]}


def test_data_in_and_a_measured_engine_out(project, prefect, store_url, tiny_model, tmp_path):
    result = project.run(ONNX, store=store_url)

    assert result["status"] == "completed"
    assert result["base"]["quality"] == {"exact_match": 0}
    assert result["tuned"]["quality"]["exact_match"] >= 0.9
    (engine,) = result["engines"]
    assert engine["quality"]["exact_match"] >= 0.9
    assert engine["fidelity"]["top1"] >= 0.9
    assert 0 < engine["fidelity"]["kl"] < 0.05
    assert [figures["concurrency"] for figures in engine["speed"]] == [1, 2]
    assert all(
        0 < figures[name]["p50"] <= figures[name]["p99"]
        for figures in engine["speed"]
        for name in ("ttft_ms", "tpot_ms")
    )
    assert all(load["speedup"] > 0 and load["batching"] == "continuous" for load in engine["speed"])
    assert result["tuned"]["loss"] < result["base"]["loss"]
    assert (engine["stopped"], engine["rows"]) == (1, 10)
    low, high = engine["intervals"]["exact_match"]
    assert low <= engine["quality"]["exact_match"] <= high
    training = steps(result)["adapter"]["metrics"]
    assert len(training["losses"]) == 80
    assert training["computed_tokens"] < training["tokens"]
    for name in ("model", "onnx-int8"):
        folder = tunelathe.export(result["run"], name, tmp_path / name, store=store_url)
        assert file_sha256(folder / "tokenizer.json") == file_sha256(tiny_model / "tokenizer.json")
    assert file_sha256(tmp_path / "onnx-int8" / "model.onnx") == file_sha256(Path(engine["path"], "model.onnx"))

    wider = project.run(ONNX | {"benchmark.concurrency": [3]}, store=store_url)
    assert ran(wider) == {"onnx-int8:speed", "tuned:speed"}
    assert steps(wider)["onnx-int8:speed"]["why"] == "benchmark.concurrency changed from [1, 2] to [3]"


def test_a_finished_run_repeats_without_prefect(project, prefect, monkeypatch):
    first = project.run()
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:1/api")

    again = project.run()

    assert not ran(again)
    assert again["tuned"] == first["tuned"]
    assert again["run"] != first["run"]


def test_a_changed_row_reruns_tokenize_onwards(project, local_runner):
    project.run()
    write_jsonl(
        project.folder / "train.jsonl", [{"prompt": "9 Is the apple", "response": "fruit"}, *rows(range(10, 26))[1:]]
    )

    result = project.run()

    assert {name: steps(result)[name]["why"] for name in ran(result)} == {
        "data": "train.jsonl changed",
        "rows": "the data files changed",
        "tokens": "the rows changed",
        "adapter": "the training rows changed",
        "model": "the adapter changed",
        "tuned:replies": "the weights changed",
        "tuned:quality": "the weights changed; the replies changed",
        "tuned:likelihood": "the weights changed",
        "data:baseline": "the rows changed",
        "data:review": "the rows changed",
    }


def test_moving_or_renaming_data_trains_nothing(project, local_runner):
    project.run()
    (project.folder / "elsewhere").mkdir()
    moved = (project.folder / "train.jsonl").rename(project.folder / "elsewhere" / "train.jsonl")
    assert not ran(project.run({"data.train": "elsewhere/train.jsonl"}))

    moved.rename(project.folder / "renamed.jsonl")
    result = project.run({"data.train": "renamed.jsonl"})

    assert ran(result) == {"data", "rows", "tokens", "data:baseline", "data:review"}
    assert steps(result)["data"]["why"] == "train.jsonl was renamed to renamed.jsonl"


def test_until_stops_and_rerun_repeats(project, local_runner):
    assert ran(project.run(until="tokenize")) == {"data", "base", "rows", "tokens"}
    assert ran(project.run(until="convert")) == {"adapter", "model"}
    assert ran(project.run(until="convert", rerun="finetune")) == {"adapter", "model"}
    changed = project.run({"train.learning_rate": 0.005}, until="finetune")
    assert steps(changed)["adapter"]["why"] == "train.learning_rate changed from 0.01 to 0.005"


@pytest.mark.slow
def test_equal_work_gives_equal_digests(tiny_model, tmp_path):
    script = "from tests.support.projects import main, running_locally\nwith running_locally(): main.main()"
    digests = []
    for seed in ("1", "2"):
        folder = tmp_path / f"place-{seed}"
        project = Project(folder, shutil.copytree(tiny_model, folder / "base"))
        environment = os.environ | {"PYTHONHASHSEED": seed, "TUNELATHE_HOME": str(folder / "home")}
        arguments = ["run", project.recipe, "--until", "convert", "--store", folder / "store", "--json"]
        done = subprocess.run(
            [sys.executable, "-c", script, *arguments], env=environment, capture_output=True, check=True, cwd=ROOT
        )
        digests.append({name: (step["key"], step["outputs"]) for name, step in steps(json.loads(done.stdout)).items()})

    assert list(digests[0]) == ["data", "base", "rows", "tokens", "adapter", "model"]
    assert digests[0] == digests[1]


def test_no_held_out_rows_give_no_quality(project, local_runner):
    result = project.run({"data.eval": None, "data.holdout": 0})
    assert (result["base"], result["tuned"], result["gate"]) == ({"quality": None}, {"quality": None}, None)


def test_data_and_model_on_s3(project, local_runner, bucket, s3_server, tiny_model):
    name = bucket.removeprefix("s3://")
    for path in tiny_model.iterdir():
        s3_server.client().upload_file(str(path), name, f"base/{path.name}")
    s3_server.client().upload_file(str(project.folder / "train.jsonl"), name, "rows/train.jsonl")
    local = project.run(until="finetune")

    remote = project.run({"model": f"{bucket}/base", "data.train": f"{bucket}/rows/"}, until="finetune")

    assert ran(remote) == {"data", "base"}
    assert steps(remote)["adapter"]["key"] == steps(local)["adapter"]["key"]


def test_bad_rows_fail_the_step_once_and_commit_nothing_of_it(project, prefect, home):
    beyond_the_sample = [*rows(range(SAMPLE_ROWS // 5)), *[{"prompt": "Hello", "response": ""}] * 300]
    write_jsonl(project.folder / "train.jsonl", beyond_the_sample)

    with pytest.raises(tunelathe.InputError, match=r"train\.jsonl, line 2001"):
        project.run()

    shown = json.loads(cli("show", "latest", "--json").stdout)
    assert shown["status"] == "failed"
    assert {name: step["status"] for name, step in steps(shown).items()} == {
        "data": "ran",
        "base": "ran",
        "rows": "ran",
        "tokens": "failed",
    }
    assert len(list((home / "store" / "steps").iterdir())) == 3
    assert not list((home / "scratch").iterdir())
    query = {"flow_runs": {"name": {"any_": [shown["run"]]}}}
    (flow_run,) = httpx.post(f"{prefect.api_url}/flow_runs/filter", json=query).json()
    assert flow_run["state_type"] == "FAILED"
    tasks = httpx.post(f"{prefect.api_url}/task_runs/filter", json=query).json()
    assert {task["name"]: task["run_count"] for task in tasks}["tokenize tokens"] == 1


def test_a_new_metric_generates_nothing(project, local_runner):
    project.run()
    result = project.run({"benchmark.metrics": ["exact_match", "chrf"]})
    assert ran(result) == {"base:quality", "tuned:quality", "data:baseline"}
    assert result["tuned"]["quality"]["chrf"] > 0.9


def test_a_run_that_is_refused_for_bad_input_is_listed_but_is_not_the_latest(project, local_runner, tmp_path):
    good = project.run(until="fetch")
    write_jsonl(project.folder / "train.jsonl", [{"prompt": "Hello", "response": ""}])
    assert command("run", project.recipe).returncode == 2

    refused, _ = document("runs")["runs"]
    assert (refused["status"], "train.jsonl, line 1" in refused["error"]) == ("failed", True)
    assert "train.jsonl, line 1" in command("show", refused["run"]).stdout
    assert "train.jsonl, line 1" in Path(document("report", refused["run"], "-o", tmp_path)["path"]).read_text()
    assert "ended before it had a tuned model" in command("chat", refused["run"], "-p", "Hello").stderr
    assert document("show", "latest")["run"] == good["run"]
    assert document("gc", "--keep", "1")["items"] == []


def test_what_a_user_sees_of_a_run(project, prefect):
    done = command("run", project.recipe, "--set", "engines=[{backend: onnx}]", "--set", "gate={}", "--json")
    result = json.loads(done.stdout)
    ours = {"flow_runs": {"id": {"any_": [result["flow_run"]]}}}

    def found(kind, query=ours):
        return httpx.post(f"{prefect.api_url}/{kind}/filter", json=query).json()

    eventually(lambda: len(found("task_runs")) == len(result["steps"]))
    names = {task["id"]: task["name"].split()[-1] for task in found("task_runs")}
    edges = {
        names[task["id"]]: {names[each["id"]] for inputs in task["task_inputs"].values() for each in inputs}
        for task in found("task_runs")
    }
    expected = {"tokens": {"rows", "base"}, "adapter": {"base", "tokens"}, "onnx-int8": {"model", "tokens"}}
    assert edges | expected == edges
    assert edges["onnx-int8:fidelity"] == {"tokens", "model", "onnx-int8"}
    assert edges["promote"] == {
        "base:quality",
        "data:baseline",
        "tuned:quality",
        "onnx-int8:quality",
        "onnx-int8:speed",
    }

    logs = "\n".join(log["message"] for log in found("logs", {"logs": {"flow_run_id": ours["flow_runs"]["id"]}}))
    assert all(len(re.findall(r"step \d+/80, loss \d", text)) >= 10 for text in (logs, done.stderr))
    builder = document("show", result["flow_run"], "--log", "onnx-int8")["log"]
    assert (len(builder) > 10, builder[0] in logs, len(logs.splitlines()) < 100) == (True, False, True)

    count = f"{len(result['steps'])} of {len(result['steps'])}"
    assert (count in command("runs").stdout, f"Ran {count} steps" in logs) == (True, True)
    (page,) = (artifact["data"] for artifact in found("artifacts") if artifact["key"] == "result")
    assert f"reports/{result['run']}.html" in page
    assert document("gc")["items"] == []
