"""A classifier through the same commands as any other model."""

import csv
import json
import shutil

import openai
import pytest
import torch
from sentence_transformers import SentenceTransformer

import tunelathe
from tests.support.erasing import holders
from tests.support.projects import KINDS, Project, command, document, ran, rows, running_locally, steps, write_jsonl
from tests.support.requirements import only_those_of
from tests.support.serving import serving, stored_replies, user
from tunelathe.errors import InputError

LONG = "Is the tiger " + "big " * 100


@pytest.fixture(scope="module")
def made(tmp_path_factory, encoder):
    """A promoted classifier, with every default but its rate."""
    folder = tmp_path_factory.mktemp("made")
    project = Project(folder / "project", encoder, train={"learning_rate": 1e-3}, engines=None, gate={})
    write_jsonl(project.folder / "eval.jsonl", [*rows(range(30, 40)), {"prompt": LONG, "response": "animal"}])
    with pytest.MonkeyPatch.context() as patch, running_locally():
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        return project, project.run(store=folder / "store"), folder / "store"


def test_an_encoder_becomes_a_promoted_classifier(made):
    _, result, _ = made
    assert (result["kind_name"], result["gate"]["promoted"]) == ("classifier", True)
    assert {engine["name"] for engine in result["engines"]} == {"onnx-int8", "onnx-none"}
    for engine in result["engines"]:
        assert engine["quality"]["exact_match"] > 0.9
        assert engine["fidelity"]["top1"] == 1
        assert engine["output_tokens"] == 1
    assert steps(result)["adapter"]["metrics"]["validation_scores"].keys() == {"frozen", "full"}
    assert any("1 rows were cut to the 64 tokens" in notice for notice in result["notices"])


def test_running_again_repeats_nothing(made, local_runner):
    project, _, store = made
    assert ran(project.run(store=store)) == {"gate"}


def test_every_way_of_asking_gives_the_replies_that_were_scored(made, tmp_path):
    project, result, store = made
    scored = stored_replies(result["run"], result["gate"]["engine"], tmp_path, store=store)
    with tunelathe.load_engine("kinds@production", store=store) as engine:
        assert {question: engine.chat(question) for question in scored} == scored
        assert [engine.chat(text).truncated for text in (LONG, "plum")] == [True, False]
        earlier = [*user("horse " * 20), {"role": "assistant", "content": "animal"}]
        assert engine.chat([*earlier, *user("31 Is the plum")]) == "fruit"

    predicted = tunelathe.predict("kinds@production", project.folder / "eval.jsonl", tmp_path / "o.csv", store=store)
    with (tmp_path / "o.csv").open(encoding="utf-8-sig") as file:
        written = list(csv.DictReader(file))
    assert {row["prompt"]: row["reply"] for row in written} == scored
    assert [row["prompt"] for row in written if row["truncated"].lower() == "true"] == [LONG]
    assert any("only the start of 1 of the texts" in notice for notice in predicted["notices"])

    with serving("kinds@production", "--store", store, "--log", tmp_path / "log") as api:
        assert {question: api.reply(question, temperature=1.5, stop="i") for question in scored} == scored
        assert api.reply(LONG, stream=True) == scored[LONG]
        assert [api.post(text).json().get("truncated") for text in (LONG, "plum")] == [True, None]
        key = api.ask("plum [SEP]").id
        assert api.feedback(key, correction="anmial").json()["error"]["code"] == "unknown_label"
        assert api.feedback(key, correction="animal").status_code == 200
        with pytest.raises(openai.BadRequestError, match="classifier"):
            api.openai.completions.create(model="any", prompt="plum")


def test_its_export_gives_the_same_labels_elsewhere_and_can_be_imported(made, tmp_path):
    _, result, store = made
    scored = stored_replies(result["run"], "tuned", tmp_path, store=store)
    folder = tunelathe.export("kinds@production", "model", tmp_path / "export", store=store)
    labels = json.loads((folder / "classifier.json").read_text())["labels"]
    assert [labels[at] for at in SentenceTransformer(str(folder)).encode(list(scored)).argmax(1)] == [*scored.values()]
    assert "one of its 2 labels" in (folder / "README.md").read_text()

    model, tokenizer = tunelathe.load_model("kinds@production", store=store)
    logits = model(**tokenizer(list(scored), padding=True, truncation=True, return_tensors="pt"))
    assert isinstance(model, torch.nn.Module)
    assert [model.labels[at] for at in logits.argmax(1)] == [*scored.values()]

    tunelathe.import_model(folder, "copy", store=tmp_path / "other")
    with tunelathe.load_engine("copy@1", store=tmp_path / "other") as engine:
        assert {question: engine.chat(question) for question in scored} == scored


def test_its_exported_engine_needs_only_its_own_requirements(made, tmp_path):
    _, result, store = made
    folder = tunelathe.export("kinds@production", "engine", tmp_path / "export", store=store)
    scored = stored_replies(result["run"], result["gate"]["engine"], tmp_path, store=store)
    with serving(folder, **only_those_of(folder / "requirements.txt", tmp_path / "light")) as api:
        assert {question: api.reply(question) for question in scored} == scored
    assert document("check", folder)["difference"] < 1e-3


def test_its_base_model_cannot_be_asked(made):
    with pytest.raises(InputError, match="encoder, which gives no replies"):
        tunelathe.evaluate(f"{made[1]['run']}/base", store=made[2])


def test_a_classifier_and_a_generator_are_judged_against_each_other(project, tiny_model):
    write_jsonl(project.folder / "eval.jsonl", rows(range(30, 40)))
    generator = {"model": str(tiny_model), "train": {"epochs": 8, "learning_rate": 1e-2}}
    assert project.run({"gate": {}})["gate"]["promoted"]
    for settings in (generator, {"train.seed": 1}):
        verdict = project.run(settings | {"gate": {}})["gate"]
        compared = next(rule for rule in verdict["rules"] if rule["rule"] == "no_regression")
        assert "against 100.0% for production" in compared["text"]
        assert verdict["promoted"]


