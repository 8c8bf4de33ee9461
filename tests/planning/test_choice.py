"""A recipe that names no model, and a data file that has no recipe."""

import csv
import json
from unittest import mock

import pytest

import tunelathe
from tests.support import needs
from tests.support.models import save_tiny_encoder
from tests.support.projects import command, document, ran, rows, write_jsonl
from tunelathe.data.languages import other_language
from tunelathe.errors import InputError
from tunelathe.models import usual
from tunelathe.pipeline.deployed import publish, read_deployed, requested_recipe, site_to_deploy
from tunelathe.pipeline.names import name_problems
from tunelathe.planning import choice
from tunelathe.recipe.load import load_recipe
from tunelathe.site.model import Site
from tunelathe.store.store import open_store

# Model-written.
ENGLISH = ["Where is my parcel?", "I was charged twice this month", "Please cancel my order", "The app keeps crashing"]
GERMAN = ["Wo ist mein Paket?", "Mir wurde zweimal abgebucht", "Bitte storniert die Bestellung", "Die App stürzt ab"]
CHINESE = ["我的包裹在哪里", "这个月被扣了两次款", "请取消我的订单", "应用总是崩溃"]


def chosen(tmp_path, values, site=None, **overrides):
    recipe = load_recipe(write_jsonl(tmp_path / "rows.jsonl", values), overrides)
    site, notices = site or Site(), []
    with mock.patch.object(choice, "pin_model", side_effect=InputError("No Hub here.")):
        return choice.settled(recipe, site, None, site.access(), notices)[0].model.source, notices[0]


def labelled(texts, answer=lambda n: f"queue {n % 3}"):
    return [{"prompt": f"{texts[n % len(texts)]} {n}", "response": answer(n)} for n in range(60)]


@pytest.mark.parametrize(
    ("values", "overrides", "model", "why"),
    [
        (labelled(ENGLISH), {}, usual.ENCODER, "the answers are labels"),
        (labelled(GERMAN), {}, usual.MULTILINGUAL_ENCODER, "`de`"),
        (labelled(ENGLISH * 3 + CHINESE), {}, usual.MULTILINGUAL_ENCODER, "not all texts are English"),
        (labelled(ENGLISH, lambda n: f"It is {n}."), {}, usual.CHAT_MODEL, "not labels"),
        (labelled(GERMAN, lambda n: json.dumps({"n": n})), {}, usual.MULTILINGUAL_CHAT_MODEL, "not labels"),
        (labelled(ENGLISH), {"train.objective": "sft"}, usual.CHAT_MODEL, "train.objective is sft"),
        (
            [{"prompt": f"{ENGLISH[0]} {n}"} for n in range(9)],
            {"data.train.teacher": {"endpoint": "big", "answers": ["a", "b"]}},
            usual.ENCODER,
            "the answers are labels",
        ),
    ],
)
def test_the_model_follows_the_answers_and_the_language(tmp_path, values, overrides, model, why):
    source, notice = chosen(tmp_path, values, **overrides)
    assert source == model
    assert model in notice and why in notice


def test_a_pool_with_a_gpu_gets_a_larger_chat_model(tmp_path):
    site = Site.model_validate({"pools": {"general": {}, "gpus": {"labels": ["gpu"]}}})
    assert chosen(tmp_path, labelled(ENGLISH, lambda n: f"It is {n}."), site)[0] == usual.GPU_CHAT_MODEL


def test_a_long_file_that_is_sorted_by_label_has_labels(tmp_path):
    values = [{"prompt": f"{ENGLISH[0]} {n}", "response": "late" if n > 2500 else "early"} for n in range(2600)]
    assert chosen(tmp_path, values)[0] == usual.ENCODER


def test_short_requests_with_foreign_names_are_english():
    with needs.shared_data("hwu64/train_10.csv").open() as file:
        assert other_language([row["prompt"] for row in csv.DictReader(file)]) is None
    assert other_language(["set an alarm for two pm", "wake me up at five am", "cancel my alarm for six am"]) is None
    lines = needs.shared_data("snips/train.jsonl").read_text().splitlines()
    assert other_language([json.loads(line)["messages"][-2]["content"] for line in lines]) is None


