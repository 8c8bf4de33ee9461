"""Real `tunelathe serve` and Ollama processes on loopback, and ways to ask them."""

import contextlib
import json
import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
from prometheus_client.parser import text_string_to_metric_families

import tunelathe
from tests.support import needs, services
from tests.support.services import answers
from tunelathe.process import Program, free_port, run_program
from tunelathe.store.store import open_storage


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not within {seconds} s"
        time.sleep(0.05)
    return result


def user(text):
    return [{"role": "user", "content": text}]


class Api:
    """A server as its clients see it."""

    def __init__(self, url, key="none"):
        self.url = url
        self.http = services.client(url.removesuffix("/v1"), timeout=120)
        self.openai = openai.OpenAI(base_url=url, api_key=key, max_retries=0)

    def ask(self, text, **options):
        messages = user(text) if isinstance(text, str) else text
        return self.openai.chat.completions.create(model="any", messages=messages, **options)

    def reply(self, text, *, stream=False, **options):
        if stream:
            chunks = self.ask(text, stream=True, **options)
            return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)
        return self.ask(text, **options).choices[0].message.content

    def post(self, text="Hello", **fields):
        return self.http.post("/v1/chat/completions", json={"messages": user(text)} | fields)

    def feedback(self, key, **fields):
        return self.http.post("/v1/feedback", json={"id": key} | fields)

    def health(self):
        return self.http.get("/health").json()

    def metric(self, name, **labels):
        samples = (
            each for family in text_string_to_metric_families(self.http.get("/metrics").text) for each in family.samples
        )
        return sum(each.value for each in samples if each.name == name and labels.items() <= each.labels.items())


@contextlib.contextmanager
def serving(reference, *options, program=(sys.executable, "-m", "tunelathe"), cwd=None, **variables):
    lines = []
    command = [*program, "serve", reference, "--port", "0", *map(str, options)]
    with Program(command, env=os.environ | variables, cwd=cwd, on_line=lines.append, grace_seconds=60) as server:
        server.wait_until(lambda: any(line.startswith("Serving") for line in lines), 300)
        api = Api(next(line for line in lines if line.startswith("Serving")).split()[3])
        api.program, api.lines = server, lines
        with api.http, api.openai:
            yield api


@contextlib.contextmanager
def clients_at_work(api, questions, count=8):
    """Clients, of which half stream. Gives their list of (question, version, reply), and raises any failure."""
    answered, done = [], threading.Event()

    def work(number):
        for turn in range(number, sys.maxsize, count):
            if done.is_set():
                return
            question = questions[turn % len(questions)]
            if number % 2:
                chunks = list(api.ask(question, stream=True))
                (version,) = {chunk.model for chunk in chunks}
                answered.append((question, version, "".join(each.choices[0].delta.content or "" for each in chunks)))
            else:
                whole = api.ask(question)
                answered.append((question, whole.model, whole.choices[0].message.content))

    with ThreadPoolExecutor(count) as pool:
        clients = [pool.submit(work, number) for number in range(count)]
        try:
            yield answered
        finally:
            done.set()
    for client in clients:
        client.result()


def stored_replies(run, name, folder, **where):
    """What the gate scored, by question."""
    exported = tunelathe.export(run, f"{name}:quality", folder / f"{name}-replies", **where)
    rows = map(json.loads, (exported / "predictions.jsonl").read_bytes().splitlines())
    return {row["question"]: row["reply"] for row in rows}


@contextlib.contextmanager
def ollama(exported, home):
    """Ollama, with an exported GGUF engine as its model `any`."""
    program, address = needs.program("ollama"), f"127.0.0.1:{free_port()}"
    env = os.environ | {"HOME": str(home), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1"}
    with Program([program, "serve"], env=env) as server:
        server.wait_until(lambda: answers(f"http://{address}"), 120)
        run_program([program, "create", "any", "-f", exported / "Modelfile"], env=env, timeout=300)
        api = Api(f"http://{address}/v1")
        with api.http, api.openai:
            yield api


def logged(place, suffix=".requests.jsonl"):
    storage = open_storage(str(place))
    names = [name for name in storage.names("") if name.endswith(suffix)]
    return [json.loads(line) for name in names for line in storage.read(name).splitlines()]
