"""The gate and the registry, from a user's side."""

import random
import re
import shutil
import subprocess
import sys

import httpx
import pytest
import yaml

import tunelathe
from tests.support import needs
from tests.support.projects import Project, command, document, ran, rows, steps, write_jsonl
from tunelathe.errors import TunelatheError
from tunelathe.recipe.train import Train
from tunelathe.report.html import report_file
from tunelathe.store.store import open_store
from tunelathe.work.kinds import Finetune

GGUF = {"engines": [{"backend": "gguf"}], "benchmark": {"concurrency": []}}


@pytest.fixture
def gated(tmp_path, tiny_model, request):
    if "prefect" not in request.fixturenames:
        request.getfixturevalue("local_runner")
    project = Project(tmp_path / "project", tiny_model, gate={"margin": 0.3})
    shuffled = rows(range(10, 26))
    labels = random.Random(0).sample([row["response"] for row in shuffled], len(shuffled))
    wrong = [row | {"response": f"not {label}"} for row, label in zip(shuffled, labels, strict=True)]
    write_jsonl(project.folder / "wrong.jsonl", wrong)
    return project


def aliases(*options):
    return document("models", "kinds", *options)["models"][0]["aliases"]


def test_a_retrain_that_forgets_a_rare_label_is_refused_although_its_average_holds(tmp_path, tiny_model, local_runner):
    def rare(numbers):
        return [{"prompt": f"{n} Is the stone", "response": "mineral"} for n in numbers]

    train = {"method": "full", "epochs": 12, "learning_rate": 3e-3}
    settings = {"train": train, "gate": {"margin": 0.1, "max_label_drop": 0.2}, "benchmark": {"score_base": False}}
    project = Project(tmp_path / "project", tiny_model, **settings)
    write_jsonl(project.folder / "all.jsonl", rows(range(10, 26)) + rare(range(10, 26)))
    write_jsonl(project.folder / "eval.jsonl", rows(range(30, 60)) + rare(range(30, 34)))
    first = project.run({"data.train": "all.jsonl"})
    assert (first["gate"]["promoted"], first["tuned"]["labels"]["mineral"]["recall"]) == (True, 1)
    assert not any(name.startswith("base:") for name in steps(first))

    done = command("run", project.recipe)

    assert done.returncode == 3
    assert "✓ exact_match is" in done.stdout
    assert re.search("✗ Recall falls .* mineral from 4 to 0 of 4 rows right", done.stdout)
    assert "by recall (and rows): mineral 0% (4)" in done.stdout


def test_promote_refuse_roll_back(gated, prefect, store_url):
    store = ("--store", store_url)
    first = document("run", gated.recipe, *store)
    assert first["gate"] | {"rules": []} == first["gate"] | {
        "passed": True,
        "promoted": True,
        "reasons": [],
        "rules": [],
    }
    again = document("run", gated.recipe, *store)
    assert (ran(again), again["gate"]["passed"], again["gate"]["promoted"]) == ({"gate"}, True, False)

    worse = document("run", gated.recipe, "--set", "data.train=wrong.jsonl", *store, code=3)
    assert (worse["status"], worse["gate"]["promoted"], aliases(*store)) == ("refused", False, {"production": 1})
    assert "0.0% against 100.0% for production (version 1) on 10 rows" in worse["gate"]["reasons"][0]
    assert steps(worse)["v1:weights:replies"]["status"] == steps(worse)["base:replies"]["status"] == "cached"
    flow_run = httpx.get(f"{prefect.api_url}/flow_runs/{worse['flow_run']}").json()
    assert (flow_run["state_type"], flow_run["state_name"]) == ("FAILED", "Refused")

    second = ("run", gated.recipe, "--set", "train.seed=1", *store)
    assert document(*second)["gate"]["version"] == 2
    assert "now version 1" in command("rollback", "kinds", "--why", "Complaints.", *store).stdout
    repeated = command(*second)
    assert (repeated.returncode, aliases(*store)) == (3, {"production": 1})
    assert "never promoted automatically" in repeated.stdout
    assert (
        "rolled back production from version 2 to version 1. Complaints." in command("models", "kinds", *store).stdout
    )

    assert document("promote", "kinds@2", *store)["changed"]
    assert not document("promote", "latest", *store)["changed"]
    assert document(*second)["gate"]["passed"]


