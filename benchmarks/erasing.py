"""Times `forget` beside `verify` on a store of 100,000 rows, and follows a store's size through thirty nights.

python -m benchmarks.erasing [forget] [nights]

Both train the tests' tiny model. Its store has next to no weights for `verify` to read, which is the hard case.
"""

import csv
import json
import os
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measuring import DATA, RUNS, report, spread, tunelathe
from tunelathe.environment import configure_libraries

ROWS, NIGHTS = 100_000, 30
_QUICK = {"concurrency": [], "score_base": False}


def _project(folder: Path, **settings):
    from tests.support.models import save_tiny_model
    from tests.support.projects import Project

    (folder / "model").mkdir()
    os.environ["TUNELATHE_HOME"] = str(folder / "home")
    return Project(folder / "project", save_tiny_model(folder / "model"), benchmark=_QUICK, **settings)


def _write_customers(path: Path) -> None:
    """HWU64's requests, each made different by its number, with four rows for each customer."""
    with (DATA / "hwu64" / "train.csv").open() as file:
        _, *requests = csv.reader(file)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["prompt", "response", "email"])
        for number in range(ROWS):
            text, label = requests[number % len(requests)][:2]
            table.writerow([f"{number} {text}", label, f"customer{number // 4}@example.org"])


def forget(folder: Path):
    """Each side is a whole command on a fresh copy of the store, in turn."""
    from tests.support.projects import document, running_locally
    from tunelathe.data.stored_rows import StoredRows
    from tunelathe.pipeline.records import find_run
    from tunelathe.store.store import open_store
    from tunelathe.work.step import SPLIT_ROWS

    project = _project(folder, data={"train": "rows.csv", "holdout": 0.002}, train={"max_steps": 2})
    _write_customers(project.folder / "rows.csv")
    with running_locally():
        run = project.run({"benchmark.max_new_tokens": 4}, store=folder / "store")["run"]
    document("promote", run, "--store", folder / "store")
    store = open_store(folder / "store")
    stored = StoredRows(store.blobs.get_folder(find_run(store, run).digest(SPLIT_ROWS), folder / "rows"))
    cases = {
        "training rows": "customer12345@example.org",
        "a held-out row": next(stored.examples("held_out")).prompts[0],
    }
    for case, text in cases.items():
        checks, erasures = [], []
        for _ in range(RUNS):
            copy = shutil.copytree(folder / "store", folder / "copy")
            os.sync()
            checks.append(tunelathe("verify", "--store", copy).seconds)
            done = tunelathe("forget", text, "--yes", "--json", "--store", copy)
            assert "copies of sources" in {place["kind"] for place in json.loads(done.output)["places"]}
            erasures.append(done.seconds)
            shutil.rmtree(copy)
        ratios = [erasure / check for erasure, check in zip(erasures, checks, strict=True)]
        times = f"{spread(erasures)} s against {spread(checks)} s"
        yield report(f"forgetting {case}: {spread(ratios)} times `verify`, {times}", statistics.median(ratios) <= 2)


def nights(folder: Path):
    """Sizes are given as multiples of the first night's store too, so that they carry over to a real model."""
    from tests.support.projects import document, rows, running_locally, write_jsonl
    from tunelathe.files import size_of

    project = _project(folder, engines=[{"backend": "onnx"}], gate={"margin": 0.5})
    blobs, records = [], []
    with running_locally():
        for night in range(NIGHTS):
            write_jsonl(project.folder / "train.jsonl", rows([*range(10, 25), 50 + night]))
            project.run(store=folder / "store")
            document("gc", "--versions", 3, "--yes", "--store", folder / "store")
            blobs.append(size_of(folder / "store" / "blobs"))
            records.append(size_of(folder / "store") - blobs[-1])
    (model,) = document("models", "--store", folder / "store")["models"]
    kept = [version["version"] for version in model["versions"] if not version["removed"]]
    print(f"{len(model['versions'])} versions, of which {kept} have their files")
    print("blobs, in first nights:", " ".join(f"{size / blobs[0]:.2f}" for size in blobs))
    print(f"records grow by {(records[-1] - records[9]) / (NIGHTS - 10) / 1e3:.0f} kB a night")
    yield report(
        f"blobs: {blobs[9]:,} bytes after 10 nights, {blobs[-1]:,} after {NIGHTS}", blobs[-1] < 1.05 * blobs[9]
    )
    yield report("rollback works", document("rollback", "kinds", "--store", folder / "store")["changed"])


if __name__ == "__main__":
    configure_libraries()
    results = []
    for part in sys.argv[1:] or ["forget", "nights"]:
        with tempfile.TemporaryDirectory() as scratch:
            results += {"forget": forget, "nights": nights}[part](Path(scratch))
    sys.exit(not all(results))
