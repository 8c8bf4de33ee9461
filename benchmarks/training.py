"""Times tunelathe's training loop and TRL's, in turn, on the same token rows, model, threads and batch size.

    python -m benchmarks.training [snips] [gsm8k] [prose] [pandalm]

Each contestant runs in a process of its own, whose peak resident memory is reported. Run nothing else meanwhile.
TRL is first tried in each setting, with bfloat16 too where the processor has it.
Its fastest and tunelathe then take turns, five times each.
"""

import argparse
import json
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from benchmarks.measuring import DATA, MODEL, RUNS, report, spread
from tunelathe.environment import configure_libraries

BATCH = 8
# The file, the objective, how many rows, and how many times as fast as tuned TRL we mean to be.
CASES = {
    "snips": ("snips/train_long_prompt.jsonl", "sft", 48, 7.0),
    "gsm8k": ("gsm8k/train_first_half.jsonl", "sft", 24, 2.5),
    "prose": (None, "sft", 24, 1.9),
    "pandalm": ("pandalm/pairs.jsonl", "dpo", 16, 2.0),
}
LEAN = {"activation_checkpointing": False, "pad_to_multiple_of": None}
ONE_ROW = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH}
WHOLE_BATCH = {"per_device_train_batch_size": BATCH}
IN_BFLOAT16 = {
    "autocast": {"bf16": True},
    "bfloat16": {"weights": "bfloat16"},
    "both": {"bf16": True, "weights": "bfloat16"},
    "bfloat16, eager": {"weights": "bfloat16", "attention": "eager"},
    "both, eager": {"bf16": True, "weights": "bfloat16", "attention": "eager"},
}
"""TRL's ways to use a processor that has it."""


def types_here() -> dict:
    from tunelathe.train.precision import cpu_has_bfloat16

    return {"float32": {}} | (IN_BFLOAT16 if cpu_has_bfloat16() else {})


def fastest_peer(timed, micro_batches: list[dict]) -> tuple[str, dict]:
    """Try TRL in each type with the first micro-batch, and then the others in the best. Gives its name and options."""
    trials = []

    def trial(kind: str, options: dict) -> None:
        name = f"TRL, micro-batch {options['per_device_train_batch_size']}, {kind}"
        trials.append((timed(name, options)["seconds"], name, options, kind))

    types = apart(types_here)
    for kind, options in types.items():
        trial(kind, LEAN | options | micro_batches[0])
    *_, best = min(trials)
    for micro_batch in micro_batches[1:]:
        trial(best, LEAN | types[best] | micro_batch)
    return min(trials)[1:3]


