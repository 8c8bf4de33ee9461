"""Times `tunelathe serve` with an ONNX engine beside llama-server with Q8_0, on the same weights, both through HTTP.

    python -m benchmarks.engines [labels] [slots] [text] [long] [--llama-server PATH] [--home FOLDER]
                                 [--quantization w8a8] [--model ID] [--only quality|speed]

llama-server must be built for this processor, or it is refused. Its options are tried first, and those that
help are kept. A home that was used before saves training again. Run nothing else meanwhile.
The data is HWU64 (CC BY 4.0; Liu et al. 2019), Snips' NLU benchmark (CC0; Coucke et al. 2018) and GSM8K (MIT).
"""

import argparse
import contextlib
import http.client
import json
import os
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import yaml

import tunelathe
from benchmarks import extraction
from benchmarks.limits import Limits
from benchmarks.measuring import DATA, MODEL, PAUSE, RUNS, report, spread
from benchmarks.snips import write_recipe
from tests.support.services import llama_server
from tests.support.serving import serving
from tunelathe.backends.gguf import instructions
from tunelathe.data.tokens import read_cases
from tunelathe.hardware import cpu

CLIENTS = 8
PEER_OPTIONS = [
    "--flash-attn off",
    "--spec-type ngram-simple --spec-ngram-simple-size-n 2 --spec-ngram-simple-size-m 4",
    "--kv-unified",  # it matters only with several slots
]
ONE_EPOCH = {"epochs": 1, "learning_rate": 2e-3}


def sampled(folder, name, train, held_out):
    """A recipe for so many rows of each of two files."""
    sources = {
        split: {"source": str(DATA / file), "max_samples": count}
        for split, (file, count) in (("train", train), ("eval", held_out))
    }
    (folder / "recipe.yaml").write_text(yaml.safe_dump({"name": name, "data": sources, "train": ONE_EPOCH}))
    return folder / "recipe.yaml", {}


def labels(folder):
    return sampled(folder, "labels", ("hwu64/train.csv", 2000), ("hwu64/test.csv", 300))


def slots(folder):
    return extraction.RECIPE, extraction.OVERRIDES


def text(folder):
    recipe, _ = sampled(folder, "text", ("gsm8k/train_first_half.jsonl", 128), ("gsm8k/test.jsonl", 64))
    return recipe, {"benchmark.metrics": ["chrf"], "benchmark.max_new_tokens": 64}


def long(folder):
    """Snips' intents, under a system prompt of several hundred tokens."""
    train = DATA / "snips" / "train_long_prompt.jsonl"
    system = json.loads(train.read_text().splitlines()[0])["messages"][0]
    rows = [json.loads(line)["messages"] for line in (DATA / "snips" / "test.jsonl").read_text().splitlines()]
    (folder / "eval.jsonl").write_text("".join(json.dumps({"messages": [system, *row[1:]]}) + "\n" for row in rows))
    return write_recipe(folder), {"data.train": str(train), "data.eval": "eval.jsonl"}


# How many times as fast we mean to be, how many requests a round has with one client and with all, and a reply's cap.
WORKLOADS = {labels: (5, 12, 32, 64), slots: (3.5, 4, 16, 256), text: (1.2, 2, 8, 128), long: (5, 6, 16, 64)}


