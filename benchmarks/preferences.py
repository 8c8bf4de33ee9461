"""Runs SFT on the chosen answers of PandaLM's pairs, and then DPO from that result.

    python -m benchmarks.preferences

DPO must begin at ln 2 and raise the share of training pairs whose chosen answer is the likelier. The held-out figure
is only reported. The pairs are PandaLM's test set (Apache-2.0; Wang et al. 2023), judged by people.
"""

import json
import math
import os
import random
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.measuring import DATA, MODEL, report, tunelathe

TRAINING_PAIRS, HELD_OUT_PAIRS = 32, 64


def run(folder: Path, recipe: dict, *options: str) -> dict:
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe | {"engines": [], "benchmark": {"max_new_tokens": 1}}))
    return json.loads(tunelathe("run", folder / "recipe.yaml", *options, "--json").output)


def main(folder: Path) -> bool:
    os.environ["TUNELATHE_HOME"] = str(folder / "home")
    rows = [json.loads(line) for line in (DATA / "pandalm" / "pairs.jsonl").read_text().splitlines()]
    pairs = random.Random(0).sample(
        list({(row["instruction"], row["input"]): row for row in rows}.values()), TRAINING_PAIRS + HELD_OUT_PAIRS
    )
    answers = [
        {"instruction": row["instruction"], "input": row["input"], "output": row["chosen"]}
        for row in pairs[:TRAINING_PAIRS]
    ]
    for name, part in {"sft": answers, "train": pairs[:TRAINING_PAIRS], "test": pairs[TRAINING_PAIRS:]}.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in part))
    run(folder, {"name": "sft", "model": MODEL, "data": {"train": "sft.jsonl", "holdout": 0}})
    tunelathe("promote", "latest")
    held = []
    for name in ("train", "test"):
        data, train = (
            {"train": "train.jsonl", "eval": f"{name}.jsonl"},
            {"objective": "dpo", "learning_rate": 5e-4, "epochs": 2},
        )
        result = run(folder, {"name": "dpo", "model": "sft@production", "data": data, "train": train})
        before, after = (result[model]["quality"]["preference_accuracy"] for model in ("base", "tuned"))
        text = f"preference accuracy on {name}.jsonl: {before:.1%} before, {after:.1%} after"
        held.append(report(text, after > before) if name == "train" else not print(f"       {text}"))
    first = next(step for step in result["steps"] if step["name"] == "adapter")["metrics"]["losses"][0]
    return all([*held, report(f"the first loss is {first:.6f}", abs(first - math.log(2)) < 1e-4)])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "A target was missed.")
