import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import random_model
from tunelathe.data.tokens import Sequence
from tunelathe.recipe.train import Lora
from tunelathe.train import forward
from tunelathe.train.adapter import add_adapter
from tunelathe.train.attention import IMPLEMENTATION, TreeLayout
from tunelathe.train.tree import build_tree, micro_batches


def row(ids, answer=2):
    return Sequence(list(ids), [False] * (len(ids) - answer) + [True] * answer)


def noise(seed, length):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


PROMPT = noise(0, 30)
BATCHES = {
    "identical": [row(PROMPT)] * 3,
    "prefixes of each other": [row(PROMPT[:10], 4), row(PROMPT), row(PROMPT[:12], 5), row(PROMPT[:11], 1)],
    "sharing nothing": [row([3 + seed, *noise(seed, 60 + 9 * seed)], 3 + seed) for seed in range(6)],
    "one prompt, several answers": [row(PROMPT + noise(seed, 70), 70) for seed in range(1, 6)],
    "answers of 2 and 50 tokens": [row(PROMPT + noise(1, 2), 2), row(PROMPT[:9] + noise(2, 50), 50)],
}
BATCHES["all at once"] = [sequence for batch in BATCHES.values() for sequence in batch]


def padded_loss(model, sequences):
    """transformers' own loss on a right-padded batch."""
    width = max(len(sequence.input_ids) for sequence in sequences)

    def padded(rows, filler):
        return torch.tensor([values + [filler] * (width - len(values)) for values in rows])

    ids = padded([sequence.input_ids for sequence in sequences], 2)
    labels = ids.where(padded([sequence.trained for sequence in sequences], False), -100)
    return model(input_ids=ids, attention_mask=padded([[1] * len(s.trained) for s in sequences], 0), labels=labels).loss


def loss_and_gradient(model, loss):
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


@pytest.mark.parametrize("budget", [10_000, 100])
@pytest.mark.parametrize("name", BATCHES)
def test_trees_give_the_padded_loss_and_gradient(name, budget, monkeypatch):
    monkeypatch.setattr(forward, "_LOGITS_PER_CHUNK", 320 * 40)
    model, sequences = random_model(), BATCHES[name]
    add_adapter(model, Lora())
    for parameter in model.parameters():
        if parameter.requires_grad:  # B starts at zero, which would hide A's gradient
            torch.nn.init.normal_(parameter, std=0.05)
    expected_loss, expected = loss_and_gradient(model, padded_loss(model, sequences))

    model.set_attn_implementation(IMPLEMENTATION)
    parts = [forward.tree_forward(model, group).log_probs for group in micro_batches(sequences, budget)]
    loss, gradient = loss_and_gradient(model, -torch.cat(parts).mean())

    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert (gradient - expected).norm() / expected.norm() < 1e-4


def test_a_shared_prefix_is_computed_once():
    assert len(build_tree(BATCHES["identical"])) == 29
    assert len(build_tree(BATCHES["one prompt, several answers"])) == 30 + 5 * 69


def test_attention_cost_is_linear_in_unrelated_rows():
    def scores(count):
        tree = build_tree([row([seed, *noise(seed, 150)]) for seed in range(count)])
        return sum(mask.numel() for mask in TreeLayout(tree, torch.device("cpu")).masks(None))

    assert scores(40) == 10 * scores(4)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 2), min_size=2, max_size=7), min_size=1, max_size=8))
def test_each_target_sees_exactly_its_own_prefix(rows):
    tree = build_tree([row(ids, len(ids) - 1) for ids in rows])
    nodes = np.arange(len(tree))
    seen = [tree.tokens[(nodes <= node) & (node < tree.end)].tolist() for node in tree.target_node]
    assert seen == [ids[:place] for ids in rows for place in range(1, len(ids))]
    assert tree.target_token.tolist() == [token for ids in rows for token in ids[1:]]
    assert len(tree) == len({tuple(prefix) for prefix in seen})
