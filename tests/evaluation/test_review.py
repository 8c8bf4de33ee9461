"""`review`: the training rows that are likeliest to be mislabelled."""

import csv
import json

import pytest

import tunelathe
from tests.support.models import save_tiny_encoder
from tests.support.projects import command, document, rows, write_jsonl
from tunelathe.errors import InputError

QUICK = {"train.epochs": 1, "benchmark.score_base": False}
FORMULA = '=HYPERLINK("x") <b>Is the plum'


@pytest.mark.parametrize("kind", ["generator", "classifier"])
def test_changed_labels_come_first_with_their_places(project, local_runner, tmp_path, kind):
    values = rows(range(10, 50))
    values[7]["response"] = "animal"
    values[104]["response"] = "fruit"
    values.append({"prompt": FORMULA, "response": "friut"})
    write_jsonl(project.folder / "train.jsonl", values)
    write_jsonl(project.folder / "eval.jsonl", [{"prompt": "61 Is the pear", "response": "animal"}])
    model = {"model": str(save_tiny_encoder(tmp_path / "encoder")), "train.method": "frozen"}
    run = project.run(QUICK | (model if kind == "classifier" else {}))["run"]

    written = document("review", run, "--output", tmp_path / "out.jsonl")
    found = list(map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines()))
    assert (written["reviewed_rows"], written["rows"]) == (201, len(found))
    assert (found[0]["line"], found[0]["answer"]) == (201, "friut")
    assert sorted(found[1:3], key=lambda row: row["line"]) == [
        {"prompt": "11 Is the plum", "answer": "animal", "suggested": "fruit", "file": "train.jsonl", "line": 8},
        {"prompt": "30 Is the tiger", "answer": "fruit", "suggested": "animal", "file": "train.jsonl", "line": 105},
    ]

    tunelathe.review("latest", tmp_path / "out.csv")
    with (tmp_path / "out.csv").open() as file:
        assert next(csv.DictReader(file))["prompt"] == f"'{FORMULA}"
    tunelathe.review("latest", tmp_path / "out.json")
    assert json.loads((tmp_path / "out.json").read_text()) == found

    assert command("report", run, "-o", tmp_path / "report.html").returncode == 0
    section = (tmp_path / "report.html").read_text().partition('<section id="review">')[2]
    assert "train.jsonl, line 105" in section and "&lt;b&gt;Is the plum" in section


def test_a_missing_tag_is_suggested(project, local_runner, tmp_path):
    values = [row | {"response": [row["response"], row["prompt"].split()[-1]]} for row in rows(range(10, 50))]
    values[3]["response"] = ["horse"]
    for name, some in (("train", values[:-5]), ("eval", values[-5:])):
        write_jsonl(project.folder / f"{name}.jsonl", some)
    tunelathe.review(project.run(QUICK)["run"], tmp_path / "out.jsonl")
    first = json.loads((tmp_path / "out.jsonl").read_text().splitlines()[0])
    assert (first["line"], first["answer"], first["suggested"]) == (4, '["horse"]', '["animal", "horse"]')


def test_a_run_without_labels_or_without_the_step_says_so(project, local_runner, tmp_path):
    with pytest.raises(InputError, match="Run its recipe again"):
        tunelathe.review(project.run(until="tokenize")["run"], tmp_path / "out.csv")
    write_jsonl(project.folder / "train.jsonl", [{"prompt": f"{n}", "response": f"It is {n}."} for n in range(9)])
    with pytest.raises(InputError, match="neither labels nor tags"):
        tunelathe.review(project.run(QUICK)["run"], tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()
