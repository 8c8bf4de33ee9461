"""Times large transfers beside boto3, commands on a long history, and the demo's overhead beside an empty flow.

python -m benchmarks.scale [transfers] [history] [overhead]      # the first two need `minio` on PATH
"""

import json
import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.measuring import measure, report, tunelathe
from tunelathe.environment import configure_libraries

RUNS, VERSIONS, GIGABYTES, ROUNDS = 2000, 200, 2, 3
_TRANSFER = """
import hashlib, sys, time
from pathlib import Path
who, way, url, folder, digest = sys.argv[1:]
if who == "ours":
    from tunelathe.store.store import open_store
    blobs = open_store(url).blobs
    start = time.perf_counter()
    digest = blobs.put_folder(Path(folder)) if way == "up" else blobs.get_folder(digest, Path(folder)) and digest
else:
    import boto3
    client, bucket, file = boto3.client("s3"), url.removeprefix("s3://"), f"{folder}/weights"
    Path(folder).mkdir(exist_ok=True)
    start = time.perf_counter()
    client.upload_file(file, bucket, "peer") if way == "up" else client.download_file(bucket, "peer", file)
    with open(file, "rb") as content:
        hashlib.file_digest(content, "sha256")
print(time.perf_counter() - start, digest)
"""
_EMPTY_FLOW = "from prefect import flow\n@flow\ndef empty(): pass\nempty()"


def minio(folder: Path):
    from tests.support.services import s3_server

    os.environ["CI"] = "true"  # so that moto cannot stand in
    return s3_server(folder / "minio")


def transfers(folder: Path):
    """The best of three each, in turn. Every download starts with an empty cache."""
    (folder / "up").mkdir()
    with (folder / "up" / "weights").open("wb") as file:
        file.writelines(os.urandom(10**7) for _ in range(GIGABYTES * 100))
    times, peak = {}, 0.0
    with minio(folder) as server:
        for _ in range(ROUNDS):
            for who in ("boto3", "ours"):
                bucket, digest = server.new_bucket(), "-"
                for way in ("up", "down"):
                    os.sync()
                    settings = server.environment | {"TUNELATHE_HOME": folder / "home"}
                    done = measure("-c", _TRANSFER, who, way, bucket, folder / way, digest, **settings)
                    seconds, digest = done.output.split()
                    times[who, way] = min(float(seconds), times.get((who, way), 1e9))
                    peak = max(peak, done.megabytes) if who == "ours" else peak
                    for name in ("home", "down"):
                        shutil.rmtree(folder / name, ignore_errors=True)
                name = bucket.removeprefix("s3://")
                for item in server.client().list_objects_v2(Bucket=name)["Contents"]:
                    server.client().delete_object(Bucket=name, Key=item["Key"])
    for way in ("up", "down"):
        ours, peer = times["ours", way], times["boto3", way]
        yield report(
            f"2 GB {way}: {ours:.1f} s, boto3 and SHA-256 {peer:.1f} s: {peer / ours:.2f} times", peer / ours >= 0.8
        )
    yield report(f"peak memory {peak:.0f} MB", peak < 500)


def history(folder: Path):
    """One real, short run of the demo. Its record is then copied under other ids, and the registry filled."""
    from tunelathe.pipeline.records import find_run, run_file
    from tunelathe.registry.versions import register, version_of
    from tunelathe.store.store import open_store

    tunelathe("init", folder / "demo")
    settings = ("train.max_steps=2", "data.eval.max_samples=8", "benchmark.concurrency=[]", "gate={promote: null}")
    run = ("run", folder / "demo" / "recipe.yaml", *(part for each in settings for part in ("--set", each)))
    with minio(folder) as server:
        os.environ.update(server.environment | {"TUNELATHE_HOME": str(folder / "home")})
        for url in (str(folder / "store"), server.new_bucket()):
            tunelathe(*run, "--store", url, codes=(0, 3))  # the gate refuses so short a training
            store = open_store(url)
            record = find_run(store, "latest")
            copies = [record.model_copy(update={"run": f"20200101-000000-{number:06d}"}) for number in range(RUNS)]
            with ThreadPoolExecutor(4) as pool:
                list(pool.map(store.write, [run_file(copy.run) for copy in copies], copies))
            version = version_of(record, None)
            for number in range(VERSIONS):
                (own := folder / f"engine-{url[:2].strip('/')}-{number}").mkdir()
                (own / "number").write_text(str(number))
                folders = version.folders | {"engine": store.blobs.put_folder(own)}
                register(store, record.name, version.model_copy(update={"folders": folders}), "staging", "")
            for command in (("runs",), ("models",), run):
                seconds = tunelathe(*command, "--store", url, codes=(0, 3)).seconds
                yield report(f"{command[0]} on {'MinIO' if '://' in url else 'a folder'}: {seconds:.1f} s", seconds < 5)


def overhead(folder: Path):
    """Both start with no Prefect database."""
    tunelathe("init", folder / "demo")
    empty = measure(
        "-c", _EMPTY_FLOW, PREFECT_HOME=folder / "prefect", PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS=120
    )
    demo, again = (tunelathe("run", folder / "demo", "--json", TUNELATHE_HOME=folder / "home") for _ in range(2))
    result = json.loads(demo.output)
    scores = [each["quality"]["exact_match"] for each in (result["base"], result["tuned"], result["engines"][0])]
    text = "the demo: {:.0f} s; base {:.1%}, tuned {:.1%}, int8 {:.1%}".format(demo.seconds, *scores)
    yield report(text, demo.seconds < 300)
    yield report(f"the demo again: {again.seconds:.1f} s", again.seconds < 5)
    beyond = demo.seconds - sum(step["seconds"] for step in result["steps"])
    text = f"beyond its steps: {beyond:.1f} s, an empty flow {empty.seconds:.1f} s: {beyond / empty.seconds:.2f} times"
    yield report(text, beyond <= 1.5 * empty.seconds)


if __name__ == "__main__":
    configure_libraries()
    os.environ["AWS_EC2_METADATA_DISABLED"], held = "true", []
    for part in (overhead, transfers, history):
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as scratch:
                held += part(Path(scratch))
    sys.exit(0 if held and all(held) else "A target was missed.")