def test_a_floor_refuses_and_nothing_is_registered_without_a_pass(gated):
    result = gated.run({"train.epochs": 1, "train.learning_rate": 1e-6, "gate.at_least": 0.9})
    assert result["gate"]["reasons"][0] == "exact_match is 40.0%, below the 90.0% of gate.at_least."
    assert gated.run({"gate.promote": None})["gate"]["passed"]
    assert gated.run(until="benchmark")["gate"] is None
    assert document("models") == {"models": []}


def test_a_rollback_outlasts_a_retrain_that_gives_other_bits(gated, monkeypatch):
    import torch

    gated.run()
    second = gated.run({"train.seed": 1})
    document("rollback", "kinds")
    real = torch.optim.AdamW.__init__
    monkeypatch.setattr(torch.optim.AdamW, "__init__", lambda *given, **more: real(*given, **more | {"eps": 2e-8}))

    again = gated.run({"train.seed": 1}, rerun="finetune")

    assert steps(again)["model"]["outputs"] != steps(second)["model"]["outputs"]
    assert "never promoted automatically" in again["gate"]["reasons"][0]


def test_a_rollback_outlasts_a_release_that_changes_every_key(gated, monkeypatch):
    import torch

    gated.run()
    second = gated.run({"train.seed": 1})
    document("rollback", "kinds")
    real, identity = torch.optim.AdamW.__init__, Train.identity
    monkeypatch.setattr(torch.optim.AdamW, "__init__", lambda *given, **more: real(*given, **more | {"eps": 2e-8}))
    monkeypatch.setattr(Train, "identity", lambda self: identity(self) | {"a_later_setting": 1})
    monkeypatch.setattr(Finetune, "version", Finetune.version + 1)

    again = gated.run({"train.seed": 1})

    assert steps(again)["adapter"]["key"] != steps(second)["adapter"]["key"]
    assert steps(again)["model"]["outputs"] != steps(second)["model"]["outputs"]
    assert "never promoted automatically" in again["gate"]["reasons"][0]
    assert gated.run({"train.seed": 2})["gate"]["promoted"]


def test_a_run_killed_just_after_promoting_is_recorded_as_promoted(gated):
    from tunelathe.store import registry

    gated.run(until="benchmark")
    script = "from tunelathe.store import registry as r; import os, sys, tunelathe; real = r.append"
    script += (
        "; r.append = lambda *given: (sys.argv[2] == 'after' and real(*given), os._exit(9)); tunelathe.run(sys.argv[1])"
    )
    for when, promoted in (("before", None), ("after", True)):
        assert subprocess.run([sys.executable, "-c", script, gated.recipe, when], check=False).returncode == 9
        shown = document("show", "latest")
        assert (shown["status"], shown["gate"] and shown["gate"]["promoted"]) == ("interrupted", promoted)
    assert registry.read_log(open_store(), "kinds").versions[shown["gate"]["version"]].run == shown["run"]


def test_a_recipe_without_a_name_never_replaces_anothers_version(gated):
    values = yaml.safe_load(gated.recipe.read_text())
    del values["name"]
    other = gated.folder / "other.yaml"
    for path in (gated.recipe, other):
        path.write_text(yaml.safe_dump(values))
    early = tunelathe.run(other, until="convert")
    assert [gated.run(each)["gate"]["version"] for each in ({}, {"train.seed": 1})] == [1, 2]

    for arguments in (("run", other), ("plan", other), ("promote", early["run"])):
        done = command(*arguments)
        said = " ".join((done.stdout + done.stderr).split())
        assert (done.returncode, "has no `name`, and model@production is version 2 of another" in said) == (2, True)
    assert tunelathe.run(other, overrides={"name": "model"})["gate"]["version"] == 1


def test_users_text_stays_text_in_history_cards_and_reports(gated, tmp_path):
    name = "rows\x1b[31m\u202e.jsonl"
    (gated.folder / "train.jsonl").rename(gated.folder / name)
    gated.run({"data.train": name, "train.learning_rate": None, "gate": None})
    document("promote", "latest", "--why", "Fine.\n2026-01-01 00:00, root: rolled back production")
    document("export", "kinds@production", tmp_path / "out")
    document("report", "--output", tmp_path / "report.html")
    card, report = ((tmp_path / file).read_text(encoding="utf-8") for file in ("out/README.md", "report.html"))
    history = command("models", "kinds").stdout + command("show", "kinds@1").stdout
    assert (re.findall("[\x1b\u202e]", card + report + history), "x1b" in card, "x1b" in report) == ([], True, True)
    assert (history.count("Fine.\\n2026"), "\n2026-01-01" in history) == (2, False)
    assert '"learning_rate": 0.0037' in card


