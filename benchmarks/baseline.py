"""Times the baseline step on HWU64 beside a default training, and on ten times the rows and on 10,000 labels.

The training is SmolLM2-135M's on all of train.csv, and is left out with the argument `alone`.
"""

import json
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import yaml

from benchmarks.gate_nights import read
from benchmarks.measuring import DATA, MODEL, report, spread, tunelathe
from tests.support.models import save_tiny_model
from tests.support.projects import write_jsonl
from tests.support.stages import run_stage
from tunelathe.data.fetch import pin_data
from tunelathe.recipe.data import Data
from tunelathe.site.access import Access
from tunelathe.work.kinds import Baseline, Quality, Split, Tokenize

RUNS = 3


def prepared(folder, name, train, held_out):
    """The step's work and its inputs."""
    files = [str(write_jsonl(folder / f"{name}-{n}.jsonl", rows)) for n, rows in enumerate((train, held_out))]
    data = Data(train=files[0], eval=files[1])
    inputs = run_stage(pin_data(data, Access(), []), {}, folder)[0].outputs
    inputs = run_stage(Split(data=data, objective="sft"), inputs, folder)[0].outputs | {"tokenizer": folder / "tiny"}
    inputs |= run_stage(Tokenize(data=data, objective="sft", chat_template=None), inputs, folder)[0].outputs
    return Baseline(data=data, quality=Quality(metrics=["exact_match"])), inputs


def grown(rows, times):
    """Copies of the rows, each with two more words from the others, so that none repeats."""
    generator = random.Random(0)
    words = [word for row in rows for word in row["prompt"].split()]
    return [row | {"prompt": " ".join([row["prompt"], *generator.choices(words, k=2)])} for row in rows * times]


def main(folder):
    save_tiny_model(folder / "tiny")
    train, held_out = read("train.csv"), read("test.csv")
    many = [row | {"completion": f"label {n}"} for n, row in enumerate((train + read("valid.csv"))[:10_000])]
    sets = {
        "a tenth": (train[::10], held_out),
        "all": (train, held_out),
        "ten times": (grown(train, 10), held_out),
        "10,000 labels": (grown(many, 5), many[::10]),
    }
    steps = {name: prepared(folder, name, *rows) for name, rows in sets.items()}
    seconds = {name: [] for name in steps}
    for _ in range(RUNS):
        for name, step in steps.items():
            start = time.perf_counter()
            score = run_stage(*step, folder)[0].metrics["quality"]["exact_match"]
            seconds[name].append(time.perf_counter() - start)
            if len(seconds[name]) == RUNS:
                print(f"{name}: {len(sets[name][0]):,} rows, {score:.1%}, {spread(seconds[name])} s", flush=True)
    for few, more in (("a tenth", "all"), ("all", "ten times")):
        ratio = statistics.median(seconds[more]) / statistics.median(seconds[few])
        report(f"{more} takes {ratio:.1f} times as long as {few}", ratio <= 11)
    if sys.argv[1:] != ["alone"]:
        data = {"train": str(DATA / "hwu64" / "train.csv"), "eval": str(DATA / "hwu64" / "test.csv")}
        recipe = {"model": MODEL, "data": data, "engines": [], "benchmark": {"score_base": False}}
        (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        result = json.loads(tunelathe("run", folder, "--json", TUNELATHE_HOME=folder / "home").output)
        taken = {step["name"]: step["seconds"] for step in result["steps"]}
        fitting, training = taken["data:baseline"], taken["adapter"]
        print(f"The tuned model scores {result['tuned']['quality']}, and the baseline {result['baseline']['quality']}")
        report(f"In a run the baseline takes {fitting:.1f} s, and training {training:.0f} s", 20 * fitting < training)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
