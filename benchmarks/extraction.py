"""Runs examples/extraction on Snips' slots, as the files are, and gives the field F1.

    python -m benchmarks.extraction

The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers.
"""

import tunelathe
from benchmarks.measuring import DATA
from tests.support.needs import ROOT

RECIPE = ROOT / "examples" / "extraction" / "recipe.yaml"
OVERRIDES = {
    "name": "slots",
    "data.train": str(DATA / "snips" / "slots_train.jsonl"),
    "data.eval": str(DATA / "snips" / "slots_test.jsonl"),
    "data.system": "Write the intent and the slots as JSON.",
    "data.columns.response": ["intent", "slots"],
    "train.epochs": 2,
    "benchmark.metrics": ["json_fields", "valid_json", "exact_match"],
}

if __name__ == "__main__":
    result = tunelathe.run(RECIPE, overrides=OVERRIDES)
    print(
        f"Run {result['run']}:", ", ".join(f"{name} {score:.1%}" for name, score in result["tuned"]["quality"].items())
    )
