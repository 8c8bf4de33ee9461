"""Times the engine that `engines: auto` chooses, beside llama-server, on the same weights.

    python -m benchmarks.engines [demo] [snips] [slots] [--model ID] [--folder FOLDER] [--only w8a8] [--prompts N]

`--only` names the ONNX engine, which saves scoring and timing the others that `auto` would try.
It needs llama.cpp on PATH. A folder that was used before saves training again. Run nothing else meanwhile.
The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers.
"""

import argparse
import contextlib
import functools
import http.client
import json
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx

import tunelathe
from benchmarks import extraction
from benchmarks.measuring import DATA, MODEL, PAUSE, RUNS, report, spread
from benchmarks.snips import write_recipe
from tests.support.needs import ROOT
from tests.support.services import llama_server
from tests.support.serving import serving, stored_replies
from tunelathe.backends.onnx.drafts import DRAFTS_FILE
from tunelathe.backends.onnx.session import OnnxSession
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.files import read_json, write_json
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.starter import write_starter

TARGETS = {"demo": 2, "snips": 1.5, "slots": 1.5}
PROMPTS = 70
CLIENTS = 8
WARM_UP = 2
PRODUCTS = {"w8a8": "MatMulIntegerToFloat", "int8": "MatMulNBits"}


def demo(folder):
    return write_starter(folder / "demo"), {}


def snips(folder):
    train = DATA / "snips" / "train_long_prompt.jsonl"
    system = json.loads(train.read_text().splitlines()[0])["messages"][0]
    rows = [json.loads(line)["messages"] for line in (DATA / "snips" / "test.jsonl").read_text().splitlines()]
    (folder / "eval.jsonl").write_text("".join(json.dumps({"messages": [system, *row[1:]]}) + "\n" for row in rows))
    return write_recipe(folder), {"data.train": str(train), "data.eval": "eval.jsonl"}


def slots(folder):
    return ROOT / "examples" / "extraction" / "recipe.yaml", extraction.OVERRIDES


