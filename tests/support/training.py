"""Token rows made up on the spot, and ways to train on them with no store and no Prefect."""

import tempfile
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

from tests.support.stages import run_stage
from tunelathe.data.tokens import Sequence, write_sequences
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.train import Train
from tunelathe.train.distributed.parallel import World
from tunelathe.train.finetune import finetune
from tunelathe.train.job import Hooks, Job
from tunelathe.train.loop import Training
from tunelathe.work.base import Context
from tunelathe.work.kinds import Finetune, Merge

CPU = World(torch.device("cpu"))
ONE_EPOCH = {"epochs": 1}
NO_HOOKS = Hooks(lambda *_: None, lambda *_: None, lambda: False)


def row(ids, answer=2, desirable=True):
    return Sequence(list(ids), [False] * (len(ids) - answer) + [True] * answer, desirable)


def noise(seed, length):
    return np.random.default_rng(seed).integers(3, 300, length).tolist()


def padded_loss(model, sequences):
    """transformers' own loss on a right-padded batch."""
    width = max(len(sequence.input_ids) for sequence in sequences)

    def padded(rows, filler):
        return torch.tensor([values + [filler] * (width - len(values)) for values in rows], device=model.device)

    ids = padded([sequence.input_ids for sequence in sequences], 2)
    labels = ids.where(padded([sequence.trained for sequence in sequences], False), -100)
    return model(input_ids=ids, attention_mask=padded([[1] * len(s.trained) for s in sequences], 0), labels=labels).loss


def loss_and_gradient(model, loss):
    gradients = torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad])
    return loss.item(), torch.cat([gradient.flatten() for gradient in gradients])


def disturb(module):
    """LoRA's B starts at zero, which would hide A's gradient and make every model its own reference."""
    generator = torch.Generator().manual_seed(7)
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.requires_grad:
                parameter += 0.03 * torch.randn(parameter.shape, generator=generator).to(parameter)


def examples_for(objective, count=7):
    """Rows of unequal lengths that share the start of their prompts, each ending in the stop token."""
    examples = []
    for number in range(count):
        prompt = [1, *noise(0, 6), *noise(number + 1, 3 + 2 * number)]
        good, bad = ([*noise(100 * side + number, 2 + (5 * number + 3 * side) % 11), 2] for side in (1, 2))
        sides = [row(prompt + good, len(good)), row(prompt + bad, len(bad), desirable=False)]
        choices = {"pt": [row(prompt + good, len(prompt + good) - 1)], "sft": sides[:1], "kto": [sides[number % 2]]}
        examples.append(choices.get(objective, sides))
    return examples


def inputs_for(folder, model, train, held_out=()):
    inputs = {"weights": model, "tokenizer": model}
    for name, examples in (("train", train), ("eval", held_out)):
        inputs[name] = Path(tempfile.mkdtemp(dir=folder))
        with write_sequences(inputs[name]) as writer:
            for example in examples:
                writer.add(example)
    return inputs


def training_for(inputs, world=CPU, **settings):
    scratch = Path(tempfile.mkdtemp(dir=inputs["train"].parent))
    job = Job(settings=Train(**ONE_EPOCH | settings), inputs=inputs, scratch=scratch, output=scratch)
    return Training(job, world, NO_HOOKS)


def train(inputs, context=None, **settings):
    """The whole step. Returns its metrics and its output folder."""
    context = Context(Path(tempfile.mkdtemp(dir=inputs["train"].parent)), **context or {})
    result = finetune(Finetune(train=Train(**ONE_EPOCH | settings)), inputs, context)
    return result.metrics | {"notices": context.notices}, result.outputs["adapter"]


def train_and_merge(inputs, **settings):
    training = training_for(inputs, **{"epochs": 4, "learning_rate": 1e-2} | settings)
    training.run()
    tokenizer = inputs["train"] / "tokenizer"
    tokenizer.mkdir()
    ChatTokenizer(inputs["tokenizer"]).save(tokenizer)
    folders = {"weights": inputs["weights"], "adapter": training._job.output, "tokenizer": tokenizer}
    return training, run_stage(Merge(), folders, inputs["train"])[0].outputs["model"]


def tensors_in(folder):
    return {name: value.clone() for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def flat_weights(folder):
    tensors = tensors_in(folder)
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()
