"""Whatever layout a model ends up with, it gives the loss and gradient of the model's own eager forward pass."""

import pytest
import torch

from tests.support.families import FACTORS, rope
from tests.support.models import random_model, save_tiny_model
from tests.support.training import (
    disturb,
    examples_for,
    inputs_for,
    loss_and_gradient,
    noise,
    padded_loss,
    relative_error,
    row,
    train,
    training_for,
)
from tunelathe.recipe.train import Lora
from tunelathe.train.adapter import add_adapter
from tunelathe.train.kernels.attention import BlockLayout, FlexLayout
from tunelathe.train.scorer import Scorer

FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True}, True),
    "mistral": ("mistral", {"sliding_window": 60}, True),
    "gemma2": (
        "gemma2",
        {"head_dim": 16, "sliding_window": 60, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 2.0},
        True,
    ),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 60, "max_window_layers": 1}, True),
    "qwen3": ("qwen3", {"head_dim": 32}, True),
    "smollm3": ("smollm3", {"no_rope_layers": [1, 0], "use_sliding_window": True, "sliding_window": 60}, True),
    "gemma": ("gemma", {"head_dim": 16}, True),
    "phi3": ("phi3", {"resid_pdrop": 0.5, "sliding_window": 60}, True),
    "gpt2": ("gpt2", {}, True),
    "gptj": ("gptj", {"rotary_dim": 8}, None),
    "falcon": ("falcon", {}, None),
    "falcon with ALiBi": ("falcon", {"alibi": True}, False),
    "granite, which scales its logits": ("granite", {"logits_scaling": 4.0}, False),
}
PROMPT = noise(0, 70)
ROWS = [row(PROMPT + noise(1, 50), 45), row(PROMPT + noise(2, 9), 9), row(noise(3, 100), 20), row(PROMPT[:20], 2)]


def scorer_for(name):
    model_type, settings, _ = FAMILIES[name]
    model = random_model(model_type, **settings)
    add_adapter(model, Lora())
    disturb(model)
    model.eval().set_attn_implementation("eager")
    return Scorer(model, torch.device("cpu"))


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("name", FAMILIES)
def test_trees_match_plain_batches_or_fall_back_and_say_so(name, recompute):
    scorer, notices = scorer_for(name), []
    expected_loss, expected = loss_and_gradient(scorer, padded_loss(scorer.model, ROWS))

    scorer.choose_layout(ROWS[0], notices)
    if recompute:
        scorer.recompute_activations()
    loss, gradient = loss_and_gradient(scorer, -scorer(ROWS).mean())

    assert FAMILIES[name][2] in (None, scorer.layout is BlockLayout)
    assert ["padded batches" in notice for notice in notices] == ([] if scorer.layout else [True])
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert relative_error(gradient, expected) < 1e-4


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma2"])
@torch.no_grad()
def test_flex_attentions_mask_is_the_same_tree(name):
    """Forward only and not compiled, which is all that a CPU can show of it."""
    scorer = scorer_for(name)
    scorer.choose_layout(ROWS[0], [])
    expected = scorer(ROWS)
    scorer.layout = FlexLayout
    assert relative_error(scorer(ROWS), expected) < 1e-5


@pytest.mark.parametrize(("trains", "layout"), [(True, BlockLayout), (False, FlexLayout)])
def test_a_layout_with_no_backward_pass_only_scores(trains, layout, monkeypatch):
    """A CPU has Flex's forward pass alone, as does a card that its backward kernel does not fit."""
    monkeypatch.setattr("tunelathe.train.scorer.layouts_for", lambda _: (FlexLayout, BlockLayout))
    scorer, notices = scorer_for("gemma2"), []

    scorer.choose_layout(ROWS[0], notices, trains=trains)

    assert scorer.layout is layout
    assert ["without FlexAttention" in notice for notice in notices] == [True] * trains
    assert all(weight.grad is None for weight in scorer.parameters())


def test_a_window_that_attention_is_not_told_of_forces_the_fallback():
    scorer = scorer_for("llama")
    scorer.model.config.sliding_window = 100
    scorer.choose_layout(ROWS[0], [])
    assert scorer.layout is None


def test_the_fallback_is_the_models_own_code_and_names_its_cause(monkeypatch):
    def broken(*_):
        raise RuntimeError("no kernel")

    monkeypatch.setattr("tunelathe.train.kernels.functions.Adapted.project", broken)
    scorer, notices = scorer_for("llama"), []
    expected = padded_loss(scorer.model, ROWS).item()

    scorer.choose_layout(ROWS[0], notices)

    assert "(RuntimeError: no kernel), so it runs on padded batches" in notices[0]
    assert -scorer(ROWS).mean().item() == pytest.approx(expected, rel=1e-5)


def test_under_longrope_a_row_scores_as_it_does_alone(tmp_path):
    settings = rope("longrope", **FACTORS) | {"original_max_position_embeddings": 64}
    examples = [[row(noise(length, length), 10)] for length in (30, 100)]
    passes = training_for(inputs_for(tmp_path, save_tiny_model(tmp_path / "m", "phi3", **settings), examples)).passes
    assert relative_error(passes.sides(examples)[0], passes.sides(examples[:1])[0]) < 1e-6


def test_a_reward_head_fits_a_projected_hidden_state(tmp_path):
    model = save_tiny_model(tmp_path / "m", "opt", ffn_dim=128, word_embed_proj_dim=32)
    assert len(train(inputs_for(tmp_path, model, examples_for("rm")), objective="rm")[0]["losses"]) == 1


def test_keys_without_effect_are_noticed(tiny_model, tmp_path):
    inputs = inputs_for(tmp_path, tiny_model, examples_for("sft"))
    notices = training_for(inputs, method="full", lora={"rank": 4}, beta=0.5, warmup=100).notices
    assert [notice.split()[0] for notice in notices] == ["train.lora", "train.beta", "train.warmup"]
