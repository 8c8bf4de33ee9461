"""Fine-tunes SmolLM2-135M-Instruct on the Snips intents and checks that the built int8 engine reaches 95% exact match.

    python -m benchmarks.snips                   # a fresh folder, then a fresh MinIO (needs `minio` on PATH)
    python -m benchmarks.snips --store FOLDER    # that store alone

The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path

import yaml

import tunelathe
from tests.support.services import s3_server

DATA = Path(__file__).parents[2] / "shared" / "data" / "snips"
TARGET = 0.95


def write_recipe(folder: Path, data: Path = DATA) -> Path:
    recipe = {
        "name": "snips",
        "model": "HuggingFaceTB/SmolLM2-135M-Instruct",
        "data": {"train": str(data / "train.jsonl"), "eval": str(data / "test.jsonl")},
        "train": {"epochs": 1, "learning_rate": 2e-3},
        "engines": [{"backend": "onnx", "quantization": "int8"}],
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def measure(recipe: Path, store: str) -> bool:
    start = time.perf_counter()
    result = tunelathe.run(recipe, store=store)
    models = {"base": result["base"], "tuned": result["tuned"], "onnx-int8": result["engines"][0]}
    scores = {name: model["quality"]["exact_match"] for name, model in models.items()}
    print(
        store,
        *(f"{name} {score:.1%}" for name, score in scores.items()),
        f"{time.perf_counter() - start:.0f} s",
        sep="  ",
    )
    return bool(scores["onnx-int8"] >= TARGET)


def main() -> bool:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with train.jsonl and test.jsonl")
    parser.add_argument("--store", help="a store, or `minio` for a fresh MinIO alone")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TUNELATHE_HOME"] = f"{scratch}/home"
        recipe = write_recipe(Path(scratch), arguments.data.absolute())
        passed = []
        for store in [arguments.store] if arguments.store else [f"{scratch}/store", "minio"]:
            if store != "minio":
                passed.append(measure(recipe, store))
                continue
            if not shutil.which("minio"):
                sys.exit("minio is not on PATH. conda-forge has it as minio-server.")
            with s3_server(Path(scratch, "minio")) as server:
                os.environ.update(server.environment)
                passed.append(measure(recipe, f"{server.new_bucket()}/store"))
        return all(passed)


if __name__ == "__main__":
    sys.exit(0 if main() else f"The engine is below {TARGET:.0%}.")
