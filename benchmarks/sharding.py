"""Measures each process's peak memory in a full fine-tune of a 400M model, alone and sharded over gloo.

    python -m benchmarks.sharding

The peak is of resident memory, mapped files included, from start to end: loading, training, a checkpoint and saving.
"""

import contextlib
import re
import shutil
import sys
import tempfile
import threading
from pathlib import Path

import numpy as np
import psutil

from benchmarks.measuring import report
from benchmarks.training import apart
from tests.support.models import random_model, save_tokenizer
from tests.support.training import inputs_for, noise, row, train
from tunelathe.environment import configure_libraries
from tunelathe.evaluation.gpu_check import KeptCheckpoint

SHAPE = {"hidden_size": 960, "intermediate_size": 2560, "num_hidden_layers": 36, "vocab_size": 49152}
SHAPE |= {"num_attention_heads": 15, "num_key_value_heads": 5, "tie_word_embeddings": True, "initializer_range": 0.02}
SETTINGS = {"method": "full", "sharding": "fsdp", "batch_size": 4, "checkpoint_steps": 2}


def make_inputs(folder):
    random_model(**SHAPE).bfloat16().save_pretrained(folder / "model")
    return inputs_for(folder, save_tokenizer(folder / "model"), [[row(noise(n, 48), 16)] for n in range(16)])


def peak_of(process):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024 / 1e6


def fine_tune(inputs, processes, checkpoint):
    """Returns the metrics, and the peak in MB of each process that trained."""
    peaks, ended = {}, threading.Event()

    def watch():
        while not ended.wait(0.2):
            for child in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.Error, OSError, TypeError):  # it has just ended
                    if "RANK" in child.environ():
                        peaks[child.pid] = peak_of(child)

    threading.Thread(target=watch, daemon=True).start()
    metrics, output = train(inputs, {"checkpoints": KeptCheckpoint(checkpoint)}, processes=processes, **SETTINGS)
    ended.set()
    shutil.rmtree(output.parent)
    return metrics, list(peaks.values()) if processes > 1 else [peak_of(psutil.Process())]


def main():
    configure_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        inputs = apart(make_inputs, Path(scratch))
        alone, (whole,) = apart(fine_tune, inputs, 1, Path(scratch, "one"))
        shutil.rmtree(Path(scratch, "one"))
        four, peaks = apart(fine_tune, inputs, 4, Path(scratch, "four"))
        two, _ = apart(fine_tune, inputs, 2, Path(scratch, "four"))
    errors = [np.abs(np.divide(each["losses"], alone["losses"]) - 1).max() for each in (four, two)]
    shares = ", ".join(f"{peak:,.0f}" for peak in peaks)
    resumed = f"2 processes resume from step {two['resumed_from_step']}, with losses within {errors[1]:.1e}"
    return all(
        [
            report(
                f"1 process: {whole:,.0f} MB; 4: {shares} MB, at most {max(peaks) / whole:.2f} of that",
                len(peaks) == 4 and max(peaks) < whole / 2,
            ),
            report(f"their losses are one process's to {errors[0]:.1e}", errors[0] < 1e-5),
            report(resumed, two["resumed_from_step"] == 2 and errors[1] < 1e-5),
        ]
    )


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
