"""A changed key makes every user pay for that step again. If that is meant, raise its `version` and update it here."""

from pydantic import create_model

from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.format_1 import step_named
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import Pins, PlacedEngine
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import _USUAL_RATES, Train
from tunelathe.site.access import Access
from tunelathe.site.machine import Place
from tunelathe.work.kinds import Finetune

GOLDEN = {
    "data": "948638423a14",
    "base": "9c8fcb0f866a",
    "rows": "23364b281f02",
    "tokens": "fc0c729b8396",
    "adapter": "0cee23c11565",
    "model": "b52dbf730692",
    "base:replies": "2995bab607d1",
    "base:quality": "c4f1b279d952",
    "base:likelihood": "0203c3152157",
    "tuned:replies": "67a21fbad458",
    "tuned:quality": "7c2f6a45571b",
    "tuned:likelihood": "82561663011f",
    "data:baseline": "d23ecb5c4428",
    "data:review": "abaa40ad382c",
    "small:checkpoint": "7ca648360977",
    "small": "ccfcda0f57ac",
    "small:replies": "cb7815005534",
    "small:quality": "d2f975bad6ec",
    "small:fidelity": "6de504c0fba3",
    "small:speed": "f6f7361bd13c",
    "tuned:speed": "2630b93d804f",
}


def keys(where="/data/rows.jsonl", pool=None, **train):
    train = {"epochs": 1} | train
    engine = {"backend": "gguf", "quantization": "q4_k_m", "name": "small", "labels": [pool] if pool else []}
    recipe = Recipe(model="owner/model", data={"train": where}, train=train, engines=[engine])
    place = Place(pool=pool, machine={"cpu": "A processor"})
    pins = Pins(
        access=Access(),
        data={"files": {"train/0/rows.jsonl": {"location": where, "version": "sha256:0", "size": 1}}},
        model={"hub": {"repository": "owner/model", "commit": "0", "files": ["config.json"]}},
        finetune=place,
        engines=[PlacedEngine(engine=recipe.engines[0], build=place, benchmark=place)],
    )
    steps = steps_of(recipe, pins)
    assert [step_named(step.name) for step in steps] == [step.id for step in steps]
    return {
        s.name: Request(s.work, {name: f"{at.name}/{output}" for name, (at, output) in s.reads.items()}).key[:12]
        for s in steps
    }


def test_keys_stay_as_they_were():
    assert keys() == GOLDEN


def test_placement_is_in_no_key():
    assert keys("s3://bucket/rows.jsonl", "gpus", processes=8, checkpoint_steps=5) == GOLDEN


def test_a_default_rate_is_keyed_as_the_rate_that_is_used(monkeypatch):
    assert keys(learning_rate=2e-4) == GOLDEN
    monkeypatch.setitem(_USUAL_RATES, "sft", (1e-3, 1e-5))
    assert keys()["adapter"] == keys(learning_rate=1e-3)["adapter"] != GOLDEN["adapter"]


def test_a_later_setting_is_in_keys_only_away_from_its_declared_value(monkeypatch):
    class LaterTrain(Train):
        added = Train.added | {"later": 1}
        later: int = 1

    class LaterRecipe(Recipe):
        train: LaterTrain = LaterTrain()

    later = create_model("Finetune", __base__=Finetune, train=(LaterTrain, ...))
    monkeypatch.setattr("tunelathe.pipeline.trainings.Finetune", later)
    monkeypatch.setitem(globals(), "Recipe", LaterRecipe)

    assert keys() == keys(later=1) == GOLDEN
    assert {name for name, key in keys(later=2).items() if key != GOLDEN[name]} == {"adapter"}
    monkeypatch.setattr(LaterTrain, "added", Train.added)
    assert keys()["adapter"] != GOLDEN["adapter"]


def test_epochs_that_follow_the_rows_are_another_training():
    assert {name for name, key in keys(epochs=None).items() if key != GOLDEN[name]} == {"adapter"}
