"""Measures the confidence, the error budget and the constraint on real rows.

    python -m benchmarks.confidence [budget] [unknown] [slots]

A TUNELATHE_HOME that has the runs saves making them again. HWU64 is under CC BY 4.0 (Liu et al. 2019), and Snips
under CC0 (Coucke et al. 2018).
"""

import csv
import json
import random
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import tunelathe as api
from benchmarks import extraction
from benchmarks.classifier import HWU64, read, run, write
from benchmarks.measuring import RUNS, report, spread, tunelathe
from tunelathe.data.predictions import PREDICTIONS, parse_rows
from tunelathe.environment import configure_libraries
from tunelathe.metrics.built_in import METRICS, Answer
from tunelathe.metrics.confidence import certified_threshold
from tunelathe.store.store import open_store

BUDGET = 0.02
ENGINE = [{"backend": "onnx"}]
SPLITS = 1000
MOST_BROKEN = 0.064
"""5%, and two standard errors of so many splits."""


def decisions(result, engine):
    """The held-out rows as the gate had them, each with its confidence."""
    step = next(each for each in result["steps"] if each["name"] == f"{engine['name']}:certify")
    return parse_rows(open_store().blobs.read_file(step["outputs"]["predictions"], PREDICTIONS))


def deferred_by_predict(reference, prompts, folder):
    file = write(folder / "prompts.csv", [{"prompt": prompt} for prompt in prompts])
    (output := folder / "replies.csv").unlink(missing_ok=True)
    tunelathe("predict", reference, file, "-o", output)
    with output.open(newline="", encoding="utf-8") as rows:
        return [row["deferred"].lower() == "true" for row in csv.DictReader(rows)]


def budget(folder):
    settings = f"defer.max_error={BUDGET}", f"defer.data={HWU64 / 'valid.csv'}"
    result, engine, _ = run(HWU64 / "train.csv", HWU64 / "test.csv", *settings)
    found = engine["defer"]
    text = f"{engine['name']} is right on {found['accuracy']:.1%}. It answers {found['coverage']:.1%}"
    yield report(f"{text}, and {found['error']:.1%} wrongly", found["coverage"] >= 0.8)
    text = f"mean confidence {found['mean_confidence']:.1%}; ECE {found['calibration_error']:.3f}"
    is_honest = abs(found["mean_confidence"] - found["accuracy"]) <= 0.03 and found["calibration_error"] < 0.04
    yield report(f"{text}; AUROC {found['auroc']:.3f}", is_honest)
    rows = decisions(result, engine)
    yield splits(rows)
    yield alike(f"{result['run']}/{engine['name']}", rows, folder)


def alike(reference, rows, folder):
    from tests.support.serving import serving, user

    prompts = [row["question"] for row in rows]
    with serving(reference) as server:
        create = server.openai.chat.completions.create
        served = [create(model="tuned", messages=user(prompt)).deferred for prompt in prompts]
    sides = [row["deferred"] for row in rows], served, deferred_by_predict(reference, prompts, folder)
    same = sum(len(set(each)) == 1 for each in zip(*sides, strict=True))
    return report(f"serve, predict and the gate defer alike on {same:,} of {len(rows):,} rows", same == len(rows))