def test_a_file_is_run_under_its_name_which_keeps_its_base_model(tmp_path, local_runner):
    first, later = (str(save_tiny_encoder(tmp_path / name)) for name in ("first", "later"))
    file = write_jsonl(tmp_path / "a" / "My things.jsonl", rows(range(10, 70)))
    quick = ("--set", "engines=[]", "--set", "train.method=frozen")
    with mock.patch.multiple(choice, ENCODER=first, MULTILINGUAL_ENCODER=first):
        result = document("run", file, *quick)
    assert (result["name"], result["kind_name"], result["gate"]["promoted"]) == ("My-things", "classifier", True)

    with mock.patch.multiple(choice, ENCODER=later, MULTILINGUAL_ENCODER=later):
        again = document("run", file, *quick)
        assert ran(again) == {"gate"}
        assert f"it is {first}: version 1, which is in production" in again["notices"][0]

        namesake = write_jsonl(tmp_path / "b" / file.name, rows(range(20, 80)))
        refused = command("run", namesake, *quick)
        assert refused.returncode == 2 and "--set name=" in refused.stderr


def test_rows_that_cannot_be_read_stop_a_run_and_a_plan(tmp_path):
    file = write_jsonl(tmp_path / "rows.jsonl", [{"a": "x", "b": "y"}] * 9)
    with pytest.raises(InputError, match=r"--set data\.columns\.prompt=NAME"):
        tunelathe.run(file)
    assert "say which holds what" in document("plan", file, code=2)["problems"][0]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("tickets.csv.gz", "", "tickets"),
        ("_Q3 (final).v2.xlsx", "", "Q3-final-.v2"),
        ("客服.csv", "", "data-"),
        ("squad.json", '{"data": [{"question": "q", "answer": "a"}]}', "squad"),
        ("settings.json", '{"name": "own", "data": {"train": "rows.csv"}}', "own"),
        ("recipe", "name: own\ndata: {train: rows.csv}", "own"),
    ],
)
def test_a_file_is_a_recipe_or_gives_one_its_name(tmp_path, name, content, expected):
    (tmp_path / name).write_text(content)
    recipe = load_recipe(tmp_path / name)
    assert recipe.name.startswith(expected)
    assert (recipe.gate is None) == (expected == "own")


def test_a_table_of_sentences_and_labels_is_read_whatever_its_header(tmp_path):
    lines = [f"{n},{ENGLISH[n % 4]} {n},team {n % 3}\n" for n in range(30)]
    (tmp_path / "named.csv").write_text("".join(["No,Ticket,Team\n", *lines]))
    read = document("data", tmp_path / "named.csv")
    assert [turn["content"] for turn in read["example"]["messages"]][1] in ("team 0", "team 1")
    assert any("'Ticket' as the prompt and 'Team' as the response" in notice for notice in read["notices"])
    (tmp_path / "bare.csv").write_text("".join(lines))
    assert command("data", tmp_path / "bare.csv").returncode == 2


def test_a_deployed_file_may_use_productions_base_but_not_replace_another_files_version(tmp_path, local_runner):
    encoder = save_tiny_encoder(tmp_path / "encoder")
    first, other = (write_jsonl(tmp_path / name / "things.jsonl", rows(range(10, 70))) for name in "ab")
    tunelathe.run(first, overrides={"model": str(encoder), "engines": [], "train.method": "frozen"})
    store = open_store()

    def problems_of(file):
        site = site_to_deploy(None, [file])
        recipe, access = requested_recipe(read_deployed(store, publish(site, store)), "things", "", "", {})
        recipe, access, _ = choice.settled(recipe, site, store, access, [])
        assert recipe.model.source == str(encoder)
        access.check(recipe.model.source)
        return name_problems(store, recipe)

    assert problems_of(first) == []
    assert "named after its file" in problems_of(other)[0]
