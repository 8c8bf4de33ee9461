"""Training on CUDA. `pytest tests/gpu` needs no download, and none of the pipeline's dependencies."""

import pytest
import torch

from tests.support.models import random_model, save_tiny_model
from tests.support.training import (
    disturb,
    examples_for,
    inputs_for,
    loss_and_gradient,
    noise,
    relative_error,
    row,
    train,
)
from tunelathe.evaluation.gpu_check import GpuCheck
from tunelathe.recipe.train import Lora
from tunelathe.train.adapter import add_adapter
from tunelathe.train.kernels.attention import FlexLayout
from tunelathe.train.kernels.head import target_log_probs
from tunelathe.train.scorer import Scorer

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

WIDE = {"hidden_size": 256, "head_dim": 64, "max_position_embeddings": 1024}
PROMPT = noise(0, 200)
ROWS = [row(PROMPT + noise(1, 150), 140), row(PROMPT + noise(2, 9), 9), row(noise(3, 300), 20), row(PROMPT[:20], 2)]


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {}),
        ("qwen3", {"num_attention_heads": 16, "num_key_value_heads": 8}),
        ("mistral", {"sliding_window": 60}),
        ("gemma2", {"sliding_window": 60, "attn_logit_softcapping": 0.5}),
    ],
)
def test_flex_attention_gives_the_padded_loss_and_gradient(model_type, settings):
    model = random_model(model_type, **WIDE | settings)
    add_adapter(model, Lora())
    disturb(model)
    scorer = Scorer(model.eval(), torch.device("cuda")).cuda()
    model.set_attn_implementation("eager")
    expected_loss, expected = loss_and_gradient(scorer, -scorer(ROWS).mean())

    scorer.choose_layout(ROWS[0], [])
    loss, gradient = loss_and_gradient(scorer, -scorer(ROWS).mean())

    assert scorer.layout is FlexLayout
    assert loss == pytest.approx(expected_loss, rel=1e-4)
    assert relative_error(gradient, expected) < 1e-3


@pytest.mark.parametrize("trained", [False, True])
def test_the_loss_never_holds_all_the_logits(trained):
    head = torch.nn.Linear(64, 2**17, bias=False, device="cuda").requires_grad_(trained)
    hidden = torch.randn(2**14, 64, device="cuda", requires_grad=True)
    torch.cuda.reset_peak_memory_stats()

    target_log_probs(head, hidden, torch.zeros(2**14, dtype=torch.long, device="cuda"), 2**17, None).sum().backward()

    assert torch.cuda.max_memory_allocated() < 2**14 * 2**17 * 4 / 2


@pytest.mark.parametrize(
    ("objective", "method"), [("sft", "lora"), ("sft", "full"), ("dpo", "lora"), ("kto", "lora"), ("rm", "lora")]
)
def test_each_objective_learns(objective, method, tmp_path):
    inputs = inputs_for(
        tmp_path, save_tiny_model(tmp_path / "model", initializer_range=0.02, **WIDE), examples_for(objective)
    )

    metrics, _ = train(inputs, objective=objective, method=method, epochs=30, learning_rate=2e-3, processes=1)

    assert metrics["notices"] == []
    assert metrics["losses"][-1] < 0.9 * metrics["losses"][0]


def test_the_whole_check_passes(tmp_path):
    found = GpuCheck(tmp_path, print).run()
    print(found)
    assert found["faults"] == []


def test_flex_attention_trains_heads_that_are_256_wide():
    model = random_model("gemma2", **WIDE | {"head_dim": 256}).to(torch.bfloat16)
    add_adapter(model, Lora())
    scorer, notices = Scorer(model.eval(), torch.device("cuda")).cuda(), []

    scorer.choose_layout(ROWS[0], notices)
    _, gradient = loss_and_gradient(scorer, -scorer(ROWS).mean())

    assert (scorer.layout, notices) == (FlexLayout, [])
    assert gradient.isfinite().all()
