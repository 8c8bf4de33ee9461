"""Checks `tunelathe serve` with tuned SmolLM2 on the Snips intents: its replies, its switching and its cost.

    python -m benchmarks.serving [replies] [switching] [latency] [throughput] [--store FOLDER]

It needs llama.cpp and Ollama on PATH. A store that has the run saves making it again. Run nothing else meanwhile.
The data is Snips' NLU benchmark (CC0; Coucke et al. 2018), labelled by crowd workers.
"""

import argparse
import contextlib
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
import psutil

import tunelathe
from benchmarks.measuring import RUNS, report, spread
from benchmarks.snips import write_recipe
from tests.support.projects import document
from tests.support.serving import clients_at_work, eventually, ollama, serving, stored_replies, user
from tunelathe.backends.server import LOOPBACK, started_server, url_of
from tunelathe.process import free_port

ONNX, GGUF, CLIENTS = "onnx-int8", "gguf-q8_0", 8


class Bench:
    def __init__(self, scratch):
        engines = [{"backend": "onnx"}, {"backend": "gguf"}]
        result = tunelathe.run(write_recipe(scratch), overrides={"engines": engines, "benchmark.concurrency": []})
        self.scratch, self.run, self.system = scratch, result["run"], result["defaults"]["system"]
        self.scored = {name: stored_replies(self.run, name, scratch) for name in (ONNX, GGUF, "tuned")}
        self.questions = list(self.scored[ONNX])
        self.exported = tunelathe.export(self.run, GGUF, scratch / "exported")

    def replies(self):
        """Only the user's message, with no options, must get the reply that was scored."""
        servers = [(name, name, serving(f"{self.run}/{name}")) for name in (ONNX, GGUF)]
        servers += [("the merged model", "tuned", serving(f"{self.run}/model"))]
        servers += [("Ollama", GGUF, ollama(self.exported, self.scratch))]
        for title, name, server in servers:
            with server as api:
                for stream in (False, True):
                    got = {question: api.reply(question, stream=stream) for question in self.questions}
                    differing = {
                        q: (reply, self.scored[name][q]) for q, reply in got.items() if reply != self.scored[name][q]
                    }
                    text = f"{title}, {'streamed' if stream else 'whole'}: {len(got) - len(differing)} of {len(got)}"
                    yield report(f"{text} {differing or ''}", not differing)

    def switching(self):
        """Ten moves of an alias between the two engines, while clients ask."""
        alias, delays, megabytes = f"trial-{time.time_ns()}", [], {ONNX: [], GGUF: []}
        names = {
            f"snips@{document('promote', f'{self.run}/{name}', '--alias', alias)['version']}": name
            for name in (GGUF, ONNX)
        }
        moves = [["promote", f"{self.run}/{GGUF}", "--alias", alias], ["rollback", f"snips@{alias}"]] * 5
        with serving(f"snips@{alias}") as api, clients_at_work(api, self.questions, CLIENTS) as answered:
            server = psutil.Process(api.program.pid)
            for move in moves:
                wanted, began = f"snips@{document(*move)['version']}", time.perf_counter()
                eventually(lambda wanted=wanted: wanted in {version for _, version, _ in answered[-CLIENTS:]})
                delays.append(time.perf_counter() - began)
                time.sleep(10)  # for the old version to finish and go
                megabytes[names[wanted]].append(
                    round(sum(p.memory_info().rss for p in (server, *server.children())) / 1e6)
                )
        wrong = sum(reply != self.scored[names[version]][question] for question, version, reply in answered)
        yield report(
            f"{len(answered)} requests, of which none failed and {wrong} differ from the scored reply", not wrong
        )
        yield report(f"a move is answered from after {spread(delays)} s (target 10)", max(delays) <= 10)
        for name, sizes in megabytes.items():
            yield report(f"MB after each move to {name}: {sizes}", sizes[-1] <= 1.05 * max(sizes[:2]))

    def latency(self):
        """One request at a time, to each side in turn. The front's time includes its client's."""
        with tunelathe.load_engine(f"{self.run}/{ONNX}") as engine, serving(f"{self.run}/{ONNX}") as api:
            yield self._added(f"{ONNX} in this process", engine.chat, self._client(api.url))
        with self._llama_server() as url, serving(f"{self.run}/{GGUF}") as api:
            yield self._added("llama-server", self._client(url), self._client(api.url))

    def throughput(self):
        """Eight clients, to each side in turn."""
        long = {"stream": True, "ignore_eos": True, "max_tokens": 64, "response_format": {"type": "text"}}
        with self._llama_server() as url, serving(f"{self.run}/{GGUF}") as api:
            for title, questions, fields in (
                ("Snips' replies", self.questions, {}),
                ("64 streamed tokens", self.questions[:32], long),
            ):
                rounds = [[self._seconds(side, questions, fields) for side in (url, api.url)] for _ in range(RUNS + 1)][
                    1:
                ]
                shares = [own / ours for own, ours in rounds]
                rate = spread([len(questions) / own for own, _ in rounds])
                yield report(
                    f"{title}: {spread(shares)} of llama-server's {rate} requests/s (target 0.9)",
                    statistics.median(shares) >= 0.9,
                )

    def _added(self, title, direct, front):
        rounds = []
        for number in range(RUNS):
            pairs = [(_timed(direct, each), _timed(front, each)) for each in self.questions[number::RUNS]]
            rounds.append(
                [statistics.median(times) for times in zip(*((own, ours - own) for own, ours in pairs), strict=True)]
            )
        own, added = zip(*rounds, strict=True)
        return report(
            f"{spread(added)} ms over the {spread(own)} ms of {title} (target 5)", statistics.median(added) <= 5
        )

    def _seconds(self, url, questions, fields):
        def work(number):
            ask = self._client(url, **fields)
            for question in questions[number::CLIENTS]:
                ask(question)

        began = time.perf_counter()
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(work, range(CLIENTS)))
        return time.perf_counter() - began

    def _client(self, url, **fields):
        """A lean client, since it shares the cores. Both sides get the same request."""
        connection = http.client.HTTPConnection(LOOPBACK, httpx.URL(url).port)

        def ask(question):
            body = json.dumps(
                {"messages": [{"role": "system", "content": self.system}, *user(question)], "temperature": 0} | fields
            )
            try:
                connection.request("POST", "/v1/chat/completions", body.encode(), {"content-type": "application/json"})
                response = connection.getresponse()
            except ConnectionError:  # llama-server closes a connection after a stream, and when it is idle
                connection.close()
                return ask(question)
            assert response.status == 200
            return response.read()

        return ask

    @contextlib.contextmanager
    def _llama_server(self):
        port, threads = free_port(), str(len(os.sched_getaffinity(0)))
        command = [
            "llama-server",
            "--model",
            self.exported / "model.gguf",
            "--offline",
            "--host",
            LOOPBACK,
            "--port",
            str(port),
        ]
        command += [
            "--threads",
            threads,
            "--parallel",
            str(CLIENTS),
            "--kv-unified",
            "--ctx-size",
            "8192",
            "--cache-ram",
            "0",
        ]
        with started_server(command, url_of(LOOPBACK, port), os.environ, lambda _: None):
            yield f"http://{LOOPBACK}:{port}"


def _timed(ask, question):
    began = time.perf_counter()
    ask(question)
    return (time.perf_counter() - began) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=["replies", "switching", "latency", "throughput"])
    parser.add_argument("--store")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["TUNELATHE_STORE"] = arguments.store or f"{scratch}/store"
        bench = Bench(Path(scratch))
        return all([held for part in arguments.parts for held in getattr(bench, part)()])  # noqa: C419


if __name__ == "__main__":
    sys.exit(0 if main() else "A target was missed.")