class Bench:
    def __init__(self, workload, arguments, scratch):
        self.name = workload.__name__
        self.target, self.few, self.many, self.cap = WORKLOADS[workload]
        self.arguments = arguments
        self.scratch = scratch
        self.engine = f"onnx-{arguments.quantization}"
        self.recipe, overrides = workload(scratch)
        self.overrides = overrides | {
            "model": arguments.model,
            "benchmark.concurrency": [],
            "benchmark.score_base": False,
        }

    def quality(self):
        engines = [{"quantization": self.arguments.quantization}]
        result = tunelathe.run(self.recipe, overrides=self.overrides | {"engines": engines})
        (engine,) = result["engines"]
        metric, tuned = next(iter(result["tuned"]["quality"].items()))
        own = engine["quality"][metric]
        figures = f"{own:.1%} against the tuned model's {tuned:.1%} on {result['tuned']['rows']} rows"
        return report(f"{self.name}: {metric} is {figures}, KL {engine['fidelity']['kl']:.4f}", tuned - own <= 0.01)

    def speed(self):
        engines = [{"quantization": self.arguments.quantization}, {"backend": "gguf", "quantization": "q8_0"}]
        run = tunelathe.run(self.recipe, overrides=self.overrides | {"engines": engines}, until="build")["run"]
        gguf = tunelathe.export(run, "gguf-q8_0", self.scratch / "gguf") / "model.gguf"
        limits = Limits(tunelathe.export(run, self.engine, self.scratch / "onnx"))
        asked = held_out_requests(run, self.scratch)
        held = []
        with serving(f"{run}/{self.engine}") as api:
            for clients, size in ((1, self.few), (CLIENTS, self.many)):
                # Each round has prompts of its own, since llama-server remembers them.
                trial, *parts = [
                    [asked[at % len(asked)] for at in range(n * size, (n + 1) * size)] for n in range(RUNS + 1)
                ]
                with self._peer(gguf, clients, self._best_options(gguf, trial, clients)) as peer:
                    for url in (api.url, peer):
                        self._warm_up(url, trial[0], clients)
                    rounds = [[self._round(url, part, clients) for url in (api.url, peer)] for part in parts]
                held.append(self._report(rounds, clients, size, limits))
        return all(held)

    def _peer(self, gguf, clients, options):
        threads = len(os.sched_getaffinity(0))
        fixed = f"--threads {threads} --parallel {clients} --ctx-size {1024 * clients} --cache-ram 0"
        return llama_server(gguf, *" ".join([fixed, *options]).split(), program=self.arguments.llama_server)

    def _best_options(self, gguf, requests, clients):
        """Try each of llama-server's options in turn, on prompts that no round has, and keep those that help."""

        def seconds(options):
            with self._peer(gguf, clients, options) as url:
                self._warm_up(url, requests[0], clients)
                spent, usages = self._round(url, requests, clients)
            return spent / self._work(usages)

        kept = []
        best = seconds(kept)
        for option in PEER_OPTIONS[: None if clients > 1 else -1]:
            trial = seconds([*kept, option])
            print(f"       with {option.split()[0]}, llama-server takes {trial / best:.2f} of the time", flush=True)
            if trial < best:
                kept.append(option)
                best = trial
        return kept

    def _warm_up(self, url, request, clients):
        """Put the system prompt in every slot's cache."""
        self._round(url, [[*request[:-1], {"role": "user", "content": "Hello"}]] * clients, clients, 8)

    def _work(self, usages):
        """Free text differs between the sides, so it is counted by the token."""
        return sum(each["completion_tokens"] for each in usages) if self.name == "text" else len(usages)

    def _round(self, url, requests, clients, cap=None):
        """Its seconds, and each request's usage. A client asks again as soon as it is answered."""
        time.sleep(PAUSE)
        began = time.perf_counter()
        with ThreadPoolExecutor(clients) as pool:
            usages = list(pool.map(lambda messages: post(url, messages, cap or self.cap), requests))
        return time.perf_counter() - began, usages

    def _report(self, rounds, clients, size, limits):
        sides = list(zip(*rounds, strict=True))
        ours, theirs = (1000 * statistics.median(seconds for seconds, _ in side) / size for side in sides)
        written = [
            statistics.fmean(each["completion_tokens"] for _, usages in side for each in usages) for side in sides
        ]
        paces = [[seconds / self._work(usages) for seconds, usages in pair] for pair in rounds]
        ratios = [peer / own for own, peer in paces]
        prompt = statistics.fmean(each["prompt_tokens"] for _, usages in sides[0] for each in usages)
        print(f"       {written[0]:.1f} tokens a reply against {written[1]:.1f}")
        print(f"       {limits.describe(prompt, written[0], clients)}")
        figures = f"{ours:.1f} ms a request against {theirs:.1f}: {spread(ratios)} times as fast (target {self.target})"
        return report(f"{self.name}, {clients} at once: {figures}", statistics.median(ratios) >= self.target)


def held_out_requests(run, scratch):
    return [case.messages for case in read_cases(tunelathe.export(run, "tokens", scratch / "tokens") / "eval")]


def post(url, messages, cap):
    """One request from a lean client, since it shares the cores. Returns its usage."""
    body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": cap})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.request("POST", "/v1/chat/completions", body.encode(), {"content-type": "application/json"})
        return json.loads(connection.getresponse().read())["usage"]


def require_native(server):
    used = instructions.instruction_sets(server)
    print(f"{cpu()}; llama-server uses {' '.join(used or ['instructions that it does not name'])}", flush=True)
    if used is None or instructions.unused(used):
        sys.exit(f"That llama-server is no fair peer on this processor. {instructions.HOW_TO_BUILD}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=["labels", "slots", "text"])
    parser.add_argument(
        "--llama-server", default=shutil.which("llama-server"), required=not shutil.which("llama-server")
    )
    parser.add_argument("--home")
    parser.add_argument("--quantization", default="w8a8")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--only", choices=["quality", "speed"])
    arguments = parser.parse_args()
    require_native(arguments.llama_server)
    held = []
    for workload in (each for each in WORKLOADS if each.__name__ in arguments.workloads):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TUNELATHE_HOME"] = arguments.home or f"{scratch}/home"
            bench = Bench(workload, arguments, Path(scratch))
            held += [getattr(bench, part)() for part in ("quality", "speed") if arguments.only in (None, part)]
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
