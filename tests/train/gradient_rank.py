"""Run by torchrun: saves the gradient that two processes compute together, for every case in a file."""

import json
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.training import training_for
from tunelathe.train.distributed.parallel import whole
from tunelathe.train.rank import join_world, leave_world


def gradient_after_one_step(training, numbers):
    """A first step moves the weights off their start, where half of LoRA's gradient is zero."""
    rows, parameters = training.splits["train"], training.state.parameters.values()
    training.passes.budget = 50
    if len(rows.reference):
        training.passes.note_reference(rows, list(range(len(rows))))
    training.passes.gradient(rows, list(range(len(rows))))
    with torch.no_grad():
        for parameter in parameters:
            parameter -= 0.05 * parameter.grad
            parameter.grad = None
    loss = training.passes.world.total(training.passes.gradient(rows, numbers)).item()
    return {"loss": torch.tensor(loss), "gradient": torch.cat([whole(p.grad).flatten() for p in parameters])}


if __name__ == "__main__":
    world, folder = join_world(), Path(sys.argv[1])
    for index, case in enumerate(json.loads((folder / "cases.json").read_text())):
        training = training_for({name: Path(path) for name, path in case["inputs"].items()}, world, **case["settings"])
        sharded = any(type(p).__name__ == "DTensor" for p in training.passes.scorer.parameters())
        assert sharded == (case["settings"]["sharding"] == "fsdp")
        result = gradient_after_one_step(training, case["numbers"])
        if world.rank == 0:
            save_file(result, folder / f"{index}.safetensors")
    leave_world()
