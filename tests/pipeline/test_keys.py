"""A changed key makes every user pay for that step again. If that is meant, raise its `version` and update it here."""

from tunelathe.pipeline.engine_steps import PlacedEngine
from tunelathe.pipeline.execute import Request
from tunelathe.pipeline.graph import steps_of
from tunelathe.pipeline.pins import Pins
from tunelathe.recipe.model import Recipe
from tunelathe.site.access import Access
from tunelathe.site.machine import Place

GOLDEN = {
    "data": "50d4c1897851",
    "base": "9c8fcb0f866a",
    "tokens": "6b583c0b97a8",
    "adapter": "ae4d16a9692d",
    "model": "370910ed6163",
    "base:quality": "bce82e1b4aca",
    "base:likelihood": "0ebda5cecf37",
    "tuned:quality": "f13df2310f6e",
    "tuned:likelihood": "dd240311e4ba",
    "small:checkpoint": "7ca648360977",
    "small": "8a65fa6a1cd4",
    "small:quality": "7b1286893f50",
    "small:fidelity": "6de504c0fba3",
    "small:speed": "ba589eb9d3a4",
    "tuned:speed": "fa5131d5b57d",
}


def keys(where="/data/rows.jsonl", pool=None, **train):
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
    return {
        s.name: Request(s.work, {name: "/".join(output) for name, output in s.reads.items()}).key[:12] for s in steps
    }


def test_keys_stay_as_they_were():
    assert keys() == GOLDEN


def test_placement_is_in_no_key():
    assert keys("s3://bucket/rows.jsonl", "gpus", processes=8, checkpoint_steps=5) == GOLDEN
