"""Times LoRA training on a GPU against transformers' own forward pass with PEFT on packed rows, with no download.

    python -m benchmarks.training_gpu [--layers N] [--width N]

The model has Llama 3 8B's shape and random weights, and the rows are random tokens. The sides take turns, and each
turn's first steps, which compile, are not timed. The peer gets the fastest attention that transformers has here.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM
from transformers.utils import is_flash_attn_2_available

from benchmarks.measuring import RUNS, report, spread
from tests.support.models import random_model, save_tokenizer
from tests.support.training import inputs_for, noise, row, train
from tunelathe.environment import configure_libraries
from tunelathe.models.load import best_device, best_dtype, release_memory
from tunelathe.recipe.train import Train
from tunelathe.train.batching import step_examples

BATCH, WARM_UP_STEPS, PACKED_TOKENS = 16, 3, 4096
CASES = {"unrelated rows": (0, (40, 400), 1.3), "a shared prompt": (1000, (20, 80), 6)}
"""The tokens that rows share, the range of their own, and the target."""
DEVICE = best_device()
GPU = DEVICE.type == "cuda"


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
    """Micro-batches of rows laid end to end, which transformers keeps apart by their positions."""
    groups = [[]]
    for each in rows:
        if groups[-1] and sum(len(other.input_ids) for other in (*groups[-1], each)) > PACKED_TOKENS:
            groups.append([])
        groups[-1].append(each)
    for group in groups:
        tokens = [
            (token, place, token if is_trained else -100)
            for each in group
            for place, (token, is_trained) in enumerate(zip(each.input_ids, each.trained, strict=True))
        ]
        columns = torch.tensor(tokens, device=DEVICE).T.contiguous()[:, None]
        yield dict(zip(("input_ids", "position_ids", "labels"), columns, strict=True))


def peer(attention):
    def run(inputs, examples):
        options = {"dtype": best_dtype(DEVICE), "device_map": {"": DEVICE}, "attn_implementation": attention}
        lora = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
        model = get_peft_model(AutoModelForCausalLM.from_pretrained(inputs["weights"], **options), lora)
        optimizer, ends = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 2e-4, fused=True), []
        for numbers in step_examples(len(examples), Train(epochs=1, batch_size=BATCH)):
            rows = [examples[number][0] for number in numbers]
            targets = sum(sum(each.trained) for each in rows)
            for pack in packs(rows):
                with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
                    loss = model(**pack, num_items_in_batch=targets, use_cache=False).loss
                loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            ends.append(clock())
        return ends

    return run


def measure(side, inputs, examples):
    """Seconds, and a GPU's peak in GB."""
    release_memory()
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    ends = side(inputs, examples)
    return ends[-1] - ends[WARM_UP_STEPS - 1], torch.cuda.max_memory_allocated() / 1e9 if GPU else 0


def save_model(folder, arguments):
    width = arguments.width
    shape = {"hidden_size": width, "intermediate_size": width * 7 // 2, "num_hidden_layers": arguments.layers}
    shape |= {"num_attention_heads": width // 128, "num_key_value_heads": width // 512}
    with DEVICE:
        model = random_model(
            vocab_size=arguments.vocabulary, max_position_embeddings=8192, initializer_range=0.02, **shape
        )
    model.to(best_dtype(DEVICE)).save_pretrained(folder)
    return save_tokenizer(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name, default in {"layers": 32, "width": 4096, "vocabulary": 128_256, "steps": 8, "runs": RUNS}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    arguments = parser.parse_args()
    configure_libraries()
    print(torch.cuda.get_device_name() if GPU else "No GPU: these figures are the CPU's, and the targets do not apply.")
    attentions = ["sdpa", *["flex_attention"] * GPU, *["flash_attention_2"] * is_flash_attn_2_available()]
    with tempfile.TemporaryDirectory() as scratch:
        model = save_model(Path(scratch, "model"), arguments)
        for name, (shared, own, target) in CASES.items():
            lengths = np.random.default_rng(0).integers(*own, BATCH * (WARM_UP_STEPS + arguments.steps)).tolist()
            examples = [[row(noise(0, shared) + noise(n + 1, size), size // 2)] for n, size in enumerate(lengths)]
            case = inputs_for(Path(scratch), model, examples), examples
            fastest = min(attentions, key=lambda each: measure(peer(each), *case)[0]) if GPU else attentions[0]
            rounds = [(measure(ours, *case), measure(peer(fastest), *case)) for _ in range(arguments.runs)]
            gains = [theirs[0] / mine[0] for mine, theirs in rounds]
            mine, theirs = (max(peak for _, peak in side) for side in zip(*rounds, strict=True))
            figures = f"{spread(gains)} times as fast as {fastest}, in {mine:.1f} GB against {theirs:.1f}"
            report(f"{name}: {figures}; the target is {target}", statistics.median(gains) >= target and mine <= theirs)


if __name__ == "__main__":
    main()
