"""Times each feature through the interfaces that users call, on a small and a large input, beside another checkout.

    python -m benchmarks.interfaces RECIPE [--other CHECKOUT] [--runs 3] [--only predict serve]

RECIPE trains a generator on prompts like HWU64's, and has one engine. Each checkout runs it in TUNELATHE_HOME first.
The inputs are HWU64's validation rows (CC BY 4.0; Liu et al. 2019) and GSM8K (MIT), and differ in every run, so that
no step is found in the store. Run nothing else meanwhile.
"""

import argparse
import contextlib
import json
import os
import random
import statistics
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.classifier import read, write
from benchmarks.measuring import DATA, measure, spread, tunelathe
from tests.support.needs import ROOT
from tests.support.serving import eventually, serving
from tunelathe.hardware import cpu
from tunelathe.process import Program, free_port
from tunelathe.recipe.load import load_recipe

SMALL, LARGE = 8, 256
_IN_PYTHON = """
import sys, tunelathe
with tunelathe.load_engine(sys.argv[1]) as engine:
    for prompt in sys.argv[2:]:
        engine.chat(prompt)
"""


class Side:
    """One checkout. Each method gives the seconds of some cells of the table."""

    def __init__(self, checkout, recipe, scratch):
        self.name = checkout.name
        self.recipe = recipe
        self.scratch = scratch
        self.variables = {"PYTHONPATH": str(checkout)}
        self.run = json.loads(self._command("run", recipe, "--json").output)["run"]

    def _command(self, *arguments):
        return tunelathe(*arguments, **self.variables)

    def commands(self, rows):
        yield "--help", self._command("--help").seconds
        yield "runs", self._command("runs").seconds
        yield "show", self._command("show", self.run).seconds
        yield "run, with nothing to do", self._command("run", self.recipe).seconds
        yield "export", self._command("export", self.run, "model", tempfile.mkdtemp(dir=self.scratch)).seconds

    def plan(self, rows):
        for size, file in (("640 rows", "hwu64/train_10.csv"), ("3,737 long rows", "gsm8k/train_first_half.jsonl")):
            settings = "--set", f"data.train={DATA / file}"
            yield f"plan, {size}", self._command("plan", self.recipe, *settings).seconds
            yield f"data, {size}", self._command("data", self.recipe, *settings).seconds

    def chat(self, rows):
        prompts = [row["prompt"] for row in rows]
        yield "chat, one prompt", self._command("chat", self.run, "-p", prompts[0]).seconds
        for count in (1, 64):
            yield (
                f"load_engine and {count} chats",
                measure("-c", _IN_PYTHON, self.run, *prompts[:count], **self.variables).seconds,
            )

    def predict(self, rows):
        for count in (SMALL, LARGE):
            file = write(self.scratch / "rows.csv", rows[:count])
            output = Path(tempfile.mkdtemp(dir=self.scratch), "replies.csv")
            yield f"predict, {count} rows", self._command("predict", self.run, file, "-o", output).seconds

    def evaluate(self, rows):
        for count in (SMALL, LARGE):
            file = write(self.scratch / "rows.csv", rows[:count])
            yield f"evaluate, {count} rows", self._command("evaluate", self.run, "--data", file).seconds

    def serve(self, rows):
        prompts = [row["prompt"] for row in rows]
        with contextlib.ExitStack() as stack:
            began = time.perf_counter()
            api = stack.enter_context(serving(self.run, **self.variables))
            yield "serve, until it listens", time.perf_counter() - began
            for clients in (1, 8):
                yield f"serve, 64 requests from {clients}", _asked(api, prompts[:64], clients)
            yield "serve, a prompt of 2,000 tokens", _asked(api, [" ".join(prompts)[:9000]], 1)

    def deployment(self, rows):
        port = free_port()
        lines = []
        command = ["tunelathe", "up", self.recipe, "--port", str(port)]
        variables = self.variables | {"PREFECT_API_URL": f"http://127.0.0.1:{port}/api"}
        began = time.perf_counter()
        with Program(command, env=os.environ | self.variables, on_line=lines.append, grace_seconds=60):
            eventually(lambda: any("Ctrl-C" in line for line in lines), 300)
            yield "up, until it is ready", time.perf_counter() - began
            yield (
                "trigger, with nothing to do",
                tunelathe("trigger", load_recipe(self.recipe).name, "--wait", **variables).seconds,
            )


def _asked(api, prompts, clients):
    began = time.perf_counter()
    with ThreadPoolExecutor(clients) as pool:
        assert all(reply.status_code == 200 for reply in pool.map(api.post, prompts))
    return time.perf_counter() - began


PARTS = ["commands", "plan", "chat", "predict", "evaluate", "serve", "deployment"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recipe", type=lambda name: Path(name).resolve())
    parser.add_argument("--other", type=lambda name: Path(name).resolve())
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    arguments = parser.parse_args()
    print(cpu())
    rows = read("valid.csv")
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        sides = [Side(each, arguments.recipe, Path(scratch)) for each in (ROOT, arguments.other) if each]
        for part in arguments.only:
            seconds = defaultdict(lambda: defaultdict(list))
            for _ in range(arguments.runs):
                for side in sides:
                    for cell, own in getattr(side, part)(random.sample(rows, LARGE)):
                        seconds[cell][side.name].append(own)
            for cell, by_side in seconds.items():
                ours, *others = by_side.values()
                beside = [
                    f", {spread([a / b for a, b in zip(ours, each, strict=True)])} of {statistics.median(each):.2f} s"
                    for each in others
                ]
                print(f"{cell:<34}{statistics.median(ours):6.2f} s{''.join(beside)}", flush=True)


if __name__ == "__main__":
    main()
