"""Runs examples/takeover from an empty store, with a schedule, against an endpoint that knows the true answers.

    python -m benchmarks.takeover [labels] [slots] [passing]

`labels` draws docs/takeover.svg. Run nothing else beside `passing`. HWU64 is under CC BY 4.0 (Liu et al. 2019), and
Snips under CC0 (Coucke et al. 2018).
"""

import contextlib
import http.client
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import yaml

from benchmarks.classifier import read
from benchmarks.measuring import DATA, RUNS, report, spread, tunelathe
from benchmarks.takeover_chart import draw
from tests.support.needs import ROOT
from tests.support.services import answers
from tests.support.serving import eventually, serving, user
from tunelathe.environment import configure_libraries
from tunelathe.metrics.drift import DriftAlarm
from tunelathe.pipeline.records import recent_runs
from tunelathe.process import Program, free_port
from tunelathe.store.store import open_store

BUDGET = 0.02
DAY = 2000
"""Requests, after which the schedule gets time to finish a run."""
STREAMS = 1000


class Loop:
    """The example's server and schedule, and the application that calls them."""

    def __init__(self, folder, truth, system):
        self.folder = shutil.copytree(ROOT / "examples" / "takeover", folder)
        self.truth, self.system = truth, [{"role": "system", "content": system}]
        self.seen, self.promotions = [], []
        self.port, self.prefect_port = free_port(), free_port()
        os.environ.update(TUNELATHE_HOME=str(folder / "home"), BIG_KEY="the-large-models-own-key")
        site = yaml.safe_load((folder / "site.yaml").read_text())
        site["endpoints"]["big"]["url"] = f"http://127.0.0.1:{self.port}/v1"
        site["deployments"]["router"]["cron"] = "* * * * *"
        (folder / "site.yaml").write_text(yaml.safe_dump(site))

    def tell_truth(self):
        (self.folder / "answers.json").write_text(json.dumps(self.truth))
        return answers(f"http://127.0.0.1:{self.port}/reload")

    @contextlib.contextmanager
    def running(self, *, has_schedule=True):
        large = [sys.executable, "-m", "benchmarks.large_model", self.port, self.folder / "answers.json"]
        up = [sys.executable, "-P", "-m", "tunelathe", "up", "--site", "site.yaml", "--port", self.prefect_port]
        options = ["--site", "site.yaml", "--fallback", "endpoint:big", "--audit", "0.1", "--log", "requests"]
        prefect = f"http://127.0.0.1:{self.prefect_port}/api"
        with contextlib.ExitStack() as stack:
            stack.enter_context(Program(large)).wait_until(self.tell_truth, 60)
            server = serving("router@production", *options, cwd=self.folder, PREFECT_API_URL=prefect)
            self.api = stack.enter_context(server)
            if has_schedule:
                lines = []
                service = stack.enter_context(Program(up, cwd=self.folder, on_line=lines.append, grace_seconds=60))
                service.wait_until(lambda: any("UI is at" in line for line in lines), 300)
            yield self

    def ask(self, prompts):
        """For each prompt, whether it was answered here, and whether it was answered wrongly."""

        def one(prompt):
            reply = self.api.ask([*self.system, *user(prompt)])
            return not reply.deferred, reply.choices[0].message.content != self.truth[prompt]

        with ThreadPoolExecutor(4) as pool:
            outcomes = list(pool.map(one, prompts))
        self.seen += [is_answered for is_answered, _ in outcomes]
        return outcomes

    def day(self, prompts):
        """Send them between two ticks, and wait for a scheduled run that has read them all."""
        eventually(lambda: 20 <= time.time() % 60 <= 25, 70)
        self.ask(prompts)
        sent = time.strftime("%Y%m%d-%H%M%S", time.gmtime(time.time() + 1))
        ended = []
        while not ended:
            time.sleep(3)
            ended = [run for run in recent_runs(open_store(), 3) if run.run > sent and run.finished]
        runs = [run for run in recent_runs(open_store(), 100) if run.gate and run.gate.promoted]
        if len(runs) > len(self.promotions):
            eventually(lambda: self.api.health()["model"] == f"router@{runs[0].gate.version}")
            self.promotions += [len(self.seen)] * (len(runs) - len(self.promotions))
        last = ended[-1]
        why = last.error or " ".join(last.gate.reasons)
        print(
            f"       after {len(self.seen):,} requests: {self.api.health()['model']}; {last.status} {why}", flush=True
        )

    def started_by_events(self):
        runs = httpx.post(f"http://127.0.0.1:{self.prefect_port}/api/flow_runs/filter", json={"limit": 200}).json()
        return sum((run["created_by"] or {}).get("type") == "AUTOMATION" for run in runs)


def shares(outcomes):
    answered, wrong = map(statistics.fmean, zip(*outcomes, strict=True))
    return answered, wrong, f"{answered:.1%} of {len(outcomes):,} new requests are answered here, {wrong:.1%} wrongly"


