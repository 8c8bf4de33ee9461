"""Times training on a GPU against a plain padded loop of transformers and peft, with nothing to download.

    python -m benchmarks.training_gpu [--layers N] [--width N]

The model is a Llama with random weights, and the rows are random tokens. The first steps, which compile, are not timed.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model

from tests.support.models import save_tiny_model
from tests.support.training import inputs_for, noise, padded_loss, row, train
from tunelathe.environment import configure_libraries
from tunelathe.models.load import load_model
from tunelathe.recipe.train import Train
from tunelathe.train.batching import step_examples

BATCH, WARM_UP_STEPS = 16, 4


def clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def ours(inputs, examples) -> list[float]:
    ends: list[float] = []
    metrics, _ = train(inputs, {"progress": lambda *_: ends.append(clock())}, batch_size=BATCH, processes=1)
    print(*metrics["notices"], sep="\n", end="")
    return ends


def padded(inputs, examples) -> list[float]:
    model = get_peft_model(load_model(inputs["weights"]), LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"))
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True)
    ends = []
    for numbers in step_examples(len(examples), Train(batch_size=BATCH)):
        padded_loss(model, [examples[number][0] for number in numbers]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(clock())
    return ends


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--layers", type=int, default=16)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--vocabulary", type=int, default=128_256)
    parser.add_argument("--steps", type=int, default=24)
    arguments = parser.parse_args()
    configure_libraries()
    gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if gpu else "No GPU: these figures are the CPU's.")
    lengths = np.random.default_rng(0).integers(40, 400, BATCH * arguments.steps).tolist()
    with tempfile.TemporaryDirectory() as scratch:
        model = save_tiny_model(
            Path(scratch, "model"),
            hidden_size=arguments.width,
            intermediate_size=4 * arguments.width,
            num_hidden_layers=arguments.layers,
            num_attention_heads=arguments.width // 64,
            num_key_value_heads=max(1, arguments.width // 256),
            vocab_size=arguments.vocabulary,
            max_position_embeddings=1024,
            initializer_range=0.02,
        )
        for name, prefix in (("unrelated rows", []), ("a shared 300-token prompt", noise(0, 300))):
            examples = [[row(prefix + noise(n + 1, length), length // 2)] for n, length in enumerate(lengths)]
            inputs, seconds = inputs_for(Path(scratch), model, examples), {}
            for contestant in (ours, padded):
                if gpu:
                    torch.cuda.reset_peak_memory_stats()
                ends = contestant(inputs, examples)
                seconds[contestant] = ends[-1] - ends[WARM_UP_STEPS - 1]
                peak = f", {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if gpu else ""
                print(f"{name}, {contestant.__name__}: {seconds[contestant]:.2f} s{peak}")
            print(f"{name}: {seconds[padded] / seconds[ours]:.2f} times as fast")


if __name__ == "__main__":
    main()