def test_it_goes_on_from_a_version_with_other_labels(project):
    first = project.run()
    assert command("promote", first["run"]).returncode == 0
    for name, numbers in (("train", range(10, 26)), ("eval", [31])):
        named = [row | {"response": row["prompt"].split()[-1]} for row in rows(numbers)]
        write_jsonl(project.folder / f"{name}.jsonl", named)
    result = project.run({"model": "kinds@production"})
    assert result["tuned"]["labels"].keys() == KINDS.keys()
    assert result["tuned"]["quality"]["exact_match"] == 1


def test_a_search_chooses_among_classifiers_and_trains_on_no_validation_row(project):
    result = project.run({"search": {"train.method": ["frozen", "full"]}})
    assert [each["loss"] > 0 for each in result["candidates"]] == [True, True]
    assert steps(result)["adapter"]["status"] == "cached"
    searched = steps(result)["method=full:adapter"]["metrics"]["tokens"]
    assert searched < steps(project.run({"train.method": "full"}))["adapter"]["metrics"]["tokens"]


def test_rows_that_differ_in_history_and_system_prompt_are_read_whole(project):
    def row(number, thing):
        earlier = [*user(thing), {"role": "assistant", "content": "the", "weight": 0}]
        turns = [{"role": "system", "content": ("red", "big")[number % 2]}, *earlier, *user(f"{number}")]
        return {"messages": [*turns, {"role": "assistant", "content": KINDS[thing]}]}

    write_jsonl(project.folder / "train.jsonl", [row(n, thing) for n in range(10, 26) for thing in KINDS])
    write_jsonl(project.folder / "eval.jsonl", [row(31, thing) for thing in KINDS])
    assert project.run()["tuned"]["quality"]["exact_match"] == 1
    assert "[CLS] 1 ##0 the apple red [SEP][[fruit]]" in command("data", project.recipe).stdout


def test_a_stray_answer_is_left_out_and_a_held_out_one_counts_as_wrong(project):
    stray = {"prompt": "Is the plum red", "response": "fruit\nbut ask Ann"}
    write_jsonl(project.folder / "train.jsonl", [*rows(range(10, 26)), stray])
    write_jsonl(project.folder / "eval.jsonl", [*rows([31]), {"prompt": "red", "response": "colour"}])
    result = project.run()
    assert any("train.jsonl, line 81: its answer is not a label" in notice for notice in result["notices"])
    assert result["tuned"]["quality"]["exact_match"] == 5 / 6


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"engines": [{"backend": "gguf"}]}, "not gguf"),
        ({"engines": [{"quantization": "int4"}]}, "not int4"),
        ({"train.method": "lora"}, "takes auto, full or frozen"),
        ({"search": {"train.method": ["full", "qlora"]}}, "takes auto, full or frozen"),
        ({"train.processes": 2}, "one device"),
        ({"train.added_tokens": ["x"]}, "added_tokens"),
        ({"model.chat_template": "x"}, "no template"),
        ({"train.objective": "sft"}, "train.objective: classify"),
        ({"data.too_long": "fail", "data.max_length": 4}, "more than the 4 tokens"),
    ],
)
def test_what_cannot_apply_is_refused_by_name_before_any_step(project, settings, named):
    with pytest.raises(InputError, match=named):
        project.run(settings)


def test_free_text_is_refused_and_plan_sizes_up_labels(project, encoder):
    planned = document("plan", project.recipe, "--set", "engines=null")
    assert planned["ok"] and planned["model"]["architecture"] == "BertModel"
    assert {"onnx-int8", "onnx-none"} <= {step["name"] for step in planned["steps"] if step["artifact_bytes"]}
    write_jsonl(project.folder / "train.jsonl", [{"prompt": f"{n}", "response": f"It is {n}."} for n in range(40)])
    with pytest.raises(InputError, match="these answers are neither"):
        project.run()


def test_a_generator_refuses_the_methods_of_a_classifier(project, tiny_model):
    with pytest.raises(InputError, match="is for a classifier"):
        project.run({"model": str(tiny_model), "train.method": "frozen"})


def test_a_slip_of_case_is_no_label_of_its_own_and_a_lone_label_is_named(project):
    odd = [{"prompt": "7 Is the plum", "response": "Fruit"}, {"prompt": "red", "response": "ask Ann"}]
    write_jsonl(project.folder / "train.jsonl", rows(range(10, 26)) + odd)
    write_jsonl(project.folder / "eval.jsonl", [{"prompt": "31 Is the plum", "response": "Fruit"}])
    result = project.run()
    assert result["tuned"]["labels"] == {"fruit": {"rows": 1, "precision": 1, "recall": 1, "f1": 1}}
    assert "The label 'Fruit' is taken for 'fruit', first at train.jsonl, line 81." in result["notices"]
    assert any("such as 'ask Ann' at train.jsonl, line 82" in notice for notice in result["notices"])


def test_a_forgotten_label_becomes_a_mark_in_the_version_that_serves(made, home, tmp_path):
    store = shutil.copytree(made[2], tmp_path / "store")

    tunelathe.forget("animal", yes=True, store=store)

    assert holders([b"animal"], store, home) == holders([b'"vocab"'], store)  # the base model has the word too
    assert document("verify", "--store", store)["damaged"] == []
    with tunelathe.load_engine("kinds@production", store=store) as engine:
        assert engine.chat("31 Is the pear") == "fruit"
        assert engine.chat("31 Is the horse").startswith("[forgotten")
