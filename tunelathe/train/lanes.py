"""Runs a step's micro-batches in two lanes, each on half of a CPU's threads.

Threads that share one operation wait for each other after it, and all wait while Python prepares the next. Which lane
runs what follows from the examples alone, so the result does not depend on timing.
"""

import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

import torch
from torch import Tensor
from torch.nn import Parameter

from tunelathe.models.portable import rope_of
from tunelathe.train.batching import Example, micro_batches
from tunelathe.train.fused import FAMILIES
from tunelathe.train.scorer import Scorer
from tunelathe.train.tree import added_nodes

Groups = list[list[int]]
T = TypeVar("T")

# Smaller micro-batches share fewer prefixes, and one lane ends first. Lanes are worth about this much more work.
_MOST_WORK = 1.15
_MOST_OVER_BUDGET = 1.25
_MOST_MICRO_BATCHES = 64  # beyond this, sharing them out exactly would itself take seconds


def can_use_lanes(scorer: Scorer) -> bool:
    """Only for models whose forward pass is known to change nothing in them."""
    return (
        scorer.device.type == "cpu"
        and torch.get_num_threads() % 2 == 0
        and scorer.layout is not None
        and type(scorer.model).__name__.removesuffix("ForCausalLM") in FAMILIES
        and rope_of(scorer.model.config.to_dict())["rope_type"] not in ("dynamic", "longrope")
    )


def share_out(examples: list[Example], in_turn: Groups, budget: int) -> tuple[Groups, Groups] | None:
    """Each lane's micro-batches, or None if running `in_turn` is about as fast or needs much less memory."""

    def nodes(group: list[int]) -> int:
        return sum(added_nodes([examples[index] for index in group]))

    if not 2 <= len(in_turn) <= _MOST_MICRO_BATCHES:
        return None
    groups = sorted(micro_batches(examples, budget // 2, trees=True)[0], key=nodes, reverse=True)
    sizes = [nodes(group) for group in groups]
    load, lighter = _nearest_half(sizes)
    is_faster = 2 * (sum(sizes) - load) <= _MOST_WORK * sum(map(nodes, in_turn))
    fits = sizes[0] + statistics.median(sizes) <= _MOST_OVER_BUDGET * budget
    first, second = ([group for at, group in enumerate(groups) if (at in lighter) == side] for side in (False, True))
    return (first, second[::-1]) if is_faster and fits else None  # one's largest meets the other's smallest


def _nearest_half(sizes: list[int]) -> tuple[int, tuple[int, ...]]:
    """The largest sum of some of them that is at most half of all, and their places."""
    half = sum(sizes) // 2
    reached: dict[int, tuple[int, ...]] = {0: ()}
    for place, size in enumerate(sizes):
        reached = {total + size: (*some, place) for total, some in reached.items() if total + size <= half} | reached
    return max(reached.items())


class Lanes:
    def __init__(self) -> None:
        threads = torch.get_num_threads()
        self._workers = [ThreadPoolExecutor(1), ThreadPoolExecutor(1)]
        for worker in self._workers:
            worker.submit(torch.get_num_threads).result()  # a thread's first call would undo the next
            worker.submit(torch.set_num_threads, threads // 2).result()
        torch.set_num_threads(threads)  # the last number set is also what new threads start with

    def run(self, work: Callable[[Groups], T], shares: tuple[Groups, Groups]) -> list[T]:
        futures = [worker.submit(work, share) for worker, share in zip(self._workers, shares, strict=True)]
        wait(futures)
        return [future.result() for future in futures]

    def backward(
        self, loss_of: Callable[[list[int]], Tensor], shares: tuple[Groups, Groups], parameters: list[Parameter]
    ) -> float:
        """Adds the gradients to the parameters' in a fixed order, and returns the summed loss."""

        def summed(groups: Groups) -> tuple[float, list[Tensor]]:
            total, sums = 0.0, [torch.zeros_like(parameter) for parameter in parameters]
            for group in groups:
                loss = loss_of(group)
                total += loss.item()
                for into, gradient in zip(sums, torch.autograd.grad(loss, parameters, allow_unused=True), strict=True):
                    if gradient is not None:
                        into.add_(gradient)
            return total, sums

        (first_loss, first), (second_loss, second) = self.run(summed, shares)
        for parameter, one, other in zip(parameters, first, second, strict=True):
            parameter.grad = one.add_(other) if parameter.grad is None else parameter.grad.add_(one).add_(other)
        return first_loss + second_loss
