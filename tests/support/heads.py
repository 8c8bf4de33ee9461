"""The attention heads of well-known models, and one layer's call with them on tensors that hold nothing."""

import numpy as np
import torch

from tests.support.training import noise, row
from tunelathe.train.kernels.attention import FlexLayout
from tunelathe.train.tree import build_tree

HEADS = {  # for queries, for keys, their width, the window and the soft cap
    "Llama 3 8B": (32, 8, 128, None, None),
    "Llama 3 70B": (64, 8, 128, None, None),
    "Qwen3 1.7B": (16, 8, 128, None, None),
    "Qwen3 8B": (32, 8, 128, None, None),
    "Qwen3 14B": (40, 8, 128, None, None),
    "Mistral 7B": (32, 8, 128, 4096, None),
    "Gemma 2 9B": (16, 8, 256, 4096, 50.0),
    "Gemma 3 1B": (4, 1, 256, 512, None),
    "Gemma 3 27B": (32, 16, 128, 1024, None),
}


def tree_of(seed, rows, shared, longest):
    lengths = np.random.default_rng(seed).integers(3, longest, rows).tolist()
    return build_tree([row(noise(n % 2, shared) + noise(seed + n + 2, length)) for n, length in enumerate(lengths)])


def states_for(layout, name):
    """A layer's queries, keys and values on the meta device, laid out as transformers lays them out."""
    queries, keys, width, _, _ = HEADS[name]
    return [
        torch.empty(1, len(layout.tree), heads, width, device="meta", dtype=torch.bfloat16).transpose(1, 2)
        for heads in (queries, keys, keys)
    ]


def attend(tree, name, *, trains=True, frozen_keys=False, window=...):
    """One layer's attention over a tree."""
    queries, _, width, usual_window, cap = HEADS[name]
    layout = FlexLayout(tree)
    states = states_for(layout, name)
    for state in states[:: 1 + frozen_keys]:
        state.requires_grad_(trains)
    with torch.set_grad_enabled(trains):
        output = layout.attend(*states, width**-0.5, usual_window if window is ... else window, cap)
    assert output.shape == (1, len(layout.tree), queries, width)
    return output
