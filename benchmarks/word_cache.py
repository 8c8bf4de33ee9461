"""Times tokenizing with and without the cache of words in data/encode.py, which must gain 10% to be worth keeping.

    python -m benchmarks.word_cache

The rows are GSM8K's and PandaLM's, each once. Every run is a process of its own, and the sides take turns.
"""

import json
import statistics
import sys
import tempfile
import time
from array import array
from pathlib import Path
from unittest import mock

from benchmarks.measuring import DATA, RUNS, report, spread
from benchmarks.training import apart, download_model, prose_rows, tokenize
from tunelathe.environment import configure_libraries


class PlainEncoder:
    def __init__(self, tokenizer):
        self.backend = tokenizer.backend

    def encode(self, texts):
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]


def seconds(cached, model, scratch):
    if not cached:
        mock.patch("tunelathe.data.sequences.Encoder", PlainEncoder).start()
    problems = [json.loads(line) for path in sorted(DATA.glob("gsm8k/*.jsonl")) for line in path.open()]
    lines = [json.dumps({"prompt": row["question"], "response": row["answer"]}) for row in problems] + prose_rows(DATA)
    tokenize(lines[:1], "sft", model, scratch)  # the imports
    start = time.perf_counter()
    tokenize(lines, "sft", model, scratch)
    return time.perf_counter() - start


def main():
    configure_libraries()
    model = download_model()
    with tempfile.TemporaryDirectory() as folder:
        rounds = [[apart(seconds, cached, model, Path(folder)) for cached in (True, False)] for _ in range(RUNS)]
    (on, off), gains = zip(*rounds, strict=True), [plain / cached for cached, plain in rounds]
    return report(
        f"{spread(on)} s with, {spread(off)} s without: {spread(gains)} times", statistics.median(gains) >= 1.1
    )


if __name__ == "__main__":
    sys.exit(0 if main() else "The cache gains under 10%.")
