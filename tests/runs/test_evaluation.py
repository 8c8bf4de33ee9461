"""`evaluate` and `compare` on what runs have made."""

import json

import pytest
import yaml

import tunelathe
from tests.support import needs
from tests.support.endpoint import endpoint
from tests.support.projects import KINDS, Project, command, document, ran, rows, running_locally, write_jsonl
from tests.support.services import llama_server
from tunelathe.errors import InputError

SYSTEM = "Name the kind."


@pytest.fixture(scope="module")
def made(tmp_path_factory, tiny_model):
    """A promoted GGUF engine that has learnt the kinds, and then a run that has not."""
    folder = tmp_path_factory.mktemp("evaluation")
    data = {"train": "train.jsonl", "eval": "eval.jsonl", "system": SYSTEM}
    project = Project(folder, tiny_model, data=data, benchmark={"concurrency": []})
    project.store = folder / "store"
    needs.program("llama-server")
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        project.good = project.run({"engines": [{"backend": "gguf"}], "gate": {}}, store=project.store)
        project.bad = project.run({"train": {"epochs": 1, "learning_rate": 1e-6}}, store=project.store)
    return project


@pytest.fixture(autouse=True)
def _in_the_project(made, monkeypatch):
    monkeypatch.chdir(made.folder)
    monkeypatch.setenv("TUNELATHE_STORE", str(made.store))


def test_an_engine_its_base_model_and_a_llama_server_share_a_table(made, tiny_model, tmp_path):
    new = tmp_path / "new.csv"
    new.write_text("question,answer\n" + "".join(f"{n} Is the {k},{v}\n" for n in (11, 12) for k, v in KINDS.items()))
    (gguf,) = tunelathe.export("kinds@production", "gguf-q8_0", tmp_path / "engine").glob("*.gguf")
    with llama_server(gguf) as url:
        (site := tmp_path / "site.yaml").write_text(
            yaml.safe_dump({"endpoints": {"local": {"url": url, "model": "x"}}})
        )
        arguments = ("evaluate", "kinds@production", tiny_model, "endpoint:local", "--data", new, "--site", site)
        shown = command(*arguments)

    more = document(*arguments, "--metric", "exact_match", "--metric", "chrf")
    engine, base, served = (each["quality"] for each in more["results"])
    assert engine == served == {"exact_match": 1, "chrf": 1} and base["exact_match"] == 0
    assert {name.rpartition(":")[2] for name in ran(more)} == {"quality"}
    lines = [line.split()[:2] for line in shown.stdout.splitlines()]
    assert all(
        row in lines
        for row in (["kinds@production", "100.0%"], [str(tiny_model), "0.0%"], ["endpoint:local", "100.0%"])
    )


def test_without_data_a_runs_own_replies_serve(made):
    run = made.good["run"]
    result = tunelathe.evaluate([run, f"{run}/model", f"{run}/base"])
    expected = [made.good["engines"][0], made.good["tuned"], made.good["base"]]
    assert [each["quality"] for each in result["results"]] == [each["quality"] for each in expected]
    assert not {name for name in ran(result) if name.endswith("replies")}
    assert not [each for each in document("runs")["runs"] if each["name"] != "kinds"]


def test_a_model_that_was_not_trained_here_gets_the_versions_system_prompt(tmp_path):
    with endpoint(lambda body: "fruit") as big:
        (site := tmp_path / "site.yaml").write_text(
            yaml.safe_dump({"endpoints": {"big": {"url": big.url, "model": "x"}}})
        )
        file = write_jsonl(tmp_path / "rows.jsonl", [{"prompt": "3 Is the pear", "response": "fruit"}])
        for data in (None, file):
            tunelathe.evaluate(["endpoint:big", "kinds@production"], data, site=site)
        with pytest.raises(InputError, match="Give a file with --data"):
            tunelathe.evaluate("endpoint:big", site=site)
    assert [body["messages"][0] for body in big.bodies] == [{"role": "system", "content": SYSTEM}] * 11


def test_compare_says_what_changed(made):
    before, after = made.bad["run"], f"{made.good['run']}/model"
    result = tunelathe.compare(before, after)
    assert result["changes"] == [
        {"key": "train.epochs", "before": 1, "after": 8},
        {"key": "train.learning_rate", "before": 1e-6, "after": 1e-2},
    ]
    figures = result["quality"]["exact_match"]
    assert (figures["before"], figures["after"]) == (
        0.5,
        made.good["tuned"]["quality"]["exact_match"],
    )  # a guess, and all
    assert 0 < figures["interval"][0] < 0.5 and len(result["rows"]) == 10 * (figures["after"] - 0.5)
    shown = command("compare", before, after).stdout
    assert "train.epochs" in shown and result["rows"][0]["question"] in shown

    same = tunelathe.compare(before, before)
    assert (same["changes"], same["rows"]) == ([], [])


