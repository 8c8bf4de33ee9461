"""What a CPU can show of FlexAttention: its block mask, how often it compiles, and Inductor's lowering to kernels."""

import re
import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.heads import HEADS, attend, states_for, tree_of
from tests.support.inductor import card, compiler
from tests.support.training import noise, row
from tunelathe.train.kernels.attention import FlexLayout, block_mask, kernel_options
from tunelathe.train.tree import build_tree


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("trees", [(0, 3, 20, 20), (1, 40, 300, 700)], ids=["short", "long"])
def test_inductor_has_a_kernel_for_each_pass(name, trees):
    with compiler() as made:
        attend(tree_of(*trees), name, trains=False)
        attend(tree_of(*trees), name).sum().backward()
    assert made.kernels == ["flex_attention", "flex_attention", "flex_attention_backward"]


def test_wide_heads_get_small_backward_tiles_on_an_l4():
    with compiler(89) as made:
        attend(tree_of(0, 3, 20, 20), "Gemma 3 1B").sum().backward()
    tiles = dict(re.findall(r"BLOCK_([MN][12]) : tl.constexpr = (\d+)", made.sources[-1]))
    assert tiles == {"M1": "32", "N1": "32", "M2": "32", "N2": "32"}


@pytest.mark.slow
def test_trying_the_backward_pass_compiles_nothing_that_training_would_not():
    layout = FlexLayout(tree_of(0, 3, 20, 20))
    with compiler(89) as made:
        layout.try_backward(*states_for(layout, "Gemma 3 1B"), 256**-0.5, 512, None)
        attend(tree_of(1, 40, 300, 700), "Gemma 3 1B").sum().backward()
    assert made.kernels == ["flex_attention", "flex_attention_backward"]


@pytest.mark.parametrize(
    ("sm", "width", "dtype", "are_ours"),
    [
        *((sm, 256, torch.bfloat16, True) for sm in (86, 89, 120)),
        *((sm, 256, torch.bfloat16, False) for sm in (80, 90, 100)),
        (89, 128, torch.bfloat16, False),
        (89, 192, torch.bfloat16, True),
        (89, 512, torch.bfloat16, False),
        (89, 256, torch.float32, False),
    ],
)
def test_inductor_keeps_its_own_tiles_where_they_fit(sm, width, dtype, are_ours, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card(sm))
    options = kernel_options(torch.empty(1, 1, 256, width, dtype=dtype, device="meta"))
    assert ("bwd_BLOCK_M1" in options) == are_ours


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("sm", [89, 90])
def test_500_varied_batches_compile_three_times(sm):
    random = np.random.default_rng(0)
    with compiler(sm) as made:
        for seed in range(500):
            tree = tree_of(
                seed, random.choice([1, 2, 8, 30]), random.choice([0, 100, 900]), random.choice([4, 99, 600])
            )
            attend(tree, "Gemma 2 9B", trains=seed % 5 > 0, frozen_keys=seed % 3 == 0, window=[None, 4096][seed % 2])
    assert len(made.graphs) == 3


@pytest.mark.parametrize("window", [None, 1, 100, 128, 300])
@pytest.mark.parametrize("trees", [(0, 1, 0, 9), (1, 9, 0, 300), (2, 8, 600, 400), (3, 3, 256, 900), (4, 60, 130, 9)])
def test_the_block_mask_is_the_dense_one(trees, window):
    layout = FlexLayout(tree_of(*trees))
    tree = layout.tree
    mask, nodes = block_mask(layout.nodes, window), torch.arange(len(tree))
    dense = np.eye(len(tree), dtype=bool)
    path = []
    for node, depth in enumerate(tree.depth):  # in depth-first order, a node's ancestors are the last at each depth
        path[depth:] = [node]
        dense[node, path[-(window or len(path)) :]] = True

    def listed(counts, indices):
        tiles = torch.zeros(indices.shape[-2:], dtype=torch.bool)
        for place, count in enumerate(counts[0, 0]):
            tiles[place, indices[0, 0, place, :count]] = True
        return tiles.repeat_interleave(128, 0).repeat_interleave(128, 1)

    rule = mask.mask_mod(0, 0, nodes[:, None], nodes)
    forward = listed(mask.kv_num_blocks, mask.kv_indices), listed(mask.full_kv_num_blocks, mask.full_kv_indices)
    backward = listed(mask.q_num_blocks, mask.q_indices).T, listed(mask.full_q_num_blocks, mask.full_q_indices).T
    for partly, fully in (forward, backward):
        assert not (partly & fully).any()
        assert np.array_equal((partly & rule | fully).numpy(), dense)
    if window is None:
        needed = dense.reshape(len(tree) // 128, 128, -1, 128).any((1, 3))
        assert mask.kv_num_blocks.sum() + mask.full_kv_num_blocks.sum() == needed.sum()


def test_the_mask_of_64000_nodes_takes_under_100_mb():
    class Allocations(TorchDispatchMode):
        total = 0

        def __torch_dispatch__(self, function, types, arguments=(), keywords=None):
            result = function(*arguments, **keywords or {})
            self.total += sum(each.untyped_storage().nbytes() for each in tree_leaves(result) if torch.is_tensor(each))
            return result

    tree = build_tree([row([n + 3, *noise(n, 1000)]) for n in range(64)])
    assert len(tree) == 64_000
    tracemalloc.start()
    with Allocations() as by_torch:  # as if none were ever freed
        block_mask(FlexLayout(tree).nodes, 4096)
    by_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{(by_torch.total + by_numpy) / 1e6:.0f} MB")
    assert by_torch.total + by_numpy < 100e6
