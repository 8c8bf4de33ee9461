"""Takes SmolLM2-135M-Instruct through the whole product on the Snips intents, in a folder and on MinIO.

    python -m benchmarks.snips [folder] [minio]      # the second needs `minio` on PATH

The int8 engine must reach 95% exact match and be promoted. With no floor set, a retrain on shuffled labels must be
refused. A rollback must restore the first version, and outlast the next run of the recipe that it undid.

The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.measuring import DATA, MODEL, report, tunelathe
from tests.support.services import s3_server

TARGET = 0.95


def write_recipe(folder: Path, data: Path = DATA / "snips") -> Path:
    recipe = {
        "name": "snips",
        "model": MODEL,
        "data": {"train": str(data / "train.jsonl"), "eval": str(data / "test.jsonl")},
        "train": {"epochs": 1, "learning_rate": 2e-3},
        "engines": [{"backend": "onnx", "quantization": "int8"}],
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return folder / "recipe.yaml"


def write_shuffled(path: Path) -> Path:
    rows = [json.loads(line)["messages"] for line in (DATA / "snips" / "train.jsonl").read_text().splitlines()]
    answers = random.Random(0).sample([row[-1] for row in rows], len(rows))
    pairs = zip(rows, answers, strict=True)
    path.write_text("".join(json.dumps({"messages": [*row[:-1], answer]}) + "\n" for row, answer in pairs))
    return path


def check(folder: Path, store: str) -> bool:
    def ask(*arguments: object) -> dict:
        done = tunelathe(*arguments, "--store", store, "--json", codes=(0, 3))
        return json.loads(done.output) | {"seconds": done.seconds}

    def production() -> int:
        return ask("models")["models"][0]["aliases"]["production"]

    run = ("run", write_recipe(folder), "--set", "gate={}")
    good = ask(*run)
    scores = [each["quality"]["exact_match"] for each in (good["base"], good["tuned"], good["engines"][0])]
    text = "{}: base {:.1%}, tuned {:.1%}, int8 {:.1%}, in {:.0f} s".format(store, *scores, good["seconds"])
    held = [report(text, scores[-1] >= TARGET and good["gate"]["promoted"])]
    bad = ask(*run, "--set", f"data.train={write_shuffled(folder / 'shuffled.jsonl')}")
    held.append(report(f"shuffled labels: {bad['gate']['reasons']}", bad["status"] == "refused" and production() == 1))
    other = (*run, "--set", "engines=[{backend: onnx, quantization: none}]")
    held.append(
        report("the same weights unquantized become version 2", ask(*other)["gate"]["version"] == production() == 2)
    )
    held.append(report("rollback restores version 1", ask("rollback", "snips")["version"] == production() == 1))
    again = ask(*other)
    return all(
        [*held, report(f"the next run: {again['gate']['reasons']}", again["status"] == "refused" and production() == 1)]
    )


def main(kinds: list[str]) -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TUNELATHE_HOME"], held = f"{scratch}/home", []
        if "folder" in kinds:
            held.append(check(Path(scratch), f"{scratch}/store"))
        if "minio" in kinds:
            os.environ["CI"] = "true"  # so that moto cannot stand in
            with s3_server(Path(scratch, "minio")) as server:
                os.environ.update(server.environment)
                held.append(check(Path(scratch), f"{server.new_bucket()}/store"))
        return all(held)


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1:] or ["folder", "minio"]) else "A target was missed.")
