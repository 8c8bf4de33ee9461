"""Times each low-level optimization on and off, on ordinary text. One that gains under 10% is not worth keeping.

    python -m benchmarks.optimizations [NAME ...]

Every run is a process of its own, and the sides take turns. Run nothing else meanwhile.
"""

import json
import sys
import tempfile
import time
from array import array
from pathlib import Path
from unittest import mock

from benchmarks.measuring import DATA, RUNS, report, spread
from benchmarks.training import apart, download_model, ours, prose_rows, tokenize
from tunelathe.environment import configure_libraries

LEAST_GAIN = 1.1
ROWS = 32


class PlainEncoder:
    def __init__(self, tokenizer):
        self.backend = tokenizer.backend

    def encode(self, texts):
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]


# What to replace to switch each one off.
TRAINING = {
    "mallopt": ("tunelathe.train.memory.keep_freed_memory", lambda: None),
    "lanes": ("tunelathe.train.passes.can_use_lanes", lambda scorer: False),
    "short-attention": ("tunelathe.train.attention._SHORT_DEPTH", 0),
}
TOKENIZING = {"word-cache": ("tunelathe.data.sequences.Encoder", PlainEncoder)}


def training_seconds(off, inputs):
    if off:
        mock.patch(*TRAINING[off]).start()
    return ours(inputs, "sft")["seconds"]


def tokenizing_seconds(off, model, scratch):
    if off:
        mock.patch(*TOKENIZING[off]).start()
    problems = [json.loads(line) for path in sorted(DATA.glob("gsm8k/*.jsonl")) for line in path.open()]
    lines = [json.dumps({"prompt": row["question"], "response": row["answer"]}) for row in problems] + prose_rows(DATA)
    tokenize(lines[:1], "sft", model, scratch)  # the imports
    start = time.perf_counter()
    tokenize(lines, "sft", model, scratch)
    return time.perf_counter() - start


def compare(names, function, *arguments):
    rounds = [{off: apart(function, off, *arguments) for off in (None, *names)} for _ in range(RUNS if names else 0)]
    for name in names:
        on, off = ([times[side] for times in rounds] for side in (None, name))
        gains = sorted(without / with_it for with_it, without in zip(on, off, strict=True))
        text = f"{name}: {spread(on)} s on, {spread(off)} s off, {spread(gains)} times as fast"
        yield report(text, gains[RUNS // 2] >= LEAST_GAIN)


def main():
    configure_libraries()
    asked, model = sys.argv[1:] or [*TRAINING, *TOKENIZING], download_model()
    with tempfile.TemporaryDirectory() as folder:
        inputs = apart(tokenize, prose_rows(DATA)[:ROWS], "sft", model, Path(folder))
        kept = [*compare([name for name in TOKENIZING if name in asked], tokenizing_seconds, model, Path(folder))]
        return all([*kept, *compare([name for name in TRAINING if name in asked], training_seconds, inputs)])


if __name__ == "__main__":
    sys.exit(0 if main() else "An optimization gains under 10%.")
