"""Sets the default classifier beside its peers on HWU64: its scores, its training time, its speed, `review` and tags.

    python -m benchmarks.classifier [scores] [larger] [setfit] [speed] [demo] [review] [generator] [tags]

`setfit` needs `pip install setfit`. A TUNELATHE_HOME that has the runs saves making them again. Run nothing else.
The data is HWU64 (CC BY 4.0; Liu et al. 2019), labelled by crowd workers and the paper's annotators.
"""

import csv
import http.client
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import DATA, MODEL, RUNS, measure, report, spread, tunelathe
from tunelathe.environment import configure_libraries
from tunelathe.models.usual import ENCODER

HWU64 = DATA / "hwu64"
LARGER = "sentence-transformers/all-mpnet-base-v2"
PEERS = ("-m", "benchmarks.classifier_peers")
MANY_ROWS = 100_000


def read(name):
    with (HWU64 / name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def run(train, test=HWU64 / "test.csv", *settings, **environment):
    """Run a bare file. Returns the result, the figures of the engine that the gate judged, and the seconds."""
    options = itertools.chain.from_iterable(("--set", each) for each in (f"data.eval={test}", *settings))
    done = tunelathe("run", train, *options, "--json", codes=(0, 3), **environment)
    result = json.loads(done.output)
    return result, next(each for each in result["engines"] if each["name"] == result["gate"]["engine"]), done.seconds


def training_seconds(result):
    return next(step["metrics"]["train_seconds"] for step in result["steps"] if step["name"] == "adapter")


def scores(folder):
    snips = [
        write(folder / f"snips-{name}.csv", list(map(as_columns, (DATA / "snips" / f"{name}.jsonl").open())))
        for name in ("train", "test")
    ]
    sets = [(HWU64 / "train_10.csv", HWU64 / "test.csv", 0.85), (HWU64 / "train.csv", HWU64 / "test.csv", 0.92)]
    for train, test, target in [*sets, (*snips, 0)]:
        result, engine, _ = run(train, test)
        ours = engine["quality"]["exact_match"]
        frozen = float(measure(*PEERS, "frozen", ENCODER, train, test).output)
        others = {each["name"]: f"{each['quality']['exact_match']:.1%}" for each in result["engines"]}
        text = f"{train.name}: {engine['name']} {ours:.1%} on {engine['rows']:,} rows {others}; frozen {frozen:.1%}"
        text += f"; TF-IDF {result['baseline']['quality']['exact_match']:.1%}"
        yield report(text, ours >= max(target, frozen - 0.003))


def as_columns(line):
    *_, asked, answered = json.loads(line)["messages"]
    return {"prompt": asked["content"], "completion": answered["content"]}


def larger(folder):
    result, engine, seconds = run(HWU64 / "train_10.csv", HWU64 / "test.csv", f"model={LARGER}", "name=larger")
    frozen = float(measure(*PEERS, "frozen", LARGER, HWU64 / "train_10.csv", HWU64 / "test.csv").output)
    ours = engine["quality"]["exact_match"]
    text = f"{LARGER}: {engine['name']} {ours:.1%}, tuned {result['tuned']['quality']['exact_match']:.1%}"
    yield report(
        f"{text}; frozen {frozen:.1%}; {engine['replay']['latency_ms']['p50']:.1f} ms; {seconds:.0f} s",
        ours >= frozen - 0.003,
    )


def setfit(folder):
    """Ours is the whole run, through to its promotion. SetFit's is its training and its scoring."""
    _, engine, seconds = run(HWU64 / "train_10.csv", TUNELATHE_HOME=folder / "home")
    peer = measure(*PEERS, "setfit", ENCODER, HWU64 / "train_10.csv", HWU64 / "test.csv", folder)
    ours, theirs = engine["quality"]["exact_match"], float(peer.output.split()[-1])
    text = f"{ours:.1%} in {seconds:.0f} s; SetFit {theirs:.1%} in {peer.seconds:.0f} s: {seconds / peer.seconds:.2f}"
    yield report(text, ours >= theirs and seconds <= peer.seconds / 2)


def speed(folder):
    result, engine, _ = run(HWU64 / "train_10.csv")
    reference = f"{result['run']}/{engine['name']}"
    yield from predicting(folder, reference)
    yield from requests(reference)


def predicting(folder, reference):
    """Each text gets a number, so that none comes twice."""
    texts = (row["prompt"] for row in itertools.cycle(read("train.csv")))
    rows = [{"prompt": f"{text} {number // 8000}"} for number, text in enumerate(itertools.islice(texts, MANY_ROWS))]
    rows = list({row["prompt"]: row for row in rows}.values())
    rows += [{"prompt": f"wake me at {number}"} for number in range(MANY_ROWS - len(rows))]
    few = tunelathe(
        "predict", reference, write(folder / "few.csv", rows[: MANY_ROWS // 10]), "-o", folder / "few.out.csv"
    )
    ratios = []
    for turn in range(int(os.environ.get("TURNS", 3))):
        random.Random(turn + time.time()).shuffle(rows)  # or else the stored replies would serve
        file = write(folder / f"{turn}.csv", rows)
        ours = tunelathe("predict", reference, file, "-o", folder / f"{turn}.out.csv")
        peer = measure(*PEERS, "predict", ENCODER, HWU64 / "train_10.csv", file, folder / "peer.csv")
        ratios.append(peer.seconds / ours.seconds)
        print(
            f"       ours {ours.seconds:.0f} s, {ours.megabytes:.0f} MB;",
            f"torch {peer.seconds:.0f} s, {peer.megabytes:.0f} MB",
            flush=True,
        )
    yield report(f"predict on {MANY_ROWS:,} rows is {spread(ratios)} times as fast", statistics.median(ratios) >= 2)
    yield report(f"a tenth of the rows take {few.megabytes:.0f} MB", ours.megabytes <= 1.1 * few.megabytes)


def requests(reference):
    import tunelathe as api
    from benchmarks.classifier_peers import fitted
    from tests.support.serving import serving, user

    texts = [row["prompt"] for row in read("test.csv")[::4]]
    long_texts = [" ".join(texts[start : start + 25]) for start in range(0, 250, 10)]
    encoder, head = fitted(ENCODER, HWU64 / "train_10.csv")

    def median_ms(ask, asked):
        seconds = []
        for text in asked:
            start = time.perf_counter()
            ask(text)
            seconds.append(time.perf_counter() - start)
        return 1000 * statistics.median(seconds)

    with api.load_engine(reference) as engine:
        for title, asked, target in (("a request", texts, 3), ("a request of 200 tokens", long_texts, 0)):
            sides = (engine.chat, lambda text: head.predict(encoder.encode([text])))
            times = [[median_ms(side, asked) for side in sides] for _ in range(RUNS)]
            ratios = [theirs / ours for ours, theirs in times]
            text = f"{title} takes {spread([ours for ours, _ in times])} ms, and is {spread(ratios)} times as fast"
            yield report(text, statistics.median(ratios) >= target)

    with serving(reference) as server:

        def client(_):
            connection = http.client.HTTPConnection(server.url.split("/")[2])

            def ask(text):
                connection.request("POST", "/v1/chat/completions", json.dumps({"messages": user(text)}).encode())
                assert json.load(connection.getresponse())["choices"]

            return median_ms(ask, texts)

        for clients in (1, 8):
            rates, latencies = [], []
            for _ in range(RUNS):
                start = time.perf_counter()
                with ThreadPoolExecutor(clients) as pool:
                    latencies.append(statistics.median(pool.map(client, range(clients))))
                rates.append(clients * len(texts) / (time.perf_counter() - start))
            print(f"       serve, {clients} at once: {spread(latencies)} ms, {spread(rates)} requests a second")


def demo(folder):
    tunelathe("init", folder / "demo")
    ratios = []
    for turn in range(int(os.environ.get("TURNS", 3))):
        theirs = tunelathe("run", folder / "demo", TUNELATHE_HOME=folder / f"demo-{turn}")
        ours = tunelathe("run", HWU64 / "train_10.csv", "--json", TUNELATHE_HOME=folder / f"file-{turn}")
        assert json.loads(ours.output)["gate"]["promoted"]
        ratios.append(ours.seconds / theirs.seconds)
        print(f"       the file {ours.seconds:.0f} s, the demo {theirs.seconds:.0f} s", flush=True)
    yield report(f"a bare file takes {spread(ratios)} of the demo's time", statistics.median(ratios) <= 1.5)


def review(folder):
    """It reads only the base encoder, so a frozen training serves."""
    rows = read("train.csv")
    labels = sorted({row["completion"] for row in rows})
    generator = random.Random(1)
    changed = generator.sample(range(len(rows)), len(rows) // 20)
    for at in changed:
        rows[at]["completion"] = generator.choice([label for label in labels if label != rows[at]["completion"]])
    result, *_ = run(write(folder / "noisy.csv", rows), HWU64 / "test.csv", "train.method=frozen", "name=noisy")
    tunelathe("review", result["run"], "--output", folder / "review.jsonl")
    first = [json.loads(line)["line"] for line in (folder / "review.jsonl").open()][: len(changed)]
    found = len({at + 2 for at in changed}.intersection(first)) / len(changed)
    yield report(f"{found:.1%} of {len(changed)} changed labels are in as many first rows of `review`", found >= 0.75)


def generator(folder):
    result, engine, _ = run(HWU64 / "train_10.csv", HWU64 / "test.csv", f"model={MODEL}", "name=generator")
    ours = engine["quality"]["exact_match"]
    text = f"{MODEL}: {engine['name']} {ours:.1%}, tuned {result['tuned']['quality']['exact_match']:.1%}"
    yield report(f"{text}, after {training_seconds(result):.0f} s of training", ours >= 0.78)


def joined(rows):
    """Rows of one or two requests, whose intents are its tags. No request comes twice."""
    generator = random.Random(0)
    waiting = iter(generator.sample(rows, len(rows)))
    groups = filter(None, (list(itertools.islice(waiting, generator.choice((1, 2)))) for _ in rows))
    return [
        {"text": " and ".join(row["prompt"] for row in group), "tags": ", ".join(row["completion"] for row in group)}
        for group in groups
    ]


def tags(folder):
    rows = joined(read("train_10.csv"))
    test = write(folder / "tags-test.csv", joined(read("test.csv")))
    result, engine, _ = run(write(folder / "tags.csv", rows), test, "name=tags")
    ours, theirs = (each["quality"] for each in (engine, result["baseline"]))
    sides = [f"mean F1 {each['macro_f1']:.1%}, exact {each['exact_match']:.1%}" for each in (ours, theirs)]
    text = f"tags from {len(rows):,} rows, on {engine['rows']}: {sides[0]}; TF-IDF {sides[1]}"
    yield report(text, ours["macro_f1"] > theirs["macro_f1"])


if __name__ == "__main__":
    configure_libraries()
    held = []
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.setdefault("TUNELATHE_HOME", f"{scratch}/shared-home")
        # `speed` is last, since it loads torch here, and a child's peak memory starts at its parent's.
        for part in (scores, larger, setfit, demo, review, generator, tags, speed):
            if part.__name__ in (sys.argv[1:] or [part.__name__]):
                held += part(Path(scratch))
    sys.exit(0 if held and all(held) else "A target was missed.")
