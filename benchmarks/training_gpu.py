"""Times LoRA training on a GPU against transformers with PEFT on packed rows, with no download.

    python -m benchmarks.training_gpu [--models NAME ...] [--steps N] [--runs N]

A model has its namesake's shape and random weights, and the rows are random tokens. PEFT is first tried in each
setting, with Liger's kernels too if they are installed. Its fastest and tunelathe then take turns. A turn's figure is
the median over its steps, so the few that compile or record do not count. The whole turn's seconds are printed too.
"""

import argparse
import importlib.util
import math
import statistics
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from benchmarks.measuring import RUNS, report, spread
from tests.support.models import random_model, save_tokenizer
from tests.support.training import inputs_for, noise, row, train
from tunelathe.environment import configure_libraries
from tunelathe.evaluation.gpu_check import matmul_rate
from tunelathe.models.load import best_device, best_dtype, release_memory
from tunelathe.recipe.train import Train
from tunelathe.train.batching import step_examples

BATCH, PACKED_TOKENS = 16, 5120
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
MODELS = {
    "Llama-3-8B": ("llama", (4096, 14336, 32, 32, 8), {"vocab_size": 128_256}),
    "Qwen2.5-1.5B": ("qwen2", (1536, 8960, 28, 12, 2), {"vocab_size": 151_936, "tie_word_embeddings": True}),
    "tiny": ("llama", (128, 256, 1, 2, 1), {"vocab_size": 512}),  # to try the benchmark itself
}
CASES = {"unrelated rows": (0, (40, 400), 64, 1.3), "a shared prompt": (1000, (20, 80), 12, 6)}
"""The tokens that rows share, the range of their own, the steps of a turn, and the target."""
DEVICE = best_device()
GPU = DEVICE.type == "cuda"


class Turn(NamedTuple):
    steps: np.ndarray
    """The seconds of each but the first."""
    seconds: float
    gigabytes: float

    def __str__(self):
        return f"{np.median(self.steps) * 1000:.0f} ms a step, {self.seconds:.0f} s in all, {self.gigabytes:.1f} GB"


def clock():
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def ours(inputs, examples):
    ends = []
    metrics, _ = train(inputs, {"progress": lambda *_: ends.append(clock())}, batch_size=BATCH, processes=1)
    print(*metrics["notices"], sep="\n", end="")
    return ends


def packs(rows):
    """Even micro-batches of rows laid end to end, which transformers keeps apart by their positions.

    Only the places that predict a target get logits.
    """
    count = math.ceil(sum(len(each.input_ids) for each in rows) / PACKED_TOKENS)
    for numbers in np.array_split(range(len(rows)), count):
        group = [rows[number] for number in numbers]
        ids = np.concatenate([each.input_ids for each in group])
        targets = np.flatnonzero(np.concatenate([each.trained for each in group]))
        positions = np.concatenate([np.arange(len(each.input_ids)) for each in group])
        pack = {"input_ids": ids[None], "position_ids": positions[None], "logits_to_keep": targets - 1}
        pack |= dict.fromkeys(("labels", "shift_labels"), ids[None, targets])
        yield {name: torch.from_numpy(values).to(DEVICE) for name, values in pack.items()}


@dataclass(frozen=True)
class Peft:
    attention: str = "flash_attention_2" if is_flash_attn_2_available() else "flex_attention"
    float32_adapter: bool = True
    """As tunelathe's is, and PEFT's by default. In bfloat16, small updates are rounded away."""
    liger: bool = False
    compiled: bool = False

    def __call__(self, inputs, examples):
        options = {"dtype": best_dtype(DEVICE), "device_map": {"": DEVICE}, "attn_implementation": self.attention}
        base = AutoModelForCausalLM.from_pretrained(inputs["weights"], **options)
        lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        with mock.patch.dict(vars(sys.modules[type(base).__module__])):  # Liger changes that module for everyone
            if self.liger:
                from liger_kernel.transformers import _apply_liger_kernel_to_instance

                _apply_liger_kernel_to_instance(base, fused_linear_cross_entropy=False)  # which is leaner, but slower
            model = get_peft_model(base, lora, autocast_adapter_dtype=self.float32_adapter)
            for block in base.model.layers if self.compiled else ():
                block.compile(dynamic=True)
            return list(self._steps(model, examples))

    def _steps(self, model, examples):
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, 2e-4, fused=True)
        for numbers in step_examples(len(examples), Train(epochs=1, batch_size=BATCH)):
            rows = [examples[number][0] for number in numbers]
            targets = sum(sum(each.trained) for each in rows)
            for pack in packs(rows):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU and self.float32_adapter):
                    loss = model(**pack, num_items_in_batch=targets, use_cache=False).loss
                loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            yield clock()


