"""Searching: which candidate wins, on which rows, and what is trained again."""

import shutil

import pytest

from tests.support.projects import command, document, ran, rows, steps, write_jsonl
from tunelathe.data.predictions import PREDICTIONS, write_rows
from tunelathe.data.tokens import CASES, parse_cases
from tunelathe.errors import InputError, TunelatheError
from tunelathe.evaluation.selection import select_best
from tunelathe.files import write_json
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import find_run
from tunelathe.recipe.load import load_recipe
from tunelathe.recipe.search import automatic, with_settings
from tunelathe.recipe.train import Train
from tunelathe.store.store import open_store
from tunelathe.work.kinds import Select
from tunelathe.work.step import CHOICE

QUICK = {"benchmark.score_base": False, "train.epochs": 4}


def trained(result):
    return {name for name in ran(result) if name.endswith("adapter")}


def test_the_best_is_shipped_a_failure_loses_and_widening_trains_only_the_new(project, local_runner, tmp_path):
    search = QUICK | {"search.train.learning_rate": [1e-6, 1e30, "1e-2"], "gate": {}}
    result = project.run(search)

    timid, diverged, sound = result["candidates"]
    assert (result["status"], result["gate"]["promoted"]) == ("completed", True)
    assert (sound["name"], sound["settings"]) == ("learning_rate=0.01", {"train.learning_rate": 0.01})
    assert [each["chosen"] for each in result["candidates"]] == [False, False, True]
    assert sound["score"] > timid["score"] and diverged["score"] is None and "finite" in diverged["error"]
    assert steps(result)["adapter"]["key"] == steps(result)["learning_rate=0.01:adapter"]["key"]
    assert [step["name"] for step in result["steps"] if step["stage"] == "convert"] == ["model"]
    assert find_run(open_store(), "latest").recipe["train"]["learning_rate"] == 0.01
    assert "learning_rate=0.01" in command("show", "latest").stdout
    command("report", "latest", "--output", tmp_path / "report.html")
    assert "<td>learning_rate=0.01</td>" in (tmp_path / "report.html").read_text()
    for name, gets_the_runs_card in ((sound["name"], True), (timid["name"], False)):
        files = document("export", "latest", f"{name}:adapter", tmp_path / name)["files"]
        assert ("tokenizer.json" in files, "README.md" in files) == (True, gets_the_runs_card)

    wider = search | {"search.train.learning_rate": [1e-6, 1e-5, 0.01]}
    plan = document("plan", project.recipe, *(f"--set={key}={value}" for key, value in wider.items()))
    assert plan["search"] == {"candidates": 3, "stored": 2, "cost": 1}
    again = project.run(wider)
    assert trained(again) == {"learning_rate=1e-05:adapter"}
    assert "model" not in ran(again)
    assert trained(project.run(wider | {"search.train.learning_rate": [0.01]}, rerun="finetune", until="finetune")) == {
        "learning_rate=0.01:adapter"
    }


def test_no_row_that_the_gate_judges_takes_part_in_the_choice(project, local_runner):
    search = QUICK | {"search.train.learning_rate": [1e-6, 1e-2], "train.keep_best": True, "train.epochs": 2}
    write_jsonl(project.folder / "eval.jsonl", judged := rows(range(30, 38)))
    first = project.run(search, until="finetune")

    store, tokens = open_store(), steps(first)["tokens"]
    chosen_by = {case.question for case in parse_cases(store.blobs.read_file(tokens["outputs"]["validation"], CASES))}
    assert (len(chosen_by), tokens["metrics"]["train_rows"]) == (8, 72)
    assert chosen_by.isdisjoint(row["prompt"] for row in judged)

    write_jsonl(project.folder / "eval.jsonl", [row | {"response": "neither"} for row in judged])
    second = project.run(search, until="finetune")
    assert ran(second) == {"data", "rows", "tokens"}
    assert steps(second)["search:choice"]["key"] == steps(first)["search:choice"]["key"]


@pytest.mark.parametrize("setting", [{"train.keep_best": True}, {"train.early_stopping": 2}])
def test_a_training_chooses_its_weights_by_validation_rows(project, local_runner, setting):
    settings = setting | {"train.epochs": 1}
    first = project.run(settings, until="finetune")
    figures = steps(first)["tokens"]["metrics"]
    assert (figures["train_rows"], figures["validation_rows"], figures["eval_rows"]) == (72, 8, 10)
    assert steps(first)["adapter"]["metrics"]["evaluations"]

    without = project.run(settings | {"data.eval": None, "data.holdout": 0}, until="finetune")
    assert steps(without)["adapter"]["key"] == steps(first)["adapter"]["key"]


def test_a_training_that_only_watches_keeps_all_its_rows(project, local_runner):
    figures = steps(project.run({"train.eval_steps": 5}, until="tokenize"))["tokens"]["metrics"]
    assert (figures["train_rows"], "validation_rows" in figures) == (80, False)