def splits(rows):
    """The stored rows stand for all traffic, so a threshold's true error is its error on them all.

    The other half of a split is only a sample too, and so breaks the budget by chance more often.
    """
    confidences = np.array([row["confidence"] for row in rows])
    is_wrong = np.array([row["scores"]["exact_match"] < 1 for row in rows])
    generator = np.random.default_rng(0)

    def is_broken(calibration, judged):
        threshold = certified_threshold(confidences[calibration], is_wrong[calibration], BUDGET)
        return threshold is not None and (is_wrong & (confidences >= threshold))[judged].mean() > BUDGET

    drawn = np.mean([is_broken(generator.integers(len(rows), size=len(rows) // 2), ...) for _ in range(SPLITS)])
    halved = np.mean([is_broken(*np.array_split(generator.permutation(len(rows)), 2)) for _ in range(SPLITS)])
    return report(
        f"the budget is broken in {drawn:.1%} of the draws; {halved:.1%} of other halves", drawn <= MOST_BROKEN
    )


def unknown(folder):
    """Ten intents are in neither the training rows nor the calibration rows."""
    files = {name: read(f"{name}.csv") for name in ("train", "valid", "test")}
    column = next(name for name in files["train"][0] if name != "prompt")
    left_out = random.Random(0).sample(sorted({row[column] for row in files["train"]}), 10)
    known = {
        name: write(folder / f"known-{name}.csv", [row for row in rows if row[column] not in left_out])
        for name, rows in files.items()
    }
    result, engine, _ = run(known["train"], known["test"], f"defer.max_error={BUDGET}", f"defer.data={known['valid']}")
    others = [row["prompt"] for row in files["test"] if row[column] in left_out]
    share = statistics.fmean(deferred_by_predict(f"{result['run']}/{engine['name']}", others, folder))
    text = f"{share:.1%} of {len(others)} unknown requests are deferred"
    yield report(f"{text}; {engine['defer']['coverage']:.1%} of the known are answered", share >= 0.7)


def slots(folder):
    result = api.run(extraction.RECIPE, overrides=extraction.OVERRIDES | {"defer.max_error": 0.1, "engines": ENGINE})
    (engine,) = result["engines"]
    print("      ", {name: value for name, value in engine["defer"].items() if name != "curve"})
    rows = decisions(result, engine)
    reference = f"{result['run']}/{engine['name']}"
    with api.load_engine(reference) as loaded:
        strays(loaded)
        replies, ratios = with_and_without(loaded, [row["question"] for row in rows])
    kept, free = (
        statistics.fmean(METRICS["json_fields"](Answer(own[row["question"]]), Answer(row["reference"])) for row in rows)
        for own in replies
    )
    whole = sum(reply.finish_reason == "stop" and bool(json.loads(reply)) for reply in replies[0].values())
    changed = sum(reply != replies[1][prompt] for prompt, reply in replies[0].items())
    yield report(f"{whole} of {len(rows)} replies fit the shape, which changed {changed}", whole == len(rows))
    yield report(f"field F1 is {kept:.1%}, and {free:.1%} without the constraint", kept >= free)
    yield report(f"a request takes {spread(ratios)} times as long", statistics.median(ratios) <= 1)
    yield alike(reference, rows, folder)


def strays(loaded):
    """HWU64's test requests, of the intents that Snips has nothing like."""
    is_near = re.compile("weather|music|play|recommend|takeaway|audio").search
    prompts = [row["prompt"] for row in read("test.csv") if not is_near(row["completion"])][::8]
    replies = [loaded.chat(prompt) for prompt in ["What is the capital of Peru?", *prompts]]
    peru, *others = replies
    print(f"       Peru's capital has the confidence {peru.confidence:.3f}, and `deferred` is {peru.deferred}")
    mean, deferred = (statistics.fmean(getattr(each, name) for each in others) for name in ("confidence", "deferred"))
    print(f"       {len(others)} stray requests have a mean confidence of {mean:.3f}, and {deferred:.1%} are deferred")


def with_and_without(loaded, prompts):
    """The replies with the constraint and without it, and for each run the ratio of their times."""
    constraints = loaded._chat.constraint, None
    replies, ratios = ({}, {}), []
    for number in range(RUNS):
        seconds = [0.0, 0.0]
        for place, prompt in enumerate(prompts):
            for side in (0, 1) if (number + place) % 2 else (1, 0):
                loaded._chat.constraint = constraints[side]
                start = time.perf_counter()
                replies[side][prompt] = loaded.chat(prompt)
                seconds[side] += time.perf_counter() - start
        ratios.append(seconds[0] / seconds[1])
    return replies, ratios


PARTS = {part.__name__: part for part in (budget, unknown, slots)}

if __name__ == "__main__":
    configure_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        results = [each for name in sys.argv[1:] or PARTS for each in PARTS[name](Path(scratch))]
    sys.exit(0 if all(results) else "A target was missed.")
