"""Teaches SmolLM2-135M Snips' intents from prompts alone, with SmolLM2-1.7B under the long prompt as its teacher.

    python -m benchmarks.teaching [FOLDER]

A folder that was used before saves asking again. Run nothing else while the two are timed, at the end.
The data is Snips' NLU benchmark (CC0; Coucke et al. 2018). Only its test rows' labels are read, to score with.
"""

import json
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import tunelathe
from benchmarks.measuring import DATA, MODEL, PAUSE, RUNS, report, spread
from tunelathe.backends.opening import open_chat
from tunelathe.files import write_json
from tunelathe.inference.session import Capacity
from tunelathe.work.base import Context

TEACHER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
INTENTS = [
    *("AddToPlaylist", "BookRestaurant", "GetWeather", "PlayMusic"),
    *("RateBook", "SearchCreativeWork", "SearchScreeningEvent"),
]
TIMED, LIMIT = 4 * RUNS, 12


def rows(name):
    return [json.loads(line) for line in (DATA / "snips" / name).read_text().splitlines()]


def main(scratch):
    system = rows("train_long_prompt.jsonl")[0]["messages"][0]
    prompts = rows("unlabelled.jsonl") + [{"prompt": row["messages"][1]["content"]} for row in rows("train.jsonl")]
    write_json(scratch / "prompts.json", prompts)
    teacher = {"model": TEACHER, "system": system["content"], "answers": INTENTS, "max_new_tokens": LIMIT}
    data = {"train": {"source": "prompts.json", "teacher": teacher}, "eval": str(DATA / "snips" / "test.jsonl")}
    recipe = {"name": "taught", "model": MODEL, "data": data | {"system": "Name the intent."}}
    settings = {"engines": [{"quantization": "w8a8"}], "benchmark": {"score_base": False, "concurrency": []}}
    write_json(scratch / "recipe.yaml", recipe | settings)
    result = tunelathe.run(scratch / "recipe.yaml")
    ours, theirs = (each["quality"]["exact_match"] for each in (result["engines"][0], result["teacher"]))
    kept = result["model_labelled"]["train_rows"]
    text = f"The student scores {ours:.1%} and its teacher {theirs:.1%}; {kept} of {len(prompts)} answers were kept"
    return report(text, theirs - ours <= 0.03) & speed(result["run"], system, scratch)


def speed(run, system, scratch):
    """The teacher runs as it did when it taught, in torch, with its long prompt computed once."""
    folder, times = tunelathe.export(run, "teacher:weights", scratch / "teacher"), []
    with (
        tunelathe.load_engine(run) as student,
        open_chat(None, folder / "weights", folder / "tokenizer", Context(scratch), Capacity(1, 512)) as teacher,
    ):
        sides = (
            lambda turn: student.chat([turn]),
            lambda turn: teacher.ask(teacher.prompt([system, turn]), LIMIT),
        )
        for row in rows("test.jsonl")[: TIMED + 2]:
            times.append([timed(side, row["messages"][1]) for side in sides])
    times = times[2:]
    rounds = [list(map(statistics.median, zip(*times[start::RUNS], strict=True))) for start in range(RUNS)]
    ours, theirs = (1000 * statistics.median(side) for side in zip(*times, strict=True))
    ratios = [slow / fast for fast, slow in rounds]
    text = f"A request takes {ours:.0f} ms against {theirs:.0f}: {spread(ratios)} times as fast (target 10)"
    return report(text, statistics.median(ratios) >= 10)


def timed(ask, turn):
    time.sleep(PAUSE)
    began = time.perf_counter()
    ask(turn)
    return time.perf_counter() - began


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        kept = sys.argv[1] if sys.argv[1:] else scratch
        os.environ |= {"TUNELATHE_HOME": scratch, "TUNELATHE_STORE": f"{kept}/store"}
        sys.exit(0 if main(Path(scratch)) else "A target was missed.")
