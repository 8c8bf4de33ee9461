"""Shows what a recipe reaches with no tuning: by the default rate, and by `search: auto` beside a grid.

    python -m benchmarks.searching [default] [auto] [rates] [--folder FOLDER]

`rates` is what the default was fitted on: a third of the published rule's rate, and one, two and three times it, on two
models and two tasks.
The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers.
"""

import argparse
import itertools
import os
import sys
import tempfile
from pathlib import Path

import tunelathe
from benchmarks import extraction
from benchmarks.measuring import DATA, MODEL, report
from tunelathe.files import write_json

GRID_RATES, GRID_EPOCHS = (5e-4, 1e-3, 2e-3, 4e-3), (1, 3)
SWEPT = {
    MODEL: (6.3e-4, 1.9e-3, 3.7e-3, 5.7e-3),
    "HuggingFaceTB/SmolLM2-360M-Instruct": (4.3e-4, 1.3e-3, 2.5e-3, 3.9e-3),
}
SNIPS = {"data.train": str(DATA / "snips" / "train.jsonl"), "data.eval": str(DATA / "snips" / "test.jsonl")}
SLOTS = extraction.OVERRIDES | {"train.epochs": 1}
TASKS = {"intents": SNIPS, "slots": SLOTS | {"data.columns.prompt": "text"}}


def run(folder, task, settings):
    """The result of a recipe that has no `train` section, and its score."""
    benchmark = {"score_base": False, "concurrency": []}
    write_json(recipe := folder / "recipe.yaml", {"model": MODEL, "engines": [], "benchmark": benchmark})
    result = tunelathe.run(recipe, overrides=TASKS[task] | settings)
    return result, next(iter(result["tuned"]["quality"].values()))


def trained_tokens(result):
    return sum({s["key"]: s["metrics"]["tokens"] for s in result["steps"] if s["role"] == "adapter"}.values())


def default(folder):
    score = run(folder, "intents", {})[1]
    return report(f"With no `train` section, Snips reaches {score:.1%} (target 95%)", score >= 0.95)


def auto(folder):
    grid = {}
    for epochs, rate in itertools.product(GRID_EPOCHS, GRID_RATES):
        grid[epochs, rate] = run(folder, "slots", {"train.epochs": epochs, "train.learning_rate": rate})
        print(f"       {epochs} epochs at {rate:g}: {grid[epochs, rate][1]:.1%}", flush=True)
    (result, score), best = run(folder, "slots", {"search": "auto"}), max(score for _, score in grid.values())
    cost = trained_tokens(result) / trained_tokens(grid[1, GRID_RATES[0]][0])
    chosen = next(each["name"] for each in result["candidates"] if each["chosen"])
    text = f"auto chose {chosen}: {score:.1%} against {best:.1%}, for {cost:.1f} times a plain run's tokens"
    return report(text, best - score <= 0.02 and cost <= 4)


def rates(folder):
    for model, task in itertools.product(SWEPT, TASKS):
        for rate in SWEPT[model]:
            result, score = run(folder, task, {"model": model, "train.learning_rate": rate})
            print(f"       {model}, {task}, {rate:g}: {score:.1%}, loss {result['tuned']['loss']:.3f}", flush=True)
    return True


def main():
    parts = {each.__name__: each for each in (default, auto, rates)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--folder", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ |= {"TUNELATHE_HOME": scratch, "TUNELATHE_STORE": f"{arguments.folder or scratch}/store"}
        held = [parts[name](Path(scratch)) for name in arguments.parts]
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
