"""Which devices a step takes, and that it gives them back."""

import gc
import types
import weakref

import pytest
import torch

from tests.support.training import examples_for, inputs_for, train
from tunelathe.errors import InputError
from tunelathe.models import load
from tunelathe.pipeline.execute import Request, execute
from tunelathe.recipe.train import Train
from tunelathe.site.model import Pool
from tunelathe.store.store import open_store
from tunelathe.train import model as training_model
from tunelathe.work.kinds import Finetune


@pytest.fixture
def inputs(tiny_model, tmp_path):
    return inputs_for(tmp_path, tiny_model, examples_for("sft"))


@pytest.mark.parametrize(
    ("pool", "variable", "message"),
    [
        ({"labels": ["gpu"]}, "all", "NVIDIA_VISIBLE_DEVICES set, but torch .* cannot use CUDA"),
        ({"gpus": 2}, "", "declares a GPU for this pool, but torch .* cannot use CUDA"),
        ({"gpu": "H100"}, "", "declares a GPU"),
    ],
)
def test_a_gpu_pool_whose_cuda_is_broken_refuses_to_train(pool, variable, message, inputs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", variable)
    with pytest.raises(InputError, match=message):
        train(inputs, {"machine": Pool(**pool).machine})


def test_a_label_alone_on_a_machine_with_no_gpu_gets_a_notice(inputs, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr("tunelathe.hardware.sign_of_a_gpu", lambda: None)
    (notice,) = train(inputs, {"machine": Pool(labels=["gpu"]).machine})[0]["notices"]
    assert "training ran on the CPU" in notice


def test_no_weight_outlives_its_step(inputs, monkeypatch):
    weights, store = [], open_store()

    def watched(*arguments, **options):
        model = load.load_model(*arguments, **options)
        weights.extend(map(weakref.ref, model.parameters()))
        return model

    monkeypatch.setattr(training_model, "load_model", watched)
    request = Request(Finetune(train=Train()), {name: store.blobs.put_folder(path) for name, path in inputs.items()})
    gc.disable()
    try:
        execute(request, store, lambda event: None)
        assert weights
        assert not [weight for weight in weights if weight() is not None]
    finally:
        gc.enable()


@pytest.mark.parametrize(("gpus", "megabytes", "is_spread"), [(2, 0.2, True), (2, 1, False), (1, 0.2, False)])
def test_a_model_too_large_for_one_gpu_is_scored_on_all(gpus, megabytes, is_spread, tiny_model, monkeypatch):
    asked = {}

    def from_pretrained(folder, **options):
        asked.update(options)
        return torch.nn.Module(), {"missing_keys": []}

    monkeypatch.setattr(load, "best_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(load, "auto_class", lambda config: types.SimpleNamespace(from_pretrained=from_pretrained))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: types.SimpleNamespace(total_memory=megabytes * 1e6)
    )

    load.load_model(tiny_model, dtype=torch.bfloat16)

    assert asked["device_map"] == ("auto" if is_spread else {"": torch.device("cuda")})