def download_model() -> Path:
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"], ignore_patterns=["*/*"]))


def prose_rows(data: Path) -> list[str]:
    """Ordinary, unrelated rows in a fixed order: each of PandaLM's prompts once, with a preferred answer."""
    pairs = map(json.loads, (data / "pandalm" / "pairs.jsonl").read_text().strip().split("\n"))
    answers = {f"{pair['instruction']}\n\n{pair['input']}".strip(): pair["chosen"] for pair in pairs}
    rows = [json.dumps({"prompt": prompt, "response": answer}) for prompt, answer in answers.items() if answer.strip()]
    return random.Random(0).sample(rows, len(rows))


def tokenize(lines: list[str], objective: str, model: Path, scratch: Path) -> dict[str, Path]:
    """Through the pipeline's own step. Returns training's inputs."""
    from tests.support.stages import split_and_tokenize
    from tunelathe.recipe.data import Data
    from tunelathe.work.kinds import Tokenize

    files = Path(tempfile.mkdtemp(dir=scratch))
    (files / "train" / "0").mkdir(parents=True)
    (files / "train" / "0" / "rows.jsonl").write_text("\n".join(lines))
    work = Tokenize(data=Data(train="rows.jsonl", holdout=0), objective=objective, chat_template=None)
    outputs = split_and_tokenize(work, files, model, scratch)[0].outputs
    return {"weights": model, "train": outputs["train"], "tokenizer": outputs["tokenizer"]}


def peak_megabytes() -> float:
    (line,) = (line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    return int(line.split()[1]) / 1000


def ours(inputs: dict[str, Path], objective: str) -> dict:
    from tests.support.training import train

    metrics, _ = train(inputs, objective=objective, batch_size=BATCH, learning_rate=2e-4)
    return {"seconds": metrics["train_seconds"], "megabytes": peak_megabytes(), "computed": metrics["computed_tokens"]}


def peer_model(folder: Path, options: dict):
    """Load a peer's model, by those of its options that are not the trainer's, which are taken out."""
    from transformers import AutoModelForCausalLM

    weights, attention = options.pop("weights", "float32"), options.pop("attention", "sdpa")
    return AutoModelForCausalLM.from_pretrained(folder, dtype=weights, attn_implementation=attention)


def peer(inputs: dict[str, Path], objective: str, options: dict) -> dict:
    import datasets
    import trl
    from peft import LoraConfig
    from transformers import AutoTokenizer, PrinterCallback, TrainerCallback

    from tests.support.trl_rows import trl_rows
    from tunelathe.data.tokens import TokenizedExamples

    class Trainer(getattr(trl, f"{objective.upper()}Trainer")):
        def _prepare_dataset(self, dataset, *_):
            return dataset  # already our tokens, so that both sides train on exactly the same

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            self.seconds = time.perf_counter() - self.start

    examples, watch = TokenizedExamples(inputs["train"]), Stopwatch()
    options = {"bf16": False} | options
    model = peer_model(inputs["weights"], options)
    fixed = {"use_cpu": True, "num_train_epochs": 1, "learning_rate": 2e-4, "max_length": None}
    silent = {"report_to": [], "save_strategy": "no", "disable_tqdm": True}
    trainer = Trainer(
        model=model,
        args=getattr(trl, f"{objective.upper()}Config")(inputs["train"].parent / "trl", **fixed, **silent, **options),
        train_dataset=datasets.Dataset.from_list(trl_rows(objective, [examples[n] for n in range(len(examples))])),
        processing_class=AutoTokenizer.from_pretrained(inputs["weights"]),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
        callbacks=[watch],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    assert trainer.state.global_step == len(examples) // BATCH
    return {"seconds": watch.seconds, "megabytes": peak_megabytes()}


def matmul_rate() -> float:
    """The best that this machine does on one large fp32 product, in FLOP/s."""
    import torch

    left, right, times = torch.randn(2048, 2048), torch.randn(2048, 2048), []
    for _ in range(12):
        start = time.perf_counter()
        left @ right
        times.append(time.perf_counter() - start)
    return 2 * 2048**3 / min(times)


def workload(inputs: dict[str, Path], objective: str) -> tuple[int, float, float]:
    """Tokens, the matrix FLOPs that each costs in the layers, and those of the output layer over all targets."""
    from tunelathe.data.tokens import TokenizedExamples

    config, examples = json.loads((inputs["weights"] / "config.json").read_text()), TokenizedExamples(inputs["train"])
    sequences = [sequence for number in range(len(examples)) for sequence in examples[number]]
    width, shared_heads = config["hidden_size"], config["num_key_value_heads"] / config["num_attention_heads"]
    weights = config["num_hidden_layers"] * width * ((2 + 2 * shared_heads) * width + 3 * config["intermediate_size"])
    passes = 3 if objective == "dpo" else 2  # forward, backward to the inputs, and the reference's forward
    head = 2 * passes * width * config["vocab_size"] * sum(sum(sequence.trained) for sequence in sequences)
    return sum(len(sequence.input_ids) for sequence in sequences), 2 * passes * weights, head


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def compare(name: str, data: Path, model: Path, rate: float, scratch: Path) -> bool:
    file, objective, count, target = CASES[name]
    lines = random.Random(0).sample((data / file).read_text().strip().split("\n") if file else prose_rows(data), count)
    inputs = apart(tokenize, lines, objective, model, scratch)
    tokens, per_token, head = workload(inputs, objective)
    print(f"\n{name}: {objective}, {count} rows, {tokens:,} tokens")

    def timed(contestant: str, options: dict | None = None) -> dict:
        result = apart(peer, inputs, objective, options) if options else apart(ours, inputs, objective)
        share = (result.get("computed", tokens) * per_token + head) / result["seconds"] / rate
        print(
            f"  {contestant:<38}{result['seconds']:7.1f} s {tokens / result['seconds']:6.0f} tokens/s "
            f"{result['megabytes']:6.0f} MB {share:5.0%} of the matmul rate",
            flush=True,
        )
        return result

    tuned, options = fastest_peer(timed, [ONE_ROW, WHOLE_BATCH])
    rounds = [(timed(tuned, options), timed("tunelathe")) for _ in range(RUNS)]
    speeds = [theirs["seconds"] / mine["seconds"] for theirs, mine in rounds]
    memory = [mine["megabytes"] / theirs["megabytes"] for theirs, mine in rounds]
    text = f"{spread(speeds)} times as fast (target {target}), {spread(memory)} times the memory (target 1)"
    return report(f"against {tuned}: {text}", statistics.median(speeds) >= target and statistics.median(memory) <= 1)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--data", type=Path, default=DATA)
    arguments = parser.parse_args()
    configure_libraries()
    model, rate = download_model(), apart(matmul_rate)
    print(f"This machine multiplies fp32 matrices at {rate / 1e9:.0f} GFLOP/s.")
    with tempfile.TemporaryDirectory() as scratch:
        return all([compare(name, arguments.data, model, rate, Path(scratch)) for name in arguments.cases])  # noqa: C419


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
