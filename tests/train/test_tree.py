import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.models import random_model
from tests.support.training import disturb, loss_and_gradient, noise, padded_loss, row
from tunelathe.recipe.train import Lora
from tunelathe.train.adapter import add_adapter
from tunelathe.train.batching import micro_batches
from tunelathe.train.kernels import head
from tunelathe.train.kernels.attention import BlockLayout
from tunelathe.train.scorer import Scorer
from tunelathe.train.tree import build_tree

PROMPT = noise(0, 30)
BATCHES = {
    "identical": [row(PROMPT)] * 3,
    "prefixes of each other": [row(PROMPT[:10], 4), row(PROMPT), row(PROMPT[:12], 5), row(PROMPT[:11], 1)],
    "sharing nothing": [row([3 + seed, *noise(seed, 60 + 9 * seed)], 3 + seed) for seed in range(6)],
    "one prompt, several answers": [row(PROMPT + noise(seed, 70), 70) for seed in range(1, 6)],
    "answers of 2 and 50 tokens": [row(PROMPT + noise(1, 2), 2), row(PROMPT[:9] + noise(2, 50), 50)],
}
BATCHES["all at once"] = [sequence for batch in BATCHES.values() for sequence in batch]


@pytest.mark.parametrize("budget", [10_000, 100])
@pytest.mark.parametrize("name", BATCHES)
def test_trees_give_the_padded_loss_and_gradient(name, budget, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 320 * 40)
    monkeypatch.setitem(head._LOGITS_PER_SLICE, "cpu", 1)
    model, sequences = random_model(), BATCHES[name]
    add_adapter(model, Lora())
    disturb(model)
    expected_loss, expected = loss_and_gradient(model, padded_loss(model, sequences))

    scorer = Scorer(model, torch.device("cpu"))
    scorer.choose_layout(sequences[0], [])
    assert scorer.layout is BlockLayout
    (groups,) = micro_batches([[sequence] for sequence in sequences], budget, trees=True)
    parts = [scorer([sequences[index] for index in group]) for group in groups]
    loss, gradient = loss_and_gradient(model, -torch.cat(parts).mean())

    assert loss == pytest.approx(expected_loss, rel=1e-5)
    assert (gradient - expected).norm() / expected.norm() < 1e-4


def test_a_shared_prefix_is_computed_once():
    assert len(build_tree(BATCHES["identical"])) == 29
    assert len(build_tree(BATCHES["one prompt, several answers"])) == 30 + 5 * 69


def test_the_last_mlp_runs_only_where_there_is_a_target():
    model, sequences = random_model(), BATCHES["identical"]
    scorer = Scorer(model, torch.device("cpu"))
    scorer.choose_layout(sequences[0], [])
    nodes = []
    for block in (scorer.blocks[0], scorer.blocks[-1]):
        block.mlp.down_proj.register_forward_hook(lambda _, __, output: nodes.append(output.shape[1]))
    scorer(sequences)
    assert nodes == [29, 2]


def test_attention_cost_is_linear_in_unrelated_rows():
    def scores(count):
        tree = build_tree([row([seed, *noise(seed, 150)]) for seed in range(count)])
        layout, states = BlockLayout(tree), torch.zeros(1, 1, len(tree), 1)
        layout.attend(states, states, states, 1.0, None, None)
        return sum(mask.numel() for mask in layout.masks[None, states.device][0])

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
