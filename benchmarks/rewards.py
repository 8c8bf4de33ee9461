"""Checks that `grpo` teaches SmolLM2-135M a form from prompts alone, and times its step beside TRL's.

    python -m benchmarks.rewards learning [--tasks brief asking] [--seeds 0 1 2]
    python -m benchmarks.rewards speed [--runs 5]

The prompts are from HWU64 (CC BY 4.0; Liu et al. 2019) and Snips' NLU benchmark (CC0; Coucke et al. 2018).
For `speed`, each side takes one step from the base model in a process of its own: it samples eight replies to each of
the same prompts, and learns from every group. Run nothing else meanwhile.
"""

import argparse
import csv
import functools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import yaml

import tunelathe
from benchmarks.measuring import DATA, MODEL, RUNS, report, spread
from benchmarks.reward_checks import varies
from benchmarks.training import apart, download_model, fastest_peer, peak_megabytes, peer_model
from tests.support.needs import ROOT
from tunelathe.environment import configure_libraries
from tunelathe.hardware import cpu

LEAST_GAIN = 0.3
TASKS = {
    "brief": (None, f"{ROOT}/examples/rewards/checks.py:is_brief"),
    "asking": ("Reply with one question.", f"{Path(__file__).with_name('reward_checks.py')}:is_one_question"),
}
PROMPTS, GROUP, NEW_TOKENS = 4, 8, 32
# How many times as fast as tuned TRL we mean to be, and its micro-batches. Large ones of long rows outgrow memory.
CASES = {"short prompts": (2, (8, 2, 32)), "Snips' long prompt": (4, (4, 1, 8))}


def requests(file, count):
    with (DATA / "hwu64" / file).open(newline="", encoding="utf-8") as rows:
        return [row["prompt"] for row in random.Random(0).sample(list(csv.DictReader(rows)), count)]


def run(folder, rows, train, **options):
    """Run a recipe on rows that have no answers, with a new home."""
    for split, own in rows.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"messages": each}) + "\n" for each in own))
    data = {split: f"{split}.jsonl" for split in rows} | ({} if "eval" in rows else {"holdout": 0})
    recipe = {"name": "form", "model": MODEL, "data": data, "train": {"objective": "grpo"} | train, "engines": []}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    (folder / "site.yaml").write_text("allow: {code: true}")
    os.environ["TUNELATHE_HOME"] = str(folder / "home")
    result = tunelathe.run(folder / "recipe.yaml", site=folder / "site.yaml", **options)
    return result, next(step["metrics"] for step in result["steps"] if step["name"] == "adapter")


def chats(system, prompts):
    start = [{"role": "system", "content": system}] if system else []
    return [[*start, {"role": "user", "content": prompt}] for prompt in prompts]


def learning(arguments):
    for task in arguments.tasks:
        system, reward = TASKS[task]
        rows = {"train": chats(system, requests("train.csv", 160)), "eval": chats(system, requests("test.csv", 64))}
        for seed in arguments.seeds:
            with tempfile.TemporaryDirectory() as scratch:
                result, figures = run(Path(scratch), rows, {"rewards": [reward], "seed": seed})
            before, after = (next(iter(result[model]["quality"].values())) for model in ("base", "tuned"))
            print("       by step:", " ".join(f"{step['reward']:.2f}" for step in figures["rewards"]))
            text = (
                f"{task}, seed {seed}: {before:.2f} before and {after:.2f} after, in {figures['train_seconds']:.0f} s"
            )
            yield report(text, after - before >= LEAST_GAIN)


def our_step(conversations, seed):
    from tunelathe.train.grpo.rollouts import Rollouts

    reward = f"{Path(__file__).with_name('reward_checks.py')}:varies"
    train = {"rewards": [reward], "batch_size": PROMPTS, "max_new_tokens": NEW_TOKENS, "max_steps": 1, "seed": seed}
    # A reply that is cut off gets 0, and a group of those would be skipped, which would flatter our side.
    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(Rollouts, "_is_cut_off", return_value=False):
        _, figures = run(Path(scratch), {"train": conversations}, train, until="finetune")
    (step,) = figures["rewards"]
    assert not step["skipped"]
    return {"seconds": figures["train_seconds"], "megabytes": peak_megabytes(), "length": step["length"]}


def trl_step(conversations, seed, options):
    import datasets
    import trl
    from peft import LoraConfig
    from transformers import PrinterCallback, TrainerCallback

    class Stopwatch(TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.start = time.perf_counter()

        def on_step_end(self, *_, **__):
            self.seconds = time.perf_counter() - self.start

    watch = Stopwatch()
    options = {"bf16": False} | options
    model = peer_model(download_model(), options)
    options["gradient_accumulation_steps"] = PROMPTS * GROUP // options["per_device_train_batch_size"]
    options |= {"use_cpu": True, "max_steps": 1, "max_completion_length": NEW_TOKENS, "seed": seed}
    options |= {"report_to": [], "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    with tempfile.TemporaryDirectory() as scratch:
        trainer = trl.GRPOTrainer(
            model=model,
            reward_funcs=lambda completions, **_: [varies(each[0]["content"], "", {}) for each in completions],
            args=trl.GRPOConfig(scratch, **options),
            train_dataset=datasets.Dataset.from_list([{"prompt": each} for each in conversations]),
            peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
            callbacks=[watch],
        )
        trainer.remove_callback(PrinterCallback)
        trainer.train()
    length = trainer.state.log_history[0]["completions/mean_length"]
    return {"seconds": watch.seconds, "megabytes": peak_megabytes(), "length": length}


def speed(arguments):
    with (DATA / "snips" / "train_long_prompt.jsonl").open() as rows:
        long_prompt = json.loads(next(rows))["messages"][0]["content"]

    def timed(name, options=None, *, conversations, seed=0):
        found = apart(trl_step, conversations, seed, options) if options else apart(our_step, conversations, seed)
        print("       {}: {seconds:.1f} s, {megabytes:.0f} MB, {length:.0f} tokens a reply".format(name, **found))
        return found

    for (case, (target, sizes)), system in zip(CASES.items(), (None, long_prompt), strict=True):
        step = functools.partial(timed, conversations=chats(system, requests("train.csv", PROMPTS)))
        best, options = fastest_peer(step, [{"per_device_train_batch_size": size} for size in sizes])
        pairs = [(step(best, options, seed=seed), step("tunelathe", seed=seed)) for seed in range(arguments.runs)]
        speeds = [theirs["seconds"] / ours["seconds"] for theirs, ours in pairs]
        memory = [ours["megabytes"] / theirs["megabytes"] for theirs, ours in pairs]
        text = f"{case}, against {best}: {spread(speeds)} times as fast (target {target}), {spread(memory)} the memory"
        yield report(text, statistics.median(speeds) >= target and statistics.median(memory) <= 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["learning", "speed"])
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--runs", type=int, default=RUNS)
    arguments = parser.parse_args()
    configure_libraries()
    print(cpu())
    return all(list({"learning": learning, "speed": speed}[arguments.part](arguments)))


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