def test_compare_explains_a_change_of_data(made, local_runner, tmp_path):
    kept = [row | {"response": "stone"} if "plum" in row["prompt"] else row for row in rows(range(11, 26))]
    train = write_jsonl(tmp_path / "new.jsonl", [*kept, *rows([31, 77, 78])])
    held_out = write_jsonl(tmp_path / "held.jsonl", rows([10, 42]))
    files = {"data.train": str(train), "data.eval": str(held_out)}
    before, after = (
        f"{made.good['run']}/model",
        made.run(files | {"train.epochs": 1, "train.learning_rate": 1e-6})["run"],
    )

    result = tunelathe.compare(before, after)
    shown = command("compare", before, after).stdout

    data = result["data"]  # 10 and 31 only changed their jobs
    assert (data["added"], data["removed"], data["relabelled"]) == (10, 0, 15)
    assert data["relabellings"] == [{"before": "fruit", "after": "stone", "rows": 15}]
    assert [result[key] for key in ("learned_rows", "compared_rows", "worse_rows", "better_rows")] == [5, 5, 4, 0]
    assert result["quality"]["exact_match"]["rows"] == 5
    assert [(row["file"], row["line"]) for row in result["rows"]] == [("held.jsonl", line) for line in range(6, 10)]
    assert [(each["name"], each["before"], each["after"]) for each in result["labels"]] == [
        ("fruit", 1, 0),
        ("animal", 1, 0.5),
    ]
    assert "new.jsonl, line 3: 11 Is the plum" in shown and "fruit → stone, on 15 rows" in shown
    hashes = [each["after"] for each in result["changes"] if each["key"].startswith("data.files.") and each["after"]]
    assert hashes and not any(each[:20] in shown for each in hashes)


def test_rows_that_were_trained_on_are_told(made, tmp_path):
    run = made.good["run"]
    shouted = [row | {"prompt": row["prompt"].upper()} for row in rows([10])]
    mixed = write_jsonl(tmp_path / "mixed.jsonl", [*shouted, *rows([90, 91])])

    (notice,) = tunelathe.evaluate([f"{run}/model", f"{run}/base"], mixed)["notices"]
    compared = tunelathe.compare(f"{run}/base", f"{run}/model", mixed)
    only_learned = write_jsonl(tmp_path / "learned.jsonl", shouted)
    shown = command("compare", f"{run}/base", f"{run}/model", "--data", only_learned).stdout

    assert notice.startswith(f"{run}/model was trained on 5 of these 15 rows")
    assert (compared["learned_rows"], compared["compared_rows"], compared["data"]) == (5, 10, None)
    assert "No row is left to compare on" in shown and "Rows of the data" not in shown


def test_each_scored_row_leads_back_to_its_line(made, local_runner, tmp_path):
    table = tmp_path / "tickets.csv"
    lines = [f"T-{n},{row['prompt']},{row['response']}\n" for n, row in enumerate(rows(range(50, 60)), 2)]
    table.write_text("ticket_id,prompt,response\n" + "".join(lines))
    run = made.run({"data": {"train": str(table), "eval": [], "holdout": 0.3}, "train.epochs": 1})["run"]

    exported = tunelathe.export(run, "tuned:quality", tmp_path / "out") / "predictions.jsonl"
    held_out = [json.loads(line) for line in exported.read_text().splitlines()]
    changed = tunelathe.compare(made.bad["run"], f"{made.good['run']}/model", table)["rows"]

    assert held_out and changed
    for row in (*held_out, *changed):
        assert row["file"] == "tickets.csv"
        assert lines[row["line"] - 2].startswith(f"{row['id']},{row['question']},")


def test_predict_gives_the_replies_that_the_gate_scored(made, tmp_path):
    tunelathe.predict("kinds@production", "eval.jsonl", tmp_path / "out.json")
    scored = tunelathe.export(made.good["run"], "gguf-q8_0:quality", tmp_path / "scored") / "predictions.jsonl"
    replies = [json.loads(line)["reply"] for line in scored.read_text().splitlines()]
    assert [row["reply"] for row in json.loads((tmp_path / "out.json").read_text())] == replies


def test_a_run_takes_own_metrics_and_a_local_judge(made, tiny_model, local_runner, tmp_path):
    (tmp_path / "checks.py").write_text("def is_apple(reply, answer, row):\n    return 'apple' in row['prompt']\n")
    (site := tmp_path / "site.yaml").write_text("allow: {code: true}")
    benchmark = {
        "metrics": [f"{tmp_path}/checks.py:is_apple", "judge"],
        "judge": {"model": str(tiny_model), "max_new_tokens": 2},
    }
    assert document("plan", made.recipe, "--site", site, "--set", f"benchmark={json.dumps(benchmark)}")["ok"]
    result = made.run({"benchmark": benchmark | {"score_base": False}}, site=site)
    assert result["tuned"]["quality"] == {"checks.py:is_apple": 0.2, "judge": None}
    assert result["tuned"]["judge"]["unread_verdicts"] == 10
    assert "tuned:replies" not in ran(result)


def test_a_language_model_keeps_to_its_labels_and_defers_as_the_gate_did(made, local_runner, tmp_path):
    untrained = {"train.epochs": 1, "train.learning_rate": 1e-6}
    result = made.run(untrained | {"defer.max_error": 0.3, "engines": [{"backend": "gguf"}]})
    (engine,) = result["engines"]
    assert command("export", result["run"], f"{engine['name']}:certify", tmp_path / "judged").returncode == 0
    judged = list(map(json.loads, (tmp_path / "judged" / "predictions.jsonl").open()))

    with tunelathe.load_engine(result["run"]) as loaded:
        replies = [loaded.chat(row["question"]) for row in judged]

    assert {reply.strip() for reply in replies} <= {"fruit", "animal"}
    assert [reply.confidence for reply in replies] == pytest.approx([row["confidence"] for row in judged], rel=0.05)
    assert [reply.deferred for reply in replies] == [row["deferred"] for row in judged]
    assert engine["defer"]["calibration_rows"] == 16
