"""What a CPU can show of FlexAttention: its block mask, how often it compiles, and Inductor's lowering for an H100."""

import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support.inductor import compiler
from tests.support.training import noise, row
from tunelathe.train.kernels.attention import FlexLayout, block_mask
from tunelathe.train.tree import build_tree

HEADS = {  # for queries, for keys, their width, the window and the soft cap
    "Llama 3 8B": (32, 8, 128, None, None),
    "Llama 3 70B": (64, 8, 128, None, None),
    "Qwen3 1.7B": (16, 8, 128, None, None),
    "Qwen3 14B": (40, 8, 128, None, None),
    "Mistral 7B": (32, 8, 128, 4096, None),
    "Gemma 2 9B": (16, 8, 256, 4096, 50.0),
    "Gemma 3 1B": (4, 1, 256, 512, None),
    "Gemma 3 27B": (32, 16, 128, 1024, None),
}


def tree_of(seed, rows, shared, longest):
    lengths = np.random.default_rng(seed).integers(3, longest, rows).tolist()
    return build_tree([row(noise(n % 2, shared) + noise(seed + n + 2, length)) for n, length in enumerate(lengths)])


def attend(tree, name, *, trains=True, frozen_keys=False, window=...):
    """One layer's attention on the meta device, with its tensors laid out as transformers lays them out."""
    queries, keys, width, usual_window, cap = HEADS[name]
    layout = FlexLayout(tree)
    states = [
        torch.empty(1, len(layout.tree), heads, width, device="meta", dtype=torch.bfloat16).transpose(1, 2)
        for heads in (queries, keys, keys)
    ]
    for state in states[:: 1 + frozen_keys]:
        state.requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        output = layout.attend(*states, width**-0.5, usual_window if window is ... else window, cap)
    assert output.shape == (1, len(layout.tree), queries, width)
    return output


@pytest.mark.slow
@pytest.mark.parametrize("name", HEADS)
@pytest.mark.parametrize("trees", [(0, 3, 20, 20), (1, 40, 300, 700)], ids=["short", "long"])
def test_inductor_has_a_kernel_for_each_pass(name, trees):
    with compiler() as made:
        attend(tree_of(*trees), name, trains=False)
        attend(tree_of(*trees), name).sum().backward()
    assert made.kernels == ["flex_attention", "flex_attention", "flex_attention_backward"]


@pytest.mark.slow
@pytest.mark.long
def test_500_varied_batches_compile_three_times():
    random = np.random.default_rng(0)
    with compiler() as made:
        for seed in range(500):
            tree = tree_of(
                seed, random.choice([1, 2, 8, 30]), random.choice([0, 100, 900]), random.choice([4, 99, 600])
            )
            attend(tree, "Gemma 2 9B", trains=seed % 5 > 0, frozen_keys=seed % 3 == 0, window=[None, 4096][seed % 2])
    assert len(made.graphs) == 3


@pytest.mark.parametrize("window", [None, 1, 100, 128, 300])
@pytest.mark.parametrize("trees", [(0, 1, 0, 9), (1, 9, 0, 300), (2, 8, 600, 400), (3, 3, 256, 900), (4, 60, 130, 9)])
def test_the_block_mask_is_the_dense_one(trees, window):
    tree = FlexLayout(tree_of(*trees)).tree
    mask, nodes = block_mask(tree, window, torch.device("cpu")), torch.arange(len(tree))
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
        block_mask(tree, 4096, torch.device("cpu"))
    by_numpy = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(f"{(by_torch.total + by_numpy) / 1e6:.0f} MB")
    assert by_torch.total + by_numpy < 100e6
