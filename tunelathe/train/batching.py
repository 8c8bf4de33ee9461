"""Decides which examples make up each step, and cuts a step into micro-batches for each process."""

import itertools
from collections.abc import Iterator

import numpy as np

from tunelathe.data.tokens import Sequence
from tunelathe.recipe.train import Train
from tunelathe.train.tree import added_nodes

TokenizedExample = list[Sequence]


def step_examples(examples: int, settings: Train, start: int = 0) -> Iterator[list[int]]:
    """The examples of each step from `start` on. They follow from the seed alone, so resuming needs no saved order."""
    per_epoch = settings.steps_per_epoch(examples)
    for epoch, steps in itertools.groupby(range(start, settings.total_steps(examples)), lambda s: s // per_epoch):
        order = np.random.default_rng([settings.seed, epoch]).permutation(examples)
        for step in steps:
            first = step % per_epoch * settings.batch_size
            yield order[first : first + settings.batch_size].tolist()


def in_batches(examples: int, size: int) -> list[list[int]]:
    return [list(range(start, min(start + size, examples))) for start in range(0, examples, size)]


def shared_tokens(examples: list[TokenizedExample]) -> int:
    """How many tokens an example usually has in common with its neighbour in a tree."""
    ordered = sorted(examples, key=lambda example: example[0].input_ids)
    alone = [added_nodes([example])[0] for example in ordered]
    return int(np.median(np.subtract(alone, added_nodes(ordered))[1:])) if len(ordered) > 1 else 0


def micro_batches(
    examples: list[TokenizedExample], budget: int, *, trees: bool, processes: int = 1
) -> list[list[list[int]]]:
    """For each process, groups of indexes that cost at most `budget` tokens each, or hold one example.

    Every process gets as many groups, some of them empty, because one that ran fewer would leave the others hanging.
    """
    # Neighbours share most in a tree, and waste least padding without one.
    order = sorted(range(len(examples)), key=lambda i: examples[i][0].input_ids if trees else [_longest(examples[i])])
    costs = [sum(len(sequence.input_ids) for sequence in examples[index]) for index in order]
    middles = (np.cumsum(costs) - np.divide(costs, 2)) * processes // sum(costs)
    shares = [
        [index for index, owner in zip(order, middles, strict=True) if owner == rank] for rank in range(processes)
    ]
    groups = [_even_groups(share, examples, budget, trees) for share in shares]
    return [share + [[]] * (max(map(len, groups)) - len(share)) for share in groups]


def _even_groups(order: list[int], examples: list[TokenizedExample], budget: int, trees: bool) -> list[list[int]]:
    """Make as few groups as the budget allows, and then as small as that number allows: a short last one is slow."""
    ordered = [examples[index] for index in order]
    added = added_nodes(ordered) if trees else []
    alone = [added_nodes([example])[0] for example in ordered] if trees else []

    def cut(limit: int) -> list[list[int]]:
        groups: list[list[int]] = []
        used = 0
        for place, example in enumerate(ordered):
            used += added[place] if trees else len(example)
            if not groups or (used if trees else used * _longest(example)) > limit:
                groups.append([])
                used = alone[place] if trees else len(example)
            groups[-1].append(order[place])
        return groups

    best = cut(budget)
    for tenths in range(9, 4, -1):
        if len(smaller := cut(budget * tenths // 10)) == len(best):
            best = smaller
    return best


def _longest(example: TokenizedExample) -> int:
    return max(len(sequence.input_ids) for sequence in example)
