"""Replays a model's passes as CUDA graphs, since Python cannot launch a small model's kernels as fast as they run."""

import time
import warnings
from typing import Any

import torch
from torch import Tensor

from tunelathe.train.kernels.attention import Layout

_MOST_WAITING = 0.2
"""A pass is slow to launch if the GPU then needs less than this share of that time to finish it."""


class Graphs:
    """Gives a model's last hidden states for a tree, with the same bits whether or not it replays a recording.

    Once a tree has been slow to launch, each size up to its own is recorded when it first comes. Each backward pass
    must come before the next forward one, since all recordings share their memory.
    """

    def __init__(self, model: torch.nn.Module, most_nodes: int) -> None:
        self._model = model
        self._most_nodes = most_nodes
        self._trained = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self._gradient = torch.cat([weight.detach().flatten() for weight in self._trained.values()])
        self._largest: Layout | None = None
        """Of those that were slow to launch."""
        self.recordings: dict[int, _Recording] = {}

    def can_record(self, layout: Layout) -> bool:
        """Whether the passes never wait for the GPU. Dynamic RoPE does, for one, to learn the longest position."""
        weights = list(self._trained.values())
        before = torch.cuda.get_sync_debug_mode()
        try:
            for mode in ("default", "error"):  # compiling waits, so that is done first
                with warnings.catch_warnings(action="ignore"):
                    torch.cuda.set_sync_debug_mode(mode)
                torch.autograd.grad(self._run(layout).sum(), weights, allow_unused=True)
        except RuntimeError:
            return False
        finally:
            torch.cuda.set_sync_debug_mode(before)
        return True

    def __call__(self, layout: Layout) -> Tensor:
        size = len(layout.tree)
        if size > self._most_nodes:
            return self._run(layout)
        if not self._largest or size > len(self._largest.tree):
            return self._timed(layout)
        if not self.recordings:  # the largest goes first, since it could not use the pieces that smaller ones leave
            self._pool = torch.cuda.graph_pool_handle()
            self._record(self._largest)
        if size not in self.recordings:
            self._record(layout)
        hidden: Tensor = _Replay.apply(self.recordings[size], layout, *self._trained.values())
        return hidden

    def _run(self, layout: Layout) -> Tensor:
        hidden: Tensor = self._model(**layout.inputs).last_hidden_state[0]
        return hidden

    def _timed(self, layout: Layout) -> Tensor:
        start = time.perf_counter()
        hidden = self._run(layout)
        launched = time.perf_counter()
        torch.cuda.synchronize()
        if time.perf_counter() - launched < _MOST_WAITING * (launched - start):
            self._largest = layout
            self.recordings.clear()
        return hidden

    def _record(self, layout: Layout) -> None:
        layout.masks.clear()  # making them must be recorded too
        # Autograd ties a weight to the stream that first used it, and a recording has a stream of its own.
        aliases = {name: weight.detach().requires_grad_() for name, weight in self._trained.items()}
        self.recordings[len(layout.tree)] = _Recording(self._model, aliases, layout, self._gradient, self._pool)


class _Recording:
    """The two passes for trees of one size, and the tensors that they read and write."""

    def __init__(
        self, model: torch.nn.Module, weights: dict[str, Tensor], layout: Layout, gradient: Tensor, pool: Any
    ) -> None:
        self.nodes = layout.nodes
        self.gradient = gradient
        """That of all the weights, end to end."""
        self.shapes = [weight.shape for weight in weights.values()]
        self.forward = torch.cuda.CUDAGraph()
        self.backward = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.forward, pool):
            hidden = torch.func.functional_call(model, weights, kwargs=layout.inputs).last_hidden_state[0]
        self.states = hidden.detach()
        """The last hidden states, and once those have been copied out, their gradient."""
        with torch.cuda.graph(self.backward, pool):
            parts = torch.autograd.grad(hidden, list(weights.values()), self.states, materialize_grads=True)
            torch.cat([part.flatten() for part in parts], out=gradient)


class _Replay(torch.autograd.Function):
    """What it returns are copies, since the next replay writes over the recording's own tensors."""

    @staticmethod
    def forward(ctx: Any, recording: _Recording, layout: Layout, *weights: Tensor) -> Tensor:
        ctx.recording = recording
        for recorded, values in zip(recording.nodes, layout.nodes, strict=True):
            recorded.copy_(values)
        recording.forward.replay()
        return torch.clone(recording.states)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        recording: _Recording = ctx.recording
        recording.states.copy_(upstream)
        recording.backward.replay()
        parts = recording.gradient.clone().split([shape.numel() for shape in recording.shapes])
        return None, None, *map(Tensor.view, parts, recording.shapes)