def test_dropping_held_out_rows_is_no_way_to_pass(gated):
    long = [{"prompt": f"{n} " + "apple " * 40, "response": "fruit"} for n in range(6)]
    write_jsonl(gated.folder / "eval.jsonl", rows([31, 42]) + long)
    document("promote", gated.run(until="benchmark")["run"])
    result = gated.run({"data.max_length": 40, "data.max_rejected": 0.5, "train.seed": 1})
    assert "37.5% of the held-out rows were left out when tokenizing, against 0.0%" in result["gate"]["reasons"][0]


def test_tool_call_gives_no_score_where_no_answer_calls_one(gated):
    assert "No held-out row has a tool_call score" in gated.run({"gate.metric": "tool_call"})["gate"]["reasons"][0]


def test_the_stored_report_of_a_refusal_shows_the_version_that_caused_it(gated):
    gated.run()
    document("promote", gated.run({"data.train": "wrong.jsonl"})["run"], "--alias", "staging")
    staged = {"data.train": "wrong.jsonl", "train.seed": 1, "gate.promote": "staging"}
    gated.run(staged)

    cached = gated.run(staged)

    assert (cached["status"], ran(cached)) == ("refused", {"gate"})
    assert b"changed against production (version 1)" in open_store().storage.read(report_file(cached["run"]))


def test_a_version_promoted_meanwhile_is_compared_too(gated, monkeypatch):
    from tunelathe.gate import decision

    good, real = gated.run(until="benchmark"), decision.append
    write_jsonl(gated.folder / "later.jsonl", rows(range(10, 27)))

    def overtaken(*arguments):
        monkeypatch.setattr(decision, "append", real)
        assert command("promote", good["run"]).returncode == 0
        return real(*arguments)

    monkeypatch.setattr(decision, "append", overtaken)
    result = gated.run({"data.train": "later.jsonl", "gate.strict": True, "gate.margin": 0.02})

    assert (result["gate"]["outcome"], "v1:weights:quality" in steps(result)) == ("undecided", True)
    assert document("show", "kinds@production")["run"] == good["run"]


def test_production_is_scored_on_todays_rows_with_its_own_template(gated):
    gated.run()
    write_jsonl(gated.folder / "eval.jsonl", rows([31, 42, 53]))
    template = "{% for m in messages %}{{ m.content }}{{ ' = ' if m.role == 'user' else '<|im_end|>' }}{% endfor %}"

    result = gated.run({"model.chat_template": template})

    rescored = steps(result)["v1:weights:quality"]
    assert (rescored["status"], rescored["metrics"]["rows"]) == ("ran", 15)
    assert rescored["metrics"]["quality"]["exact_match"] >= 0.9


def test_an_engine_that_no_longer_loads_is_scored_by_its_weights(gated, monkeypatch):
    from tunelathe.backends.gguf import BACKEND

    needs.program("llama-server")
    assert gated.run(GGUF)["gate"]["engine"] == "gguf-q8_0"
    write_jsonl(gated.folder / "eval.jsonl", rows([31, 53]))

    def broken(*_):
        raise TunelatheError("Unknown file version.")

    monkeypatch.setattr(BACKEND, "open_session", broken)
    result = gated.run({"train.seed": 1})

    assert (result["status"], result["gate"]["version"]) == ("completed", 2)
    assert "no longer loads, so it was scored by its merged weights" in result["gate"]["rules"][0]["text"]
    assert "Version 1 could not be scored by its engine. Unknown file version" in " ".join(result["notices"])


