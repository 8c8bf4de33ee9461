"""The step that fine-tunes: supervised, with LoRA, one optimizer step for each `batch_size` examples."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from transformers import PreTrainedModel

from tunelathe.data.tokens import TokenizedExamples
from tunelathe.errors import TunelatheError
from tunelathe.models.load import load_model
from tunelathe.recipe.train import Train
from tunelathe.train.adapter import add_adapter, save_adapter
from tunelathe.train.forward import Forward, choose_forward
from tunelathe.train.tree import micro_batches
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.model import Finetune

_TOKENS_PER_MICRO_BATCH = 1024
_LARGEST_GRADIENT_NORM = 1.0


def finetune(work: Finetune, inputs: Inputs, context: Context) -> Result:
    examples = TokenizedExamples(inputs["train"])
    model = load_model(inputs["weights"])  # stays in eval mode, which is what switches every dropout off
    forward = choose_forward(model, examples[0][0], context.notices)
    torch.manual_seed(work.train.seed)
    config = add_adapter(model, work.train.lora)
    metrics = _train(model, forward, examples, work.train, context)
    adapter = context.folder("adapter")
    save_adapter(model, config, adapter)
    return Result({"adapter": adapter}, metrics)


def _train(
    model: PreTrainedModel, forward: Forward, examples: TokenizedExamples, settings: Train, context: Context
) -> dict[str, Any]:
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, settings.learning_rate, weight_decay=0, fused=True)
    steps = settings.epochs * math.ceil(len(examples) / settings.batch_size)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
    losses: list[float] = []
    tokens = computed_tokens = 0
    start = time.perf_counter()
    for numbers in _batches(len(examples), settings):
        sequences = [sequence for number in numbers for sequence in examples[number]]
        targets = sum(sum(sequence.trained) for sequence in sequences)
        loss = 0.0
        for group in micro_batches(sequences, _TOKENS_PER_MICRO_BATCH):
            scored = forward(model, group)
            part = -scored.log_probs.sum() / targets  # the whole step's targets, however it is split
            part.backward()
            loss += part.item()
            computed_tokens += scored.computed_tokens
        norm = torch.nn.utils.clip_grad_norm_(parameters, _LARGEST_GRADIENT_NORM)
        if not math.isfinite(loss + norm.item()):
            raise TunelatheError(f"The loss stopped being finite at step {len(losses) + 1}. Lower train.learning_rate.")
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        losses.append(loss)
        tokens += sum(len(sequence.input_ids) for sequence in sequences)
        context.progress(len(losses), steps, f"step {len(losses)}/{steps}, loss {loss:.3f}")
    return {
        "tokens": tokens,
        "computed_tokens": computed_tokens,
        "train_seconds": time.perf_counter() - start,
        "losses": losses,
        "resumed_from_step": 0,
    }


def _batches(count: int, settings: Train) -> Iterator[list[int]]:
    for epoch in range(settings.epochs):
        order = np.random.default_rng([settings.seed, epoch]).permutation(count).tolist()
        for start in range(0, count, settings.batch_size):
            yield order[start : start + settings.batch_size]
