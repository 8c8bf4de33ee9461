"""What `gate: {}` does with real trainings that have gone wrong, and with those that have not."""

import pytest

from tests.support.projects import Project, command, document, rows, steps, write_jsonl
from tunelathe.evaluation.selection import select_best
from tunelathe.pipeline.format_1 import upgraded_record
from tunelathe.recipe.train import Train
from tunelathe.store.registry import read_log
from tunelathe.store.store import open_store

FULL = {"method": "full", "epochs": 12, "learning_rate": 3e-3}


@pytest.fixture
def nightly(tmp_path, tiny_model, local_runner):
    project = Project(tmp_path / "project", tiny_model, gate={})
    write_jsonl(project.folder / "eval.jsonl", rows(range(30, 42)))
    return project


def failed(result):
    return {rule["rule"]: rule["text"] for rule in result["gate"]["rules"] if not rule["passed"]}


def said(result):
    return " ".join(rule["text"] for rule in result["gate"]["rules"])


def with_rows(project, name, values):
    write_jsonl(project.folder / name, values)
    return name


def stones(numbers):
    return [{"prompt": f"{n} Is the stone", "response": "mineral"} for n in numbers]


def test_a_first_version_that_only_guesses_a_label_is_refused(nightly):
    result = nightly.run({"train.max_steps": 1, "train.learning_rate": 1e-5})
    assert (result["gate"]["outcome"], set(failed(result))) == ("refused", {"guess", "baseline"})


def test_a_first_version_that_learned_nothing_is_refused(nightly, monkeypatch):
    monkeypatch.setattr("tunelathe.data.tokenize.find_constraint", lambda *_: None)
    result = nightly.run({"train.max_steps": 1, "train.learning_rate": 1e-5})
    assert (result["gate"]["outcome"], set(failed(result))) == ("refused", {"base", "guess", "baseline", "replies_end"})
    assert "0.0% against 60.0% for always giving the commonest answer" in failed(result)["guess"]
    assert (result["baseline"]["name"], result["baseline"]["quality"]) == ("tf-idf", {"exact_match": 1})
    assert document("models") == {"models": []}

    good = nightly.run()
    assert (good["gate"]["outcome"], good["gate"]["version"]) == ("passed", 1)
    assert steps(good)["data:baseline"]["status"] == "cached"


def test_a_training_that_diverged_is_refused(nightly):
    result = nightly.run({"train": FULL | {"epochs": 2, "learning_rate": 1}})
    assert "Lower train.learning_rate from 1" in failed(result)["diverged"]


def test_a_label_that_no_training_row_has_is_refused_whether_or_not_it_is_held_out(nightly):
    with_stones = with_rows(nightly, "stones.jsonl", rows(range(30, 42)) + stones(range(30, 42)))
    assert "mineral (0 of 12 rows right)" in failed(nightly.run({"data.eval": with_stones}))["max_label_drop"]

    everything = with_rows(nightly, "all.jsonl", rows(range(10, 26)) + stones(range(10, 26)))
    assert nightly.run({"data.train": everything})["gate"]["promoted"]
    assert list(failed(nightly.run())) == ["max_label_drop"]
    assert nightly.run({"gate.max_label_drop": 1})["gate"]["promoted"]


def test_a_retrain_on_ruined_answers_is_refused_although_production_does_worse_on_them(nightly):
    def ruined(numbers):
        return [row | {"response": "mineral"} for row in rows(numbers)]

    assert nightly.run()["gate"]["promoted"]
    data = {"train": with_rows(nightly, "a.jsonl", ruined(range(10, 26)))}
    data["eval"] = with_rows(nightly, "b.jsonl", ruined(range(30, 42)))
    result = nightly.run({"data": data, "train": FULL})
    assert list(failed(result)) == ["guess"]
    assert "check today's answers, since production (version 1) does not beat it" in failed(result)["guess"]


