"""Times the demo's steps beside those of another checkout, such as the last release's, in turn.

    python -m benchmarks.demo CHECKOUT [--runs 3]

Each run has a new home. Run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import report, spread, tunelathe
from tunelathe.hardware import cpu

TARGET = 0.7


def step_seconds(checkout):
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        settings = {"PYTHONPATH": checkout, "TUNELATHE_HOME": f"{scratch}/home"}
        tunelathe("init", "demo", **settings)
        result = json.loads(tunelathe("run", "demo/recipe.yaml", "--json", **settings).output)
    seconds = {step["name"]: step["seconds"] for step in result["steps"]}
    slow = ", ".join(f"{name} {own:.1f}" for name, own in seconds.items() if own >= 1)
    score = result["engines"][0]["quality"]["exact_match"]
    print(f"       {checkout.name}: {sum(seconds.values()):.1f} s for {score:.1%} ({slow})", flush=True)
    return sum(seconds.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--runs", type=int, default=3)
    arguments = parser.parse_args()
    sides = Path(__file__).parents[1], arguments.checkout.resolve()
    pairs = [[step_seconds(side) for side in sides] for _ in range(arguments.runs)]
    ratios = [ours / theirs for ours, theirs in pairs]
    return report(f"{cpu()}: {spread(ratios)} of the time (target {TARGET})", statistics.median(ratios) <= TARGET)


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
