"""Merges token sequences into a prefix tree, laid out depth first as one flat sequence.

A token's position is its depth, and token q sees token k when `k <= q < end[k]`. There is no padding, and a prefix
that several sequences share is computed once.
"""

from dataclasses import dataclass, replace

import numpy as np
import numpy.typing as npt

from tunelathe.data.tokens import Sequence

Integers = npt.NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    tokens: Integers
    depth: Integers
    end: Integers
    """For each node, the first node after its subtree."""
    target_node: Integers
    """The node that predicts each target, in the order of the sequences given. A node may have several."""
    target_token: Integers

    def __len__(self) -> int:
        return len(self.tokens)

    def padded_to(self, size: int) -> "Tree":
        """This tree with more roots at its end, which see only themselves and predict nothing."""
        more = size - len(self)
        tokens, depth = np.pad(self.tokens, (0, more), "edge"), np.pad(self.depth, (0, more))
        return replace(self, tokens=tokens, depth=depth, end=np.append(self.end, np.arange(len(self), size) + 1))


def build_tree(sequences: list[Sequence]) -> Tree:
    inputs = [np.array(_inputs(sequence), np.int64) for sequence in sequences]
    paths: dict[int, Integers] = {}
    tokens, depth = [], []
    size, previous, previous_path = 0, np.empty(0, np.int64), np.empty(0, np.int64)
    # Sorted sequences visit a trie depth first, and each shares most with the one before it.
    for index in _sorted_order(sequences):
        shared = _shared_length(previous, inputs[index])
        new = len(inputs[index]) - shared
        paths[index] = np.concatenate([previous_path[:shared], np.arange(size, size + new)])
        tokens.append(inputs[index][shared:])
        depth.append(np.arange(shared, shared + new))
        size, previous, previous_path = size + new, inputs[index], paths[index]
    end = np.zeros(size, np.int64)
    nodes, targets = [], []
    for index, sequence in enumerate(sequences):
        path, places = paths[index], np.flatnonzero(sequence.trained)
        end[path] = np.maximum(end[path], path[-1] + 1)
        nodes.append(path[places - 1])
        targets.append(np.array(sequence.input_ids)[places])
    return Tree(np.concatenate(tokens), np.concatenate(depth), end, np.concatenate(nodes), np.concatenate(targets))


def added_nodes(examples: list[list[Sequence]]) -> list[int]:
    """How many nodes each example adds to a tree that holds those before it, at most."""
    counts, previous = [], np.empty(0, np.int64)
    for example in examples:
        counts.append(0)
        for index in _sorted_order(example):
            inputs = np.array(_inputs(example[index]), np.int64)
            counts[-1] += len(inputs) - _shared_length(previous, inputs)
            previous = inputs
    return counts


def _inputs(sequence: Sequence) -> list[int]:
    """The tokens that come before some target. The last target itself predicts nothing."""
    return sequence.input_ids[: -1 - sequence.trained[::-1].index(True)]


def _sorted_order(sequences: list[Sequence]) -> list[int]:
    return sorted(range(len(sequences)), key=lambda index: _inputs(sequences[index]))


def _shared_length(first: Integers, second: Integers) -> int:
    length = min(len(first), len(second))
    differences = np.flatnonzero(first[:length] != second[:length])
    return int(differences[0]) if len(differences) else length