def test_a_stray_answer_turns_off_no_rule_for_labels(nightly):
    everything = with_rows(nightly, "all.jsonl", rows(range(10, 26)) + stones(range(10, 26)))
    assert nightly.run({"data.train": everything})["gate"]["promoted"]
    stray = {"prompt": "Is the moss", "response": "plant\n(check this)"}
    result = nightly.run({"data.train": with_rows(nightly, "stray.jsonl", [*rows(range(10, 26)), stray])})
    assert ("mineral" in failed(result)["max_label_drop"], result["baseline"]["name"]) == (True, "tf-idf")


def test_a_student_far_below_its_teacher_is_refused_with_both_scores(nightly):
    nightly.run()
    prompts = with_rows(nightly, "prompts.jsonl", [{"prompt": row["prompt"]} for row in rows(range(10, 26))])
    taught = {"name": "student", "data.train": {"source": prompts, "teacher": {"model": "kinds@1"}}}
    assert "% against 100.0% for its teacher" in failed(nightly.run(taught | {"train.max_steps": 1}))["max_teacher_gap"]
    assert nightly.run(taught)["gate"]["promoted"]


def test_production_is_compared_only_on_rows_that_it_never_saw(nightly):
    def shouted(numbers):
        return [row | {"prompt": f" {row['prompt'].upper()}"} for row in rows(numbers)]

    assert nightly.run({"data.train": ["train.jsonl", with_rows(nightly, "a.jsonl", shouted(range(50, 58)))]})

    mixed = with_rows(nightly, "mixed.jsonl", shouted(range(50, 54)) + rows(range(54, 60)))
    partly = nightly.run({"data.eval": mixed, "gate.promote": None})
    assert "(version 1) on 10 rows" in said(partly)
    assert "40 rows that one of them was trained on were not counted" in said(partly)

    wholly = nightly.run({"data.eval": with_rows(nightly, "seen.jsonl", rows(range(50, 58)))})
    assert (wholly["gate"]["outcome"], wholly["status"]) == ("undecided", "refused")
    assert "Add new rows to data.eval" in wholly["gate"]["reasons"][0]


def test_what_the_version_that_it_went_on_from_saw_is_not_compared_either(nightly):
    nightly.run({"name": "first"})
    onwards = {"model": "first@1", "train.epochs": 1, "train.learning_rate": 1e-4, "benchmark.score_base": False}
    onwards |= {"data.train": with_rows(nightly, "later.jsonl", rows(range(60, 70)))}
    result = nightly.run(onwards | {"data.eval": with_rows(nightly, "old.jsonl", rows(range(20, 30)))})
    assert "commonest answer on 20 rows" in said(result)

    unjudged = nightly.run(onwards | {"name": "third", "data.eval": "train.jsonl"})
    assert (unjudged["gate"]["outcome"], "no fair comparison is left" in said(unjudged)) == ("undecided", True)


def test_a_retrain_that_gains_a_row_and_loses_none_passes_unless_the_gate_is_strict(nightly):
    few = {"train": FULL, "data.eval": with_rows(nightly, "few.jsonl", rows([31, 42]) + stones([31]))}
    assert nightly.run(few)["gate"]["promoted"]
    better = few | {"data.train": with_rows(nightly, "all.jsonl", rows(range(10, 26)) + stones(range(10, 26)))}

    strict = nightly.run(better | {"gate.strict": True})
    assert (strict["gate"]["outcome"], strict["gate"]["passed"]) == ("undecided", False)
    assert f"use `tunelathe promote {strict['run']}`" in strict["gate"]["reasons"][0]
    result = nightly.run(better)
    assert (result["gate"]["promoted"], "better on 1, and worse on 0" in said(result)) == (True, True)


def test_the_first_version_stays_the_reference_until_one_is_proven_better(nightly):
    held_out = with_rows(nightly, "stones.jsonl", rows(range(30, 42)) + stones(range(30, 38)))
    settings = {"train": FULL, "data.eval": held_out}
    nightly.run(settings)
    assert "the reference" not in said(nightly.run(settings | {"train.seed": 1}))
    assert "for the reference (version 1)" in said(nightly.run(settings | {"train.seed": 2}))
    everything = with_rows(nightly, "all.jsonl", rows(range(10, 26)) + stones(range(10, 26)))
    nightly.run(settings | {"data.train": everything})
    assert [change.reference for change in read_log(open_store(), "kinds").changes] == [None, 1, 1, None]


