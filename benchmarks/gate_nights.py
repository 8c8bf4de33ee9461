"""Twelve nightly retrains under `gate: {}` on growing HWU64 data, three of them spoilt, with each night's verdict.

    python -m benchmarks.gate_nights            # a tiny random model, on all 64 intents
    python -m benchmarks.gate_nights smollm     # SmolLM2-135M with default settings, on every eighth intent

The data is HWU64 (CC BY 4.0; Liu et al. 2019), labelled by crowd workers and that paper's annotators.
"""

import csv
import json
import random
import sys
import tempfile
from pathlib import Path

import yaml

from benchmarks.measuring import DATA, MODEL, tunelathe
from tests.support.models import random_model, save_tokenizer
from tests.support.projects import write_jsonl

NIGHTS = 12
VOCABULARY = 2000


def read(name):
    with (DATA / "hwu64" / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def shuffled_labels(rows, _):
    labels = random.Random(0).sample([row["completion"] for row in rows], len(rows))
    return [row | {"completion": label} for row, label in zip(rows, labels, strict=True)]


def without_a_label(rows, _):
    return [row for row in rows if row["completion"] != rows[0]["completion"]]


def leaked_test_rows(rows, held_out):
    return rows + [row | {"prompt": row["prompt"].upper()} for row in held_out[::2]]


SPOILT = {4: shuffled_labels, 7: without_a_label, 9: leaked_test_rows}


def tiny_settings(folder, rows):
    random_model(vocab_size=VOCABULARY, hidden_size=128, initializer_range=0.02).save_pretrained(folder)
    save_tokenizer(folder, texts=[text for row in rows for text in row.values()], size=VOCABULARY)
    train = {"method": "full", "epochs": 5, "batch_size": 32, "learning_rate": 1e-3, "warmup": 0.1}  # by valid.csv
    return {"model": str(folder), "train": train}


def main(folder, is_tiny):
    train, held_out = read("train.csv"), read("test.csv")
    if not is_tiny:
        kept = sorted({row["completion"] for row in train})[::8]
        train, held_out = ([row for row in rows if row["completion"] in kept] for rows in (train, held_out))
    random.Random(0).shuffle(train)
    write_jsonl(folder / "test.jsonl", held_out)
    recipe = {"name": "assistant", "data": {"train": "train.jsonl", "eval": "test.jsonl"}, "engines": [], "gate": {}}
    recipe |= tiny_settings(folder / "tiny", train[: len(train) // 4]) if is_tiny else {"model": MODEL}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    for night in range(1, NIGHTS + 1):
        rows = train[: len(train) * (night + 3) // (NIGHTS + 3)]
        spoil = SPOILT.get(night)
        write_jsonl(folder / "train.jsonl", spoil(rows, held_out) if spoil else rows)
        result = json.loads(tunelathe("run", folder, "--json", codes=(0, 3), TUNELATHE_HOME=folder / "home").output)
        gate = result["gate"]
        print(f"Night {night}, {spoil.__name__ if spoil else 'good'}, {len(rows):,} rows: {gate['outcome']}")
        print("".join(f"  {'ok' if rule['passed'] else 'NO'} {rule['text']}\n" for rule in gate["rules"]), flush=True)
        if night == 1 and not gate["promoted"]:
            tunelathe("promote", result["run"], TUNELATHE_HOME=folder / "home")
            print("  It is promoted by hand, so that later nights have a production.\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), is_tiny=sys.argv[1:] != ["smollm"])