def test_a_failed_engine_promotes_nothing(gated, monkeypatch):
    from tunelathe.backends.gguf import BACKEND

    needs.program("llama-server")
    monkeypatch.setattr(BACKEND, "build", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        gated.run(GGUF | {"gate.engine": "model"})
    assert document("models") == {"models": []}


def test_an_alias_serves_wherever_a_model_does(gated, tmp_path):
    needs.program("llama-server")
    first = gated.run(GGUF)
    question = "31 Is the tiger"

    assert document("chat", "kinds@production", "-p", question)["messages"][-1]["content"] == "animal"
    for reference in ("kinds@production", "kinds@1/model"):
        with tunelathe.load_engine(reference) as engine:
            assert engine.chat(question) == "animal"
    model, tokenizer = tunelathe.load_model("kinds@production")
    inputs = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(model.generate(**inputs, max_new_tokens=4)[0], skip_special_tokens=True).endswith("animal")

    shown = document("show", "kinds@production")
    assert (shown["run"], shown["version"]["aliases"]) == (first["run"], ["production"])
    assert "model.gguf" in document("export", "kinds@production", tmp_path / "out")["files"]
    card = (tmp_path / "out" / "README.md").read_text()
    assert shown["lineage"]["data"][0]["version"] in card
    assert all(file["version"] in card for file in shown["lineage"]["model_files"] if "safetensors" in file["location"])
    assert f"torch {shown['lineage']['tools']['torch']}" in card
    assert str(tmp_path) not in card

    onwards = gated.run({"name": "onwards", "model": "kinds@production", "train.epochs": 1, "gate": None})
    assert onwards["base"]["quality"] == first["tuned"]["quality"]
    assert document("show", onwards["run"])["lineage"]["model"]["version"] == "kinds@1"
    assert document("inspect", "kinds@production")["quantization"] == "Q8_0"

    assert document("import", tmp_path / "out" / "model.gguf", "kinds@production")["version"] == 2
    with tunelathe.load_engine("kinds@2") as engine:
        assert engine.chat(question) == "animal"
    against_import = gated.run({"data.train": "wrong.jsonl"})
    assert steps(against_import)["v2:engine:quality"]["metrics"]["quality"] == first["engines"][0]["quality"]


def test_a_hugging_face_folder_is_imported_once_and_a_broken_one_never(tiny_model, tmp_path):
    assert tunelathe.import_model(tiny_model, "base", alias="start")["changed"]
    assert not tunelathe.import_model(tiny_model, "base", alias="start")["changed"]
    assert str(tiny_model) in command("show", "base@start").stdout
    exported = tunelathe.export("base@start", "model", tmp_path / "out")
    assert (exported / "model.safetensors").read_bytes() == (tiny_model / "model.safetensors").read_bytes()

    broken = shutil.copytree(tiny_model, tmp_path / "broken")
    (broken / "model.safetensors").write_bytes((tiny_model / "model.safetensors").read_bytes()[:-1])
    for source, name, message in [
        (broken, "base", "not a whole safetensors"),
        (tiny_model, "../up", "must start with"),
    ]:
        refused = command("import", source, name)
        assert (refused.returncode, message in refused.stderr) == (2, True)
    assert len(document("models")["models"][0]["versions"]) == 1


def test_a_reward_model_is_judged_by_pair_accuracy(gated):
    def write_pairs(name, numbers, sides=("chosen", "rejected")):
        pairs = [{"prompt": row["prompt"], sides[0]: row["response"], sides[1]: "number"} for row in rows(numbers)]
        write_jsonl(gated.folder / name, pairs)

    for name, numbers in (("pairs", range(10, 18)), ("held-out", range(20, 28))):
        write_pairs(f"{name}.jsonl", numbers)
        write_pairs(f"swapped-{name}.jsonl", numbers, ("rejected", "chosen"))
    rewards = {"train.objective": "rm", "train.epochs": 2, "data.eval": "held-out.jsonl"}
    swapped = rewards | {"data.train": "swapped-pairs.jsonl"}
    assert "0.0% against 50.0% for a coin toss" in gated.run(swapped)["gate"]["reasons"][0]

    good = gated.run(rewards | {"data.train": "pairs.jsonl"})
    assert (good["gate"]["promoted"], good["tuned"]["intervals"]) == (
        True,
        {"pair_accuracy": [pytest.approx(0.912, abs=1e-3), 1]},
    )
    both = gated.run(rewards | {"data.train": "pairs.jsonl", "data.eval": ["held-out.jsonl", "swapped-held-out.jsonl"]})
    assert [source["quality"]["pair_accuracy"] for source in both["tuned"]["sources"]] == [1, 0]
    assert b"source 2, 40 rows" in open_store().storage.read(report_file(both["run"]))
    assert "pair_accuracy is 0.0% against 100.0%" in gated.run(swapped)["gate"]["reasons"][0]