def test_a_rollback_lasts_against_nearly_the_same_data_and_settings(nightly):
    def is_held_back(extra_rows=(), **train):
        data = with_rows(nightly, "grown.jsonl", [*extra_rows, *rows(range(10, 26))])
        overrides = {"data.train": data, "train.seed": 1} | {f"train.{key}": value for key, value in train.items()}
        return "rolled_back" in failed(nightly.run(overrides | {"gate.at_least": 0}))

    nightly.run()
    nightly.run({"train.seed": 1})
    document("rollback", "kinds")

    assert is_held_back(rows([70])[:1])
    assert is_held_back(rows([70])[:2], learning_rate=0.0105)
    assert is_held_back(**{"lora.alpha": 17})
    assert not is_held_back(rows([70, 71]))
    assert not is_held_back(epochs=12)


def test_a_rollback_ends_when_the_rows_that_caused_it_are_gone_or_a_person_overrules_it(nightly):
    def run(*numbers):
        extra = [rows([number])[0] for number in numbers]
        return nightly.run({"data.train": with_rows(nightly, "grown.jsonl", rows(range(10, 26)) + extra)})

    run()
    assert run(70)["gate"]["version"] == 2
    document("rollback", "kinds")
    held_back = run(70, 71)
    assert list(failed(held_back)) == ["rolled_back"]
    assert run(72)["gate"]["promoted"]
    assert list(failed(run(70, 73))) == ["rolled_back"]
    assert command("promote", held_back["run"]).returncode == 0
    assert run(70, 71, 74)["gate"]["promoted"]


def test_a_rollback_outlasts_another_winner_of_the_same_search(nightly, monkeypatch):
    def searched(winner, extra_rows):
        def select(work, *others):
            return select_best(work.model_copy(update={"candidates": [work.candidates[winner]]}), *others)

        monkeypatch.setattr("tunelathe.evaluation.selection.select_best", select)
        data = with_rows(nightly, "grown.jsonl", [*extra_rows, *rows(range(10, 26))])
        return nightly.run({"data.train": data, "search": {"train.epochs": [10, 14]}})

    nightly.run()
    assert searched(0, [])["gate"]["version"] == 2
    document("rollback", "kinds")
    assert "rolled_back" in failed(searched(1, rows([70])[:1]))


def test_a_rollback_outlasts_a_change_of_the_default_rate(nightly, monkeypatch):
    usual = {"train.learning_rate": None, "train.epochs": 16}
    nightly.run()
    assert nightly.run(usual)["gate"]["version"] == 2
    document("rollback", "kinds")
    monkeypatch.setattr(Train, "_usual_rate", lambda *_: 8e-3)
    assert list(failed(nightly.run(usual))) == ["rolled_back"]


@pytest.mark.parametrize(("rate", "unset"), [(None, ["learning_rate"]), (2e-4, [])])
def test_a_record_of_the_first_release_says_whether_its_rate_was_written(rate, unset):
    train = {"objective": "sft", "method": "lora", "learning_rate": rate}
    recipe = {"train": train, "benchmark": {"metrics": []}, "gate": None}
    assert upgraded_record({"pins": {"data": {}}, "recipe": recipe, "steps": []})["unset_train_keys"] == unset


@pytest.mark.parametrize("choice", [None, "fastest"])
def test_a_broken_engine_is_refused_as_a_first_version(nightly, monkeypatch, tiny_model, choice):
    from tunelathe.backends import build

    real = build.build
    monkeypatch.setattr(
        build, "build", lambda work, inputs, context: real(work, inputs | {"model": tiny_model}, context)
    )
    result = nightly.run({"engines": [{"backend": "onnx"}], "benchmark.concurrency": [1], "gate.engine": choice})
    assert "% against 100.0% for the tuned model" in failed(result)["engine"]
