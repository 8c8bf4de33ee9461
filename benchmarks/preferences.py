"""Runs SFT on the chosen answers of PandaLM's pairs, and then DPO from that result.

    python -m benchmarks.preferences

DPO's loss must begin at ln 2, and fall. The share of held-out pairs whose chosen answer is the likelier is only
reported. The pairs are PandaLM's test set (Apache-2.0; Wang et al. 2023), judged by people.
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
    data = {"train": "train.jsonl", "eval": "test.jsonl"}
    train = {"objective": "dpo", "learning_rate": 5e-4, "epochs": 2}
    result = run(folder, {"name": "dpo", "model": "sft@production", "data": data, "train": train})
    before, after = (result[model]["quality"]["preference_accuracy"] for model in ("base", "tuned"))
    print(f"       held-out preference accuracy: {before:.1%} before, {after:.1%} after")
    first, *_, last = next(step for step in result["steps"] if step["name"] == "adapter")["metrics"]["losses"]
    return report(f"the loss falls from {first:.6f} to {last:.3f}", abs(first - math.log(2)) < 1e-4 and last < first)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(0 if main(Path(scratch)) else "A target was missed.")
