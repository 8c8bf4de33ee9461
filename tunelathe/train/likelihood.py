"""Scores a model on the held-out sequences as they are written, with no generation."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import torch
from transformers import PreTrainedModel

from tunelathe.data.predictions import PREDICTIONS, write_rows
from tunelathe.data.tokens import read_cases
from tunelathe.errors import TunelatheError
from tunelathe.intervals import mean_interval
from tunelathe.models.load import best_device
from tunelathe.models.products import use_for_inference
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.progress import Progress
from tunelathe.recipe.train import Objective, Train
from tunelathe.train import memory
from tunelathe.train.batching import in_batches, shared_tokens
from tunelathe.train.distributed.parallel import World
from tunelathe.train.objectives import RULES
from tunelathe.train.passes import Passes
from tunelathe.train.rows import Rows
from tunelathe.train.scorer import Scorer
from tunelathe.work.base import Context, Inputs, Result

_EXAMPLES_AT_ONCE = 32


def score_sequences(
    load: Callable[[Path], PreTrainedModel], objective: Objective, accuracy: str, inputs: Inputs, context: Context
) -> Result:
    """Score the held-out sequences. The loss is per desirable token.

    `accuracy` names the share of pairs whose chosen side scores higher.
    """
    has_head = RULES[objective].has_head
    rows = Rows(inputs["eval"], objective, ChatTokenizer(inputs["tokenizer"]))
    if not rows:
        return Result({}, {"loss": None, "accuracy": None, "rows": 0})
    device = best_device()
    model = load(inputs["weights"])
    use_for_inference(model)
    scorer = Scorer(model, device, cast(torch.nn.Linear, model.score) if has_head else None)
    scorer.choose_layout(rows.examples([0])[0][0], [], trains=False)
    shared = shared_tokens(rows.examples(in_batches(len(rows), _EXAMPLES_AT_ONCE)[0]))
    passes = Passes(
        scorer, scorer, Train(objective=objective), World(device), memory.choose_budget(scorer, 0, 1, shared)
    )
    sides, targets = [], []
    for numbers in in_batches(len(rows), _EXAMPLES_AT_ONCE):
        context.progress(Progress(done=numbers[0], total=len(rows), unit="row"))
        examples = rows.examples(numbers)
        sides.append(passes.sides(examples))
        targets += [sum(sum(sequence.trained) for sequence in example if sequence.desirable) for example in examples]
    good, bad = torch.cat(sides).double().unbind(1)
    if not math.isfinite((good + bad).sum()):
        raise TunelatheError("The model's scores on the held-out rows are not finite. Its weights may be damaged.")
    paired, outputs = RULES[objective].paired, {}

    def figures(numbers: list[int]) -> dict[str, Any]:
        wins, count = (good > bad)[numbers].double(), sum(targets[number] for number in numbers)
        return {
            "loss": -good[numbers].sum().item() / count if count and not has_head else None,
            "accuracy": wins.mean().item() if paired else None,
            "interval": mean_interval(wins.tolist()) if paired else None,
            "rows": len(numbers),
        }

    origins = [case.source for case in read_cases(inputs["eval"])]
    sources = [
        {"source": source} | figures([number for number, origin in enumerate(origins) if origin == source])
        for source in sorted(set(origins))
        if len(origins) == len(rows)  # not so for packed text, or for KTO's undesirable answers
    ]
    if paired:
        pairs = zip(good.tolist(), bad.tolist(), strict=True)
        scored = ({"chosen": one, "rejected": other, "scores": {accuracy: float(one > other)}} for one, other in pairs)
        outputs["predictions"] = write_rows(context.folder("predictions"), PREDICTIONS, scored)
    return Result(outputs, figures(list(range(len(rows)))) | {"sources": sources})
