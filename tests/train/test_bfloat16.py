"""The loop in bfloat16, and when a CPU chooses it."""

import pytest
import torch

from tests.support.models import random_model, save_tiny_model
from tests.support.training import examples_for, inputs_for, noise, row, train
from tunelathe.recipe.train import Lora
from tunelathe.train.adapter import add_adapter
from tunelathe.train.scorer import Scorer


@pytest.mark.parametrize(
    ("objective", "method"), [("sft", "lora"), ("sft", "full"), ("dpo", "lora"), ("kto", "lora"), ("rm", "lora")]
)
def test_each_objective_follows_its_float32_losses(objective, method, tmp_path):
    inputs = inputs_for(tmp_path, save_tiny_model(tmp_path / "model"), examples_for(objective))
    settings = {"objective": objective, "method": method, "epochs": 8, "learning_rate": 1e-3}
    exact = train(inputs, **settings)[0]["losses"]

    metrics, _ = train(inputs, dtype="bfloat16", **settings)

    assert metrics["notices"] == []
    assert metrics["losses"] != exact
    assert metrics["losses"] == pytest.approx(exact, abs=0.1 * (exact[0] - exact[-1]))


@pytest.mark.parametrize(
    ("model_type", "settings", "passes"),
    [
        ("llama", {"initializer_range": 0.02}, True),
        ("llama", {"initializer_range": 0.4}, True),  # which rounding alone moves by more than 0.1
        ("granite", {"logits_scaling": 1.1}, False),  # a fault that moves it by less than that
    ],
)
def test_the_self_check_allows_for_the_models_own_rounding_and_no_more(model_type, settings, passes):
    model = random_model(model_type, **settings).bfloat16()
    add_adapter(model, Lora())
    scorer = Scorer(model, torch.device("cpu"))
    scorer.choose_layout(row(noise(0, 60)), [])
    assert bool(scorer.layout) == passes
