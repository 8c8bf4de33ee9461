import json
import os
import shutil
from pathlib import Path

import httpx
import pytest

import tunelathe
from tests.support.projects import Project, cli, ran, rows, steps, write_jsonl
from tunelathe.data.sample import SAMPLE_ROWS
from tunelathe.files import file_sha256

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
    assert all(load["speedup"] > 0 and load["batching"] == "static" for load in engine["speed"])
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


def test_a_changed_row_reruns_tokenize_onwards(project, prefect):
    project.run()
    write_jsonl(
        project.folder / "train.jsonl", [{"prompt": "9 Is the apple", "response": "fruit"}, *rows(range(10, 26))[1:]]
    )

    result = project.run()

    assert {name: steps(result)[name]["why"] for name in ran(result)} == {
        "data": "train.jsonl changed",
        "tokens": "the data files changed",
        "adapter": "the training rows changed",
        "model": "the adapter changed",
        "tuned:quality": "the weights changed",
        "tuned:likelihood": "the weights changed",
    }


def test_moving_or_renaming_data_trains_nothing(project, prefect):
    project.run()
    (project.folder / "elsewhere").mkdir()
    moved = (project.folder / "train.jsonl").rename(project.folder / "elsewhere" / "train.jsonl")
    assert not ran(project.run({"data.train": "elsewhere/train.jsonl"}))

    moved.rename(project.folder / "renamed.jsonl")
    result = project.run({"data.train": "renamed.jsonl"})

    assert ran(result) == {"data", "tokens"}
    assert steps(result)["data"]["why"] == "train.jsonl was renamed to renamed.jsonl"


def test_until_stops_and_rerun_repeats(project, prefect):
    assert ran(project.run(until="tokenize")) == {"data", "base", "tokens"}
    assert ran(project.run(until="convert")) == {"adapter", "model"}
    assert ran(project.run(until="convert", rerun="finetune")) == {"adapter", "model"}
    changed = project.run({"train.learning_rate": 0.005}, until="finetune")
    assert steps(changed)["adapter"]["why"] == "train.learning_rate changed from 0.01 to 0.005"


def test_equal_work_gives_equal_digests(tiny_model, tmp_path, prefect):
    digests = []
    for seed in ("1", "2"):
        folder = tmp_path / f"place-{seed}"
        project = Project(folder, shutil.copytree(tiny_model, folder / "base"))
        environment = os.environ | {"PYTHONHASHSEED": seed, "TUNELATHE_HOME": str(folder / "home")}
        done = cli("run", project.recipe, "--until", "convert", "--store", folder / "store", "--json", env=environment)
        digests.append({name: (step["key"], step["outputs"]) for name, step in steps(json.loads(done.stdout)).items()})

    assert list(digests[0]) == ["data", "base", "tokens", "adapter", "model"]
    assert digests[0] == digests[1]


def test_no_held_out_rows_give_no_quality(project, prefect):
    result = project.run({"data.eval": None, "data.holdout": 0})
    assert (result["base"], result["tuned"], result["gate"]) == ({"quality": None}, {"quality": None}, None)


def test_data_and_model_on_s3(project, prefect, bucket, s3_server, tiny_model):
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
        "tokens": "failed",
    }
    assert len(list((home / "store" / "steps").iterdir())) == 2
    assert not list((home / "scratch").iterdir())
    query = {"flow_runs": {"name": {"any_": [shown["run"]]}}}
    (flow_run,) = httpx.post(f"{prefect.api_url}/flow_runs/filter", json=query).json()
    assert flow_run["state_type"] == "FAILED"
    tasks = httpx.post(f"{prefect.api_url}/task_runs/filter", json=query).json()
    assert {task["name"]: task["run_count"] for task in tasks}["tokenize tokens"] == 1
