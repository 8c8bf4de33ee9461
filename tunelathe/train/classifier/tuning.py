"""Tunes an encoder and its head together, on one device."""

import contextlib
import itertools
import math
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch

from tunelathe.models.classifier import Encoder, batches_by_length
from tunelathe.models.load import best_dtype
from tunelathe.recipe.train import Train
from tunelathe.train.classifier.heads import CosineHead, row_losses
from tunelathe.train.classifier.rows import LabelledRows
from tunelathe.train.distributed.parallel import World
from tunelathe.train.job import NonFiniteError
from tunelathe.train.loop import learning_rate
from tunelathe.train.precision import asked_dtype
from tunelathe.train.state import State

_HEAD_RATE = 1e-3
_BATCHES_SORTED_TOGETHER = 8
_NOISE = 0.4
"""Of each token's embedding, as a share of its spread. It keeps a long training from becoming sure of odd rows."""
_LEFT_OUT = 0.1
"""The share of a row's tokens that a noisy step leaves out, so that no label hangs on one word."""
_FEWEST_TOKENS_FOR_GAPS = 6
_FEWEST_NOISY_STEPS = 500
"""A shorter training has no time to overfit, and noise only slows it."""


class Tuning:
    """It changes the encoder in place."""

    def __init__(
        self, encoder: Encoder, head: CosineHead, rows: LabelledRows, settings: Train, scratch: Path, *, are_tags: bool
    ) -> None:
        self._device = encoder.transformer.device
        self._encoder = encoder
        self.head = head.to(self._device)
        self._rows = rows
        self._settings = settings
        self._are_tags = are_tags
        epochs = settings.epochs_for(len(rows), are_tags=are_tags)
        self.steps = settings.model_copy(update={"epochs": epochs}).total_steps(len(rows))
        self._is_noisy = self.steps >= _FEWEST_NOISY_STEPS
        # The table of words is most of a small encoder. Left as it is, words that no row has keep their meaning.
        encoder.transformer.get_input_embeddings().requires_grad_(False)
        self.state = State(torch.nn.ModuleList([encoder, head]), {}, World(self._device), scratch)
        trained = [weight for weight in encoder.parameters() if weight.requires_grad]
        groups = [
            {"params": [weight for weight in trained if weight.ndim > 1], "weight_decay": settings.weight_decay},
            {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
            {"params": list(head.parameters()), "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    def run(self) -> Iterator[None]:
        """Take the steps that are left, and pause after each."""
        for batch in itertools.islice(self._batches(), self.state.history.step, self.steps):
            with self._dropout():
                self._step(batch)
            yield

    @contextlib.contextmanager
    def _dropout(self) -> Iterator[None]:
        """Switch it and any noise on for one step. They follow from the seed and the step, so a resumed run repeats."""
        with torch.random.fork_rng([self._device] if self._device.type == "cuda" else []), self._noise():
            seeds = np.random.SeedSequence([self._settings.seed, self.state.history.step])
            torch.manual_seed(int(seeds.generate_state(1)[0]))
            self._encoder.train()
            try:
                yield
            finally:
                self._encoder.eval()

    def _noise(self) -> contextlib.AbstractContextManager[object]:
        embeddings = getattr(self._encoder.transformer, "embeddings", None)
        if embeddings is None or not self._is_noisy:
            return contextlib.nullcontext()
        hook: contextlib.AbstractContextManager[object] = embeddings.register_forward_hook(_with_noise)
        return hook

    def _batches(self) -> Iterator[list[int]]:
        """Rows of like length share a step, which spares padding. The order follows from the seed alone."""
        size = self._settings.batch_size
        lengths = np.array(list(map(len, self._rows.texts)))
        for epoch in itertools.count():
            generator = np.random.default_rng([self._settings.seed, epoch])
            order = generator.permutation(len(lengths))
            neighbours = np.arange(len(order)) // (size * _BATCHES_SORTED_TOGETHER)
            order = order[np.lexsort((lengths[order], neighbours))]
            for start in generator.permutation(range(0, len(order), size)):
                yield order[start : start + size].tolist()

    def _step(self, batch: list[int]) -> None:
        history = self.state.history
        start = time.perf_counter()
        rows = self._rows.take(batch)
        self.optimizer.zero_grad()
        loss = sum(self._backward(rows.take(part), len(rows)) for part in batches_by_length(rows.ids))
        limit = self._settings.max_grad_norm or math.inf
        norm = torch.nn.utils.clip_grad_norm_(self.state.parameters.values(), limit, foreach=True)
        if not math.isfinite(loss + norm.item()):
            raise NonFiniteError(history.step + 1, [])
        rate = learning_rate(self._settings, history.step, self.steps)
        rates = (rate, rate, _HEAD_RATE * rate / self._settings.peak_learning_rate)
        for group, each in zip(self.optimizer.param_groups, rates, strict=True):
            group["lr"] = each
        self.optimizer.step()
        history.losses.append(loss)
        history.tokens += sum(map(len, rows.texts))
        history.train_seconds += time.perf_counter() - start

    def _backward(self, rows: LabelledRows, batch_size: int) -> float:
        """Add the rows' share of the batch's gradient, and return their share of its loss."""
        ids, mask = self._encoder.padded(list(map(_with_gaps, rows.ids)) if self._is_noisy else rows.ids)
        dtype = asked_dtype(self._settings) or best_dtype(self._device)
        with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
            embeddings = self._encoder(ids, mask)
        logits = self.head(embeddings.float())
        loss = row_losses(logits, rows.targets.to(self._device), are_tags=self._are_tags).sum() / batch_size
        loss.backward()
        self.state.history.computed_tokens += ids.numel()
        return loss.item()


def _with_noise(module: torch.nn.Module, inputs: object, states: torch.Tensor) -> torch.Tensor:
    return states + _NOISE * states.detach().std(-1, keepdim=True) * torch.randn_like(states)


def _with_gaps(ids: list[int]) -> list[int]:
    """The first and the last token are the tokenizer's marks, and stay."""
    if len(ids) < _FEWEST_TOKENS_FOR_GAPS:
        return ids
    is_kept = (torch.rand(len(ids) - 2) >= _LEFT_OUT).tolist()
    return [ids[0], *itertools.compress(ids[1:-1], is_kept), ids[-1]]