class Bench:
    def __init__(self, workload, model, kept, scratch, only):
        recipe, overrides = workload(scratch)
        self.name, self.scratch, self.store = workload.__name__, scratch, kept / "store"
        os.environ["TUNELATHE_STORE"] = str(self.store)
        engines, levels = ([{"quantization": only}], []) if only else ("auto", [1])
        overrides = overrides | {"model": model, "benchmark.concurrency": levels, "benchmark.score_base": False}
        self.result = tunelathe.run(recipe, overrides=overrides | {"engines": engines, "gate": {"promote": None}})
        gguf = {"engines": [{"backend": "gguf", "quantization": "q8_0"}]}
        self.gguf_run = tunelathe.run(recipe, overrides=overrides | gguf, until="build")["run"]
        self.run, self.engine = self.result["run"], self.result["gate"]["engine"]
        system = {"role": "system", "content": self.result["defaults"]["system"]}
        self.scored = stored_replies(self.run, self.engine, scratch)
        self.asked = [[system, {"role": "user", "content": question}] for question in self.scored]

    def quality(self):
        metric, rows = self.result["gate"]["metric"], self.result["tuned"]["rows"]
        scores = {each["name"]: each["quality"][metric] for each in self.result["engines"]}
        tuned = self.result["tuned"]["quality"][metric]
        for each in self.result["engines"]:
            figures = f"{scores[each['name']]:.1%}, KL {each['fidelity']['kl']:.4f}, {each['bytes'] / 1e6:.0f} MB"
            replay = f", {each['replay']['latency_ms']['p50']:.0f} ms" if each["replay"] else ""
            print(f"       {each['name']}: {figures}{replay}")
        text = f"{self.name}: {self.engine} was chosen, with {metric} {scores[self.engine]:.1%} against {tuned:.1%}"
        yield report(text, self.result["gate"]["passed"] and tuned - scores[self.engine] <= max(0.01, 1 / rows))

    def peer(self, *options):
        """llama-server with Q8_0, on every core and with its prompt cache."""
        folder = self.scratch / "gguf"
        if not folder.exists():
            tunelathe.export(self.gguf_run, "gguf-q8_0", folder)
        threads = str(len(os.sched_getaffinity(0)))
        return llama_server(folder / "model.gguf", "--threads", threads, "--cache-prompt", *options)

    def latency(self, prompts):
        """Each prompt goes once to each side in turn. A round is a fifth of them."""
        asked = self.asked[:: max(1, len(self.asked) // prompts)][: prompts + WARM_UP]
        with tunelathe.load_engine(self.run) as engine, self.peer() as url:
            times = [(timed(engine.chat, each), timed(post, url, each)) for each in asked][WARM_UP:]
        rounds = [map(statistics.median, zip(*times[start::RUNS], strict=True)) for start in range(RUNS)]
        ratios = [theirs / ours for ours, theirs in rounds]
        ours, theirs = (1000 * statistics.median(side) for side in zip(*times, strict=True))
        text = f"{ours:.0f} ms against {theirs:.0f} for llama-server: {spread(ratios)} times as fast"
        yield report(text, statistics.median(ratios) >= TARGETS[self.name])

    def throughput(self):
        """A round gives both servers the same new prompts, two for each client. The first only warms them up."""

        def ask_at_once(url, conversations):
            with ThreadPoolExecutor(CLIENTS) as pool:
                list(pool.map(functools.partial(post, url), conversations))

        size = 2 * CLIENTS
        starts = range(CLIENTS, len(self.asked) - size + 1, size)
        parts = [self.asked[:CLIENTS], *(self.asked[start : start + size] for start in starts[:RUNS])]
        with serving(self.run) as api, self.peer("--parallel", str(CLIENTS)) as url:
            assert api.ask("Hello", max_tokens=1).model == self.engine
            rounds = [(timed(ask_at_once, api.url, part), timed(ask_at_once, url, part)) for part in parts][1:]
        ratios = [theirs / ours for ours, theirs in rounds]
        rate = statistics.median(size / ours for ours, _ in rounds)
        text = f"{rate:.1f} requests/s with {CLIENTS} clients: {spread(ratios)} times llama-server's"
        yield report(text, statistics.median(ratios) >= TARGETS[self.name])

    def profile(self, kind):
        """Where a request's time goes, and how many replies the prefix and the drafts change."""
        folder = tunelathe.export(self.run, f"onnx-{kind}", self.scratch / kind)
        tokenizer = ChatTokenizer(folder)
        prompts = tokenizer.encode([tokenizer.template.render(each, prompt=True) for each in self.asked])
        with_them = OnnxSession(folder).generate(prompts, 512)
        config = read_json(folder / "genai_config.json")
        options = config["model"]["decoder"]["session_options"]
        options["enable_profiling"] = str(folder / "profile")
        write_json(folder / "genai_config.json", config)
        OnnxSession(folder).generate(prompts[:10], 512)
        events = [each for each in json.loads(next(folder.glob("profile*")).read_bytes()) if each["cat"] == "Node"]
        products = sum(each["dur"] for each in events if each["args"]["op_name"] == PRODUCTS[kind])
        share = products / sum(each["dur"] for each in events)
        print(f"       {kind}: products with weights take {share:.0%} of its operators' time")
        del options["enable_profiling"]
        write_json(folder / "genai_config.json", config)
        for name in (PREFIX_FILE, DRAFTS_FILE):
            (folder / name).unlink()
        differing = sum(a != b for a, b in zip(with_them, OnnxSession(folder).generate(prompts, 512), strict=True))
        print(
            f"       {kind}: {differing} of {len(prompts)} replies differ without the prefix and the drafts", flush=True
        )


def timed(function, *arguments):
    time.sleep(PAUSE)
    began = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - began


def post(url, messages):
    """One request from a lean client, since it shares the cores."""
    body = json.dumps({"messages": messages, "temperature": 0, "max_tokens": 512})
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", httpx.URL(url).port)) as connection:
        connection.request("POST", "/v1/chat/completions", body.encode(), {"content-type": "application/json"})
        assert json.loads(connection.getresponse().read())["choices"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=list(TARGETS))
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--folder", type=Path)
    parser.add_argument("--only")
    parser.add_argument("--prompts", type=int, default=PROMPTS)
    arguments, held = parser.parse_args(), []
    for workload in (each for each in (demo, snips, slots) if each.__name__ in arguments.workloads):
        with tempfile.TemporaryDirectory() as scratch:
            os.environ["TUNELATHE_HOME"] = f"{scratch}/home"
            bench = Bench(workload, arguments.model, arguments.folder or Path(scratch), Path(scratch), arguments.only)
            held += [*bench.quality(), *bench.latency(arguments.prompts)]
            if arguments.model == MODEL:
                held += bench.throughput()
                for kind in PRODUCTS:
                    if arguments.only in (None, kind):
                        bench.profile(kind)
    return all(held)


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
