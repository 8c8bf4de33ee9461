"""What `plan`, `data` and `run` say of the held-out rows, and that they agree."""

import pytest

from tests.support.projects import command, document, ran, rows, steps, write_jsonl
from tunelathe.data.tokens import CASES, parse_cases
from tunelathe.errors import InputError
from tunelathe.pipeline.records import find_run, trained_rows
from tunelathe.store.store import open_store


def options(*settings):
    return [f"--set={each}" for each in settings]


def planned(project, *settings, code=0):
    return document("plan", project.recipe, *options(*settings), code=code)


def tickets(count, answer=lambda n: f"queue{n % 12}", start=0):
    return [{"prompt": f"Ticket {n}", "response": answer(n)} for n in range(start, start + count)]


def held_out(result):
    cases = open_store().blobs.read_file(steps(result)["tokens"]["outputs"]["eval"], CASES)
    return {case.question for case in parse_cases(cases)}


@pytest.mark.parametrize(("setting", "needs"), [("gate={}", "The gate"), ("train.eval_steps=2", "train.eval_steps")])
@pytest.mark.parametrize("count", [80, 2100])
def test_a_recipe_stops_if_every_held_out_row_was_trained_on(project, setting, needs, count):
    write_jsonl(project.folder / "train.jsonl", tickets(count))
    (problem,) = planned(project, "data.eval=train.jsonl", setting, code=2)["problems"]
    assert problem.startswith(f"{needs} needs held-out rows, and there are none. All {count:,} ")
    assert problem.endswith("Give data.eval other rows, or remove it.")
    assert document("run", project.recipe, *options("data.eval=train.jsonl", setting), code=2)["error"] == problem


def test_without_a_gate_it_runs_and_still_knows_its_training_rows(project, local_runner):
    result = project.run({"data.eval": "train.jsonl", "train.epochs": 1})
    assert result["status"] == "completed"
    assert any("quality is not scored. All 80 " in notice for notice in result["notices"])
    store = open_store()
    assert len(list(trained_rows(store, find_run(store, result["run"])).examples("training"))) == 80
    shown = command("data", project.recipe, "--set=data.eval=train.jsonl").stdout
    assert "train.jsonl, line 1: a training row has its prompt" in shown


def test_a_name_remembers_what_it_held_out_and_a_rerun_runs_nothing(project, local_runner):
    before = set()
    for count in (240, 2400):
        write_jsonl(project.folder / "train.jsonl", tickets(count)[::-1])
        shown = document("data", project.recipe, "--set=data.eval=null")["rows"]
        result = project.run({"data.eval": None}, until="tokenize")
        assert before < held_out(result) == {row["messages"][0]["content"] for row in shown if row["held_out"]}
        assert document("data", project.recipe, "--set=data.eval=null")["rows"] == shown
        assert steps(planned(project, "data.eval=null"))["tokens"]["status"] == "cached"
        assert not ran(project.run({"data.eval": None}, until="tokenize"))
        before = held_out(result)
    assert held_out(project.run({"data.eval": None, "name": "other"}, until="tokenize")) != before


def test_a_version_remembers_past_a_run_with_other_settings(project, local_runner):
    settings = {"data.eval": None, "train.max_steps": 1}
    first = project.run(settings)
    document("promote", first["run"])
    project.run(until="tokenize")
    write_jsonl(project.folder / "train.jsonl", rows(range(10, 1000)))
    assert held_out(first) <= held_out(project.run(settings, until="tokenize"))


@pytest.mark.parametrize(
    ("count", "gate", "said"),
    [
        (7, "{}", "Only 7 different rows are held out, too few for the gate: a loss of ten points could pass"),
        (49, "{}", "It takes about 50. Add 1 "),
        (50, "{}", None),
        (50, "{strict: true}", "It takes about 96. Add 46 "),
        (96, "{strict: true}", None),
        (50, "{strict: true, margin: 0.1}", None),
        (96, "{strict: true, margin: 0}", "no number of held-out rows"),
        (7, "null", None),
    ],
)
def test_too_few_rows_are_the_first_notice(project, count, gate, said):
    write_jsonl(project.folder / "eval.jsonl", tickets(count) * 2)
    notices = planned(project, f"gate={gate}", "train.learning_rate=2")["notices"]
    assert (said or "may diverge") in notices[0]
    assert len(notices) == 1 + bool(said)


def test_a_run_has_that_notice_too_even_if_all_is_stored(project, local_runner):
    for _ in range(2):
        assert project.run({"gate": {}}, until="tokenize")["notices"][0].startswith("Only 10 different rows")


def test_too_few_rows_are_claimed_only_if_all_that_are_held_out_were_read(project):
    write_jsonl(project.folder / "train.jsonl", tickets(6000))
    assert "too few" in planned(project, "gate={}")["notices"][0]
    assert "too few" not in str(planned(project, "gate={}", "data.eval=null", "data.holdout=0.01")["notices"])


@pytest.mark.parametrize(
    ("answer", "refused"),
    [
        (lambda n: f"queue{n % 4}", []),
        (lambda n: f'{{"id": {n}}}', ["The metric macro_f1"]),
        (lambda n: f"It is {n}.", ["gate.max_label_drop", "The metric macro_f1"]),
    ],
    ids=["labels", "JSON", "text"],
)
def test_settings_that_cannot_apply_to_the_answers_are_refused(project, answer, refused):
    write_jsonl(project.folder / "train.jsonl", tickets(40, answer))
    write_jsonl(project.folder / "eval.jsonl", tickets(3, answer, start=40))
    problems = planned(project, "gate={metric: macro_f1, max_label_drop: 0.1}", code=2 if refused else 0)["problems"]
    assert [problem[:19] for problem in problems] == refused


def test_the_first_rows_do_not_decide_whether_answers_are_labels(project, local_runner):
    write_jsonl(project.folder / "eval.jsonl", tickets(3, start=5000))
    write_jsonl(project.folder / "train.jsonl", tickets(4200, lambda n: f"queue{n % 2100}"))
    assert planned(project, "gate.max_label_drop=0.1")["ok"]

    write_jsonl(project.folder / "train.jsonl", tickets(2030, lambda n: "two\nlines" if n >= 2000 else f"queue{n % 2}"))
    with pytest.raises(InputError, match=r"gate\.max_label_drop is for"):
        project.run({"gate.max_label_drop": 0.1})


def test_a_teachers_placeholders_are_not_taken_for_free_text(project, tiny_model):
    write_jsonl(project.folder / "train.jsonl", [{"prompt": f"Ticket {n}"} for n in range(40)])
    taught = f"data={{train: {{source: train.jsonl, teacher: {{model: {tiny_model}}}}}}}"
    assert planned(project, taught, "gate={metric: macro_f1, max_label_drop: 0.1}")["ok"]
