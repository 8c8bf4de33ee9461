"""A classifier with an error budget, from its recipe to its replies."""

import csv

import pytest

import tunelathe
from tests.support.projects import command, document, ran, rows, steps, write_jsonl
from tunelathe.errors import InputError

DEFER = {"defer.max_error": 0.3, "gate": {"min_coverage": 0.5}, "engines": [{"backend": "onnx"}]}


def test_the_threshold_is_certified_kept_and_applied(project, tmp_path):
    noisy = [{"prompt": f"{n} query", "response": ("fruit", "animal")[n % 2]} for n in range(50, 80)]
    write_jsonl(project.folder / "calibration.jsonl", rows(range(50, 54)) + noisy + rows([10, 31]))

    result = project.run(DEFER | {"defer.max_error": 0.08, "defer.data": str(project.folder / "calibration.jsonl")})

    found = result["engines"][0]["defer"]
    assert found["calibration_rows"] == 50  # without the prompts that are trained on or held out
    assert (found["coverage"], found["error"], result["gate"]["promoted"]) == (1, 0, True)
    with tunelathe.load_engine("kinds@production") as engine:
        known, unlike = (engine.chat(text) for text in ("42 Is the pear", "61 query"))
    assert (known.deferred, unlike.deferred) == (False, True)
    assert unlike.confidence < found["threshold"] < known.confidence
    asked = write_jsonl(tmp_path / "asked.jsonl", [{"prompt": "42 Is the pear"}, {"prompt": "61 query"}])
    tunelathe.predict("kinds@production", asked, tmp_path / "out.csv")
    written = list(csv.DictReader((tmp_path / "out.csv").open()))
    assert [row["deferred"].lower() for row in written] == ["false", "true"]
    assert float(written[0]["confidence"]) == pytest.approx(known.confidence, abs=1e-4)
    assert "so it is deferred" in command("chat", "kinds@production", "--prompt", "61 query").stderr
    command("report", "latest", "--output", tmp_path / "report.html")
    assert "Error against coverage" in (tmp_path / "report.html").read_text()


def test_another_budget_trains_nothing_and_is_a_version_of_its_own(project):
    write_jsonl(project.folder / "calibration.jsonl", rows(range(50, 54)))
    settings = DEFER | {"defer.data": str(project.folder / "calibration.jsonl")}
    project.run(settings)

    looser = project.run(settings | {"defer.max_error": 0.4})
    stricter = project.run(settings | {"defer.max_error": 0.01})

    assert ran(looser) == {"tuned:certify", "onnx-int8:certify", "gate"}
    assert (looser["gate"]["version"], looser["gate"]["promoted"]) == (2, True)
    assert stricter["engines"][0]["defer"]["threshold"] is None
    assert "is 0.0%, below the 50.0% of gate.min_coverage" in stricter["gate"]["reasons"][0]


def test_calibration_rows_are_split_off_and_never_learned(project):
    settings = {"defer.max_error": 0.3, "train.epochs": 1, "train.batch_size": 1, "train.method": "full"}
    result = steps(project.run(settings))
    assert result["tuned:certify"]["metrics"]["defer"]["calibration_rows"] == 16
    assert len(result["adapter"]["metrics"]["losses"]) == 80 - 16 + 2


@pytest.mark.parametrize(("own_rows", "said"), [(False, "With 16 calibration"), (True, "With 10 calibration")])
def test_plan_says_how_many_rows_would_do(project, own_rows, said):
    file = write_jsonl(project.folder / "calibration.jsonl", rows([50, 51]))
    plan = document(
        "plan", project.recipe, "--set", "defer.max_error=0.02", *("--set", f"defer.data={file}") * own_rows
    )
    assert any(said in notice and "at least 149" in notice for notice in plan["notices"])


def test_coverage_needs_a_budget(project):
    with pytest.raises(InputError, match=r"Set defer\.max_error"):
        project.run({"gate.min_coverage": 0.5})