def labels(folder):
    files = {name: read(f"{name}.csv") for name in ("train", "test", "valid")}
    truth = {row["prompt"]: row["completion"] for rows in files.values() for row in rows}
    traffic, new, newer = ([row["prompt"] for row in rows] for rows in files.values())
    for prompts in (traffic, new, newer):
        random.Random(0).shuffle(prompts)
    intents = sorted(set(truth.values()))
    with Loop(folder, truth, f"Reply with one of these intents: {', '.join(intents)}.").running() as loop:
        for start in range(0, 8000, DAY):
            loop.day(traffic[start : start + DAY])
        outcomes = loop.ask(new)
        answered, wrong, text = shares(outcomes)
        yield report(text, answered >= 0.7 and wrong <= BUDGET)

        changed = a_fifth_of(intents, [truth[prompt] for prompt in traffic])
        renamed = dict(zip(changed, [*changed[1:], "something_new"], strict=True))
        is_changed = [truth[prompt] in renamed for prompt in new]
        yield from alarms(
            [is_wrong or (is_answered and is_changed[at]) for at, (is_answered, is_wrong) in enumerate(outcomes)]
        )
        truth |= {prompt: renamed[label] for prompt, label in truth.items() if label in renamed}
        loop.tell_truth()
        change, audited = len(loop.seen), loop.api.health()["traffic"]["audited"]
        waiting = traffic[8000:] + traffic[:8000]
        while not loop.api.health()["drift"]:
            loop.ask([waiting.pop(0)])
        audited = loop.api.health()["traffic"]["audited"] - audited
        text = f"with {statistics.fmean(is_changed):.1%} changed, the server's alarm took {audited} audits"
        yield report(f"{text}, or {len(loop.seen) - change} requests", audited <= 150)
        alarm = len(loop.seen)
        while loop.api.health()["drift"] and waiting:
            loop.day([waiting.pop(0) for _ in waiting[:DAY]])
        recovery = len(loop.seen) - alarm
        answered, wrong, text = shares(loop.ask(newer))
        yield report(f"{recovery:,} requests later, {text}", answered >= 0.5 and wrong <= BUDGET)
        print(f"       the server's events started {loop.started_by_events()} runs")
        print(tunelathe("traffic", loop.folder / "requests").output)
    (ROOT / "docs" / "takeover.svg").write_text(draw(loop.seen, loop.promotions, alarm))


def a_fifth_of(intents, used):
    chosen = []
    for intent in random.Random(0).sample(intents, len(intents)):
        if sum(label in chosen for label in used) < 0.195 * len(used):
            chosen.append(intent)
    return chosen


def alarms(losses):
    """Many streams of audits, each drawn from what the served version would get wrong after the change."""

    def audits_until_alarm(stream):
        alarm = DriftAlarm(BUDGET)
        for number, is_wrong in enumerate(stream, 1):
            alarm.add(is_wrong)
            if alarm.has_sounded:
                return number
        return None

    generator = random.Random(0)
    delays = [audits_until_alarm(generator.choices(losses, k=5000)) for _ in range(STREAMS)]
    yield report(f"the alarm takes {spread(delays)} audits in {STREAMS:,} streams", statistics.median(delays) <= 150)
    calm = [audits_until_alarm(generator.random() < BUDGET / 2 for _ in range(5000)) for _ in range(STREAMS)]
    false = sum(map(bool, calm))
    yield report(f"{false} of {STREAMS:,} streams of 5,000 audits at half the budget raise one", false == 0)


def slots(folder):
    files = [list(map(json.loads, (DATA / "snips" / f"slots_{name}.jsonl").open())) for name in ("train", "test")]
    truth = {row["text"]: json.dumps({key: row[key] for key in ("intent", "slots")}) for rows in files for row in rows}
    loop = Loop(folder, truth, "Write the intent and the slots as JSON.")
    recipe = yaml.safe_load((folder / "recipe.yaml").read_text()) | {"defer": {"max_error": 0.1}, "gate": {}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    with loop.running():
        loop.day([row["text"] for row in files[0]])
        _, wrong, text = shares(loop.ask([row["text"] for row in files[1]]))
        yield report(f"slots: {text}", bool(loop.promotions) and wrong <= 0.1)


def passing(folder):
    """Each request goes to the endpoint itself and through the server, in turn."""
    truth = {row["prompt"]: row["completion"] for row in read("valid.csv")[:300]}
    with Loop(folder, truth, "Name the intent.").running(has_schedule=False) as loop:
        sides = [http.client.HTTPConnection(at) for at in (f"127.0.0.1:{loop.port}", loop.api.url.split("/")[2])]

        def milliseconds(connection, body):
            start = time.perf_counter()
            connection.request("POST", "/v1/chat/completions", json.dumps(body).encode())
            assert b"finish_reason" in connection.getresponse().read()
            return 1000 * (time.perf_counter() - start)

        def added(**options):
            bodies = [{"messages": [*loop.system, *user(prompt)]} | options for prompt in truth]
            direct, through = zip(*([milliseconds(side, body) for side in sides] for body in bodies), strict=True)
            return statistics.median(through) - statistics.median(direct)

        long = [{"role": "system", "content": "Name the intent. " * 2000}, *user(next(iter(truth)))]
        for title, options in (("a request", {}), ("a stream", {"stream": True}), ("34 kB", {"messages": long})):
            runs = [added(**options) for _ in range(RUNS)]
            yield report(f"passing {title} on adds {spread(runs)} ms", statistics.median(runs) <= 5)
        start = time.perf_counter()
        with ThreadPoolExecutor(64) as pool:
            replies = list(pool.map(loop.api.reply, ["5"] * 64))
        seconds = time.perf_counter() - start
        yield report(f"{replies.count('Done.')} requests of 5 s each take {seconds:.1f} s together", seconds < 10)


PARTS = {part.__name__: part for part in (labels, slots, passing)}

if __name__ == "__main__":
    configure_libraries()
    with tempfile.TemporaryDirectory() as scratch:
        results = [each for name in sys.argv[1:] or PARTS for each in PARTS[name](Path(scratch, name))]
    sys.exit(0 if all(results) else "A target was missed.")
