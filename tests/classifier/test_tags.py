"""A classifier whose answers are tags."""

import csv
import itertools
import json

from sentence_transformers import SentenceTransformer

import tunelathe
from tests.support.projects import command, rows, write_jsonl
from tests.support.serving import stored_replies

TAGS = {"apple": "fruit", "horse": "animal", "red": "größe, farbe"}


def write_tagged(path, numbers):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["text", *TAGS.values()])
        for number, flags in itertools.product(numbers, itertools.product((0, 1), repeat=3)):
            writer.writerow([f"{number} is " + " ".join(itertools.compress(TAGS, flags)), *flags])
    return path


def test_tags_are_learned_thresholded_and_exported(project, tmp_path):
    files = {
        "train": write_tagged(tmp_path / "t.csv", range(10, 40)),
        "eval": write_tagged(tmp_path / "e.csv", [41, 52]),
    }
    data = {name: str(path) for name, path in files.items()} | {"columns": {"prompt": "text", "tags": [*TAGS.values()]}}
    result = project.run({"data": data, "train.epochs": 20, "engines": [{"backend": "onnx"}], "gate": {}})
    (engine,) = result["engines"]
    assert result["gate"]["promoted"]
    assert engine["quality"] == {"exact_match": 1, "macro_f1": 1}
    assert engine["labels"].keys() == set(TAGS.values())
    assert all(0 < each["threshold"] < 1 for each in engine["labels"].values())

    scored = stored_replies(result["run"], "onnx-int8", tmp_path)
    assert (scored["41 is "], scored["41 is apple red"]) == ("[]", '["fruit", "größe, farbe"]')
    folder = tunelathe.export(result["run"], "model", tmp_path / "export")
    tags = json.loads((folder / "classifier.json").read_text())["labels"]
    given = [list(itertools.compress(tags, row > 0)) for row in SentenceTransformer(str(folder)).encode(list(scored))]
    assert given == list(map(json.loads, scored.values()))
    assert command("report", "latest", "-o", tmp_path / "report.html").returncode == 0
    assert "<th>threshold</th>" in (tmp_path / "report.html").read_text()


def test_a_single_tag_is_learned(project):
    for name, numbers in (("train", range(10, 26)), ("eval", [31])):
        tagged = [{"text": row["prompt"], "tags": "eaten" * (row["response"] == "fruit")} for row in rows(numbers)]
        write_jsonl(project.folder / f"{name}.jsonl", tagged)
    assert project.run({"train.epochs": 20, "train.learning_rate": 5e-3})["tuned"]["quality"] == {
        "exact_match": 1,
        "macro_f1": 1,
    }
