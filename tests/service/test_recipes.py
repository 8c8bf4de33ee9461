"""Whole recipes as deployments: the nightly example, and a search that learns from a teacher."""

import shutil

import pytest
import yaml

import tunelathe
from tests.support.needs import ROOT
from tests.support.projects import Project, rows, steps, write_jsonl

pytestmark = [pytest.mark.slow, pytest.mark.long, pytest.mark.xdist_group("cluster")]


def started(cluster, name):
    return cluster.post(f"/deployments/{cluster.deployment(name)}/create_flow_run")["id"]


def test_the_nightly_example_retrains_and_promotes_with_a_tiny_model_and_onnx(cluster, tiny_model, tmp_path):
    example = ROOT / "examples" / "nightly-llama"
    recipe, site = (yaml.safe_load((example / name).read_text()) for name in ("recipe.yaml", "site.yaml"))
    recipe["data"] = {split: url.replace("s3://corp-ml", cluster.bucket) for split, url in recipe["data"].items()}
    for url, numbers in ((recipe["data"]["train"] + "monday.jsonl", range(10, 26)), (recipe["data"]["eval"], [31, 42])):
        bucket, key = url.removeprefix("s3://").split("/", 1)
        cluster.s3.client().upload_file(write_jsonl(tmp_path / "rows.jsonl", rows(numbers)), bucket, key)
    recipe |= {"model": str(tiny_model), "engines": [{"backend": "onnx", "quantization": "none"}]}
    recipe["train"] = {"epochs": 8, "learning_rate": 1e-2}  # a random model needs more to learn what the gate passes
    (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    try:
        cluster.deploy(support=site["deployments"]["support"] | {"recipe": str(tmp_path / "recipe.yaml")})
        scheduled = cluster.get("/deployments/name/tunelathe-retrain/support (scheduled)")
        result = cluster.result(started(cluster, "support (scheduled)"))
    finally:
        cluster.deploy(support=str(tmp_path / "recipe.yaml"))

    assert scheduled["schedules"][0]["schedule"]["cron"] == "0 2 * * *"
    assert (steps(result)["adapter"]["pool"], result["gate"]["promoted"]) == ("gpus", True)


def test_a_teacher_answers_and_candidates_train_side_by_side_on_the_pool(cluster, tiny_model, tmp_path, local_runner):
    project = Project(tmp_path / "taught", tiny_model, benchmark={"score_base": False, "concurrency": []})
    teacher = tmp_path / "teacher"
    tunelathe.export(project.run()["run"], "model", teacher)
    write_jsonl(project.folder / "prompts.jsonl", [{"prompt": row["prompt"]} for row in rows(range(10, 26))])
    recipe = yaml.safe_load(project.recipe.read_text()) | {"search": {"train.learning_rate": [1e-6, 1e-2]}}
    recipe["data"]["train"] = {"source": "prompts.jsonl", "teacher": {"model": str(teacher), "max_new_tokens": 8}}
    project.recipe.write_text(yaml.safe_dump(recipe))
    cluster.deploy(taught=str(project.recipe))
    shutil.rmtree(teacher)

    result = cluster.result(flow_run := started(cluster, "taught"))

    assert [each["chosen"] for each in result["candidates"]] == [False, True]
    assert (result["model_labelled"]["train_rows"], steps(result)["train-1:labels"]["pool"]) == (80, "gpus")
    assert result["teacher"]["quality"]["exact_match"] == 1 and result["tuned"]["quality"]["exact_match"] >= 0.8
    first, second = (child for child in cluster.children(flow_run) if child["name"].endswith(":adapter"))
    assert max(first["start_time"], second["start_time"]) < min(first["end_time"], second["end_time"])
