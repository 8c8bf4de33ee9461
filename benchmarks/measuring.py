"""Runs a program and takes its time and peak memory."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

DATA = Path(__file__).parents[2] / "shared" / "data"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RUNS = 5
PAUSE = 0.3  # between requests: llama-server keeps a core spinning for 0.2 s after one, which slows the next side


class Measured(NamedTuple):
    seconds: float
    megabytes: float
    output: str


def measure(*arguments: object, codes: tuple[int, ...] = (0,), **environment: object) -> Measured:
    """`arguments` follow `python`. The caller must be small: a child's peak starts at its parent's."""
    start, variables = time.perf_counter(), os.environ | {name: str(value) for name, value in environment.items()}
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=output, stderr=errors, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        seconds, process.returncode = time.perf_counter() - start, os.waitstatus_to_exitcode(status)
        for file in (output, errors):
            file.seek(0)
        if process.returncode not in codes:
            sys.exit(f"{arguments} ended with {process.returncode}:\n{errors.read()}")
        return Measured(seconds, usage.ru_maxrss * 1024 / 1e6, output.read())


def tunelathe(*arguments: object, codes: tuple[int, ...] = (0,), **environment: object) -> Measured:
    return measure("-m", "tunelathe", *arguments, codes=codes, **environment)


def report(text: str, holds: bool) -> bool:
    print(f"{'ok    ' if holds else 'MISSED'} {text}", flush=True)
    return holds


def spread(values: list[float]) -> str:
    """The median, and the range in brackets."""
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"