def test_models_are_searched_each_with_its_own_tokens(project, local_runner, tiny_model):
    other = shutil.copytree(tiny_model, project.folder / "other")
    template = "{% for m in messages %}{{ m.content }}{{ eos_token if m.role == 'assistant' else ' =' }}{% endfor %}"
    result = project.run(QUICK | {"search.model": [str(tiny_model), {"source": "other", "chat_template": template}]})

    winner = next(each for each in result["candidates"] if each["chosen"])
    assert [each["settings"]["model"] for each in result["candidates"]] == [str(tiny_model), str(other)]
    assert all(each["score"] is not None for each in result["candidates"])
    assert find_run(open_store(), "latest").recipe["model"]["source"] == winner["settings"]["model"]
    assert len({step["key"] for step in result["steps"] if step["role"] == "tokens"}) == 2
    assert ran(result).isdisjoint({"tokens", "adapter"})
    loser = next(each["name"] for each in result["candidates"] if not each["chosen"])
    assert "tokenizer.json" not in document("export", "latest", f"{loser}:adapter", project.folder / "out")["files"]


def test_auto_trains_on_with_the_best_probes_rate(project, local_runner):
    search = QUICK | {"search": "auto", "train.epochs": 2, "train.learning_rate": 2e-3}
    assert document("plan", project.recipe, "--set=search=auto")["search"] == {"candidates": 4, "stored": 0, "cost": 4}
    result = project.run(search)

    *probes, long = result["candidates"]
    best = max(probes, key=lambda each: (each["score"], -each["loss"]))
    assert [each["settings"]["train.learning_rate"] for each in probes] == [2e-3, 1e-3, 4e-3]
    assert long["settings"]["train.learning_rate"] == best["settings"]["train.learning_rate"]
    assert long["chosen"] and len(steps(result)["adapter"]["metrics"]["losses"]) == 6 * 9
    record = find_run(open_store(), "latest")
    laid_out = steps_of(load_recipe(project.recipe, search), Pins.model_validate(record.pins), None, record.chosen)
    assert {step.id for step in laid_out} == record.done.keys() > {CHOICE}


@pytest.mark.parametrize("objective", ["pt", "rm"])
def test_a_model_that_writes_no_replies_is_chosen_too(project, local_runner, objective):
    kinds = {
        "pt": lambda row: {"text": " ".join(row.values())},
        "rm": lambda row: {"prompt": row["prompt"], "chosen": row["response"], "rejected": "stone"},
    }
    write_jsonl(project.folder / "train.jsonl", map(kinds[objective], rows(range(10, 26))))
    settings = {"train.objective": objective, "data.eval": None, "data.holdout": 0, "data.max_length": 32}
    result = project.run(QUICK | settings | {"search.train.learning_rate": [1e-9, 1e-2]}, until="finetune")

    timid, sound = result["candidates"]
    assert (sound["chosen"], sound["score"]) == (True, 1 if objective == "rm" else None)
    assert sound["loss"] < timid["loss"]


@pytest.mark.parametrize("settings", [{}, {"epochs": 3}, {"max_steps": 30}, {"max_steps": 0.5}])
def test_auto_costs_four_trainings_but_for_rounding(settings):
    train = Train(learning_rate=1e-3, **settings)
    trials = [(with_settings(train, trial.settings).total_steps(960), trial.follows) for trial in automatic(train)]
    cost = sum(steps for steps, follows in trials if not follows) + max(steps for steps, follows in trials if follows)
    assert cost == pytest.approx(4 * train.total_steps(960), abs=3)


def test_a_tie_goes_to_the_lower_loss_and_only_shared_rows_count(tmp_path):
    inputs = {}
    for name, loss, scores in [("a", 0.3, {"x": 1, "y": 0, "z": 1}), ("b", 0.2, {"x": 0, "y": 1})]:
        (folder := tmp_path / name).mkdir()
        write_rows(folder, PREDICTIONS, ({"question": q, "scores": {"m": score}} for q, score in scores.items()))
        write_json(folder / "loss.json", {"loss": loss})
        inputs |= {f"{name}:loss": folder, f"{name}:scores": folder}
    work = Select(metric="m", candidates=["a", "b", "failed"])

    figures = select_best(work, inputs, None).metrics
    assert (figures["chosen"], figures["scores"], figures["rows"]) == ("b", {"a": 0.5, "b": 0.5}, 2)
    with pytest.raises(TunelatheError, match="Every candidate"):
        select_best(work, {}, None)


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ({"train.epoch": [1]}, "Did you mean 'train.epochs'"),
        ({"train.epochs": [1, 0]}, "train.epochs: should be greater than or equal to 1"),
        ({"train.epochs": []}, "has no values"),
        ({"train.nodes": [1, 2]}, "cannot be searched"),
        ("all", "must be `auto`"),
        ({"train.epochs": [*range(1, 7)], "train.seed": [1, 2, 3]}, "18 candidates, and the most is 16"),
        ({"model": ["./absent"]}, "absent"),
        ({"train.lora.targets": [["q_proj"], ["nowhere"]]}, "nowhere"),
    ],
)
def test_a_bad_search_is_refused_before_any_work(project, search, message):
    with pytest.raises(InputError, match=message):
        project.run({"search": search})


def test_the_site_sets_the_most_candidates(project, tmp_path):
    (site := tmp_path / "site.yaml").write_text("max_candidates: 3")
    problems = document("plan", project.recipe, "--set=search=auto", "--site", site, code=2)["problems"]
    assert "4 candidates, and the most is 3" in problems[0]
