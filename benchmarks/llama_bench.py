"""Compares the decode speed that a run measures through llama-server with llama-bench's, on the same file.

python -m benchmarks.llama_bench      # needs llama.cpp on PATH
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import report, tunelathe
from benchmarks.snips import write_recipe

PROMPT_TOKENS, OUTPUT_TOKENS = 16, 64


def main() -> bool:
    with tempfile.TemporaryDirectory() as scratch:
        settings = ["engines=[{backend: gguf}]", "train.max_steps=1", "data.eval=null", "data.holdout=0"]
        settings.append(f"benchmark={{concurrency: 1, prompt_tokens: {PROMPT_TOKENS}, output_tokens: {OUTPUT_TOKENS}}}")
        options = [part for setting in settings for part in ("--set", setting)]
        done = tunelathe("run", write_recipe(Path(scratch)), *options, "--json", TUNELATHE_HOME=scratch)
        (engine,) = json.loads(done.output)["engines"]
        command = [
            "llama-bench",
            "-m",
            f"{engine['path']}/model.gguf",
            "-t",
            len(os.sched_getaffinity(0)),
            "-o",
            "json",
        ]
        command += ["-p", 0, "-d", PROMPT_TOKENS, "-n", OUTPUT_TOKENS, "-r", 16]
        (peer,) = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    ours, theirs = 1000 / engine["speed"][0]["tpot_ms"]["p50"], peer["avg_ts"]
    return report(
        f"{ours:.1f} tokens/s, llama-bench {theirs:.1f}: {ours / theirs:.2f} times", abs(ours / theirs - 1) <= 0.2
    )


if __name__ == "__main__":
    sys.exit(0 if main() else "They differ by more than 20%.")