PEERS = {"PEFT with SDPA": Peft("sdpa")}
if GPU:
    PEERS["PEFT"] = Peft()
    PEERS["PEFT compiled, in bfloat16"] = Peft(compiled=True, float32_adapter=False)
if GPU and importlib.util.find_spec("liger_kernel"):
    PEERS["PEFT with Liger, in bfloat16"] = Peft(liger=True, float32_adapter=False)


def measure(name, inputs, examples):
    release_memory()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    start = clock()
    ends = PEERS.get(name, ours)(inputs, examples)
    turn = Turn(np.diff(ends), ends[-1] - start, torch.cuda.max_memory_reserved() / 1e9 if GPU else 0)
    print(f"  {name}: {turn}", flush=True)
    return turn


def save_model(folder, name, layers=None):
    model_type, sizes, settings = MODELS[name]
    shape = dict(zip(SIZES, sizes, strict=True)) | settings | ({"num_hidden_layers": layers} if layers else {})
    with DEVICE:
        model = random_model(model_type, max_position_embeddings=8192, initializer_range=0.02, **shape)
    model.bfloat16().save_pretrained(folder)
    return save_tokenizer(folder)


def rows_for(case, steps):
    shared, own, _, _ = CASES[case]
    lengths = np.random.default_rng(1).integers(*own, BATCH * steps).tolist()
    return [[row(noise(0, shared) + noise(n + 1, size), size // 2)] for n, size in enumerate(lengths)]


def compare(case, model, arguments):
    _, _, steps, target = CASES[case]
    few, many = rows_for(case, arguments.trial_steps), rows_for(case, arguments.steps or steps)
    trials = {name: measure(name, inputs_for(model.parent, model, few), few) for name in arguments.peers}
    fastest = min(trials, key=lambda name: np.median(trials[name].steps))
    job = inputs_for(model.parent, model, many), many
    rounds = [(measure("tunelathe", *job), measure(fastest, *job)) for _ in range(arguments.runs)]
    gains = [float(np.median(theirs.steps / mine.steps)) for mine, theirs in rounds]
    for name, trial in trials.items():
        print(f"  {name} takes {np.median(trial.steps / trials[fastest].steps):.2f} times as long as the fastest.")
    mine, theirs = (max(turn.gigabytes for turn in side) for side in zip(*rounds, strict=True))
    text = f"{spread(gains)} times as fast as {fastest} (target {target}), in {mine:.1f} GB against {theirs:.1f}"
    report(text, statistics.median(gains) >= target and mine <= theirs)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS)[:-1])
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    for name, default in {"steps": None, "trial-steps": 6, "runs": RUNS, "layers": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    configure_libraries()
    torch._dynamo.config.recompile_limit = 64  # past it, the peer would go on uncompiled
    if GPU:
        print(f"{torch.cuda.get_device_name()} multiplies at {matmul_rate(DEVICE, 8192) / 1e12:.0f} TFLOP/s.")
    else:
        print("No GPU: these figures are the CPU's, and the targets do not apply.")
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as scratch:
            model = save_model(Path(scratch, "model"), name, arguments.layers)
            for case in arguments.cases:
                print(f"\n{name}, {case}")
                compare(case, model, arguments)


if __name__ == "__main__":
    main()
