"""Hands over each REF: exports it, installs only its own requirements, and asks it the held-out rows with no store.

python -m benchmarks.handover router@production latest:slots
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import tempfile
import time
import venv
from contextlib import contextmanager
from pathlib import Path

import httpx

from tunelathe.files import sha256
from tunelathe.pipeline.records import made_by, predictions_of
from tunelathe.process import Program, free_port
from tunelathe.registry.learned import stored_cases
from tunelathe.registry.reference import resolve
from tunelathe.runs.export import export_files
from tunelathe.store.store import open_store
from tunelathe.work.step import EVAL_ROWS, StepId, Subject

ROOT = Path(__file__).parents[1]
STARTS = 5


def environment_for(export, work):
    """A new virtual environment with the export's requirements and our package. Equal requirements share one."""
    requirements = export / "requirements.txt"
    folder = work / f"venv-{sha256(requirements.read_bytes())[:8]}"
    pip = [folder / "bin/pip", "install", "--quiet", "--disable-pip-version-check"]
    if not folder.exists():
        venv.create(folder, with_pip=True)
        subprocess.run([*pip, "--requirement", requirements], check=True, env=bare(work))
    with tempfile.TemporaryDirectory() as source:  # pip builds in the folder that it is given
        shutil.copytree(ROOT / "tunelathe", Path(source, "tunelathe"), ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md"):
            shutil.copy(ROOT / name, source)
        subprocess.run([*pip, "--no-deps", "--force-reinstall", source], check=True, env=bare(work))
    return folder


def bare(work):
    """Variables that lead neither to this checkout nor to a store."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith(("TUNELATHE_", "PYTHONPATH"))}
    return kept | {"TUNELATHE_HOME": str(work / "empty-home")}


@contextmanager
def served(programs, export, work):
    """Gives a function that asks the export's server."""
    port, lines = free_port(), []
    command = [programs / "tunelathe", "serve", export, "--port", str(port)]
    with Program(command, env=bare(work), cwd=work, on_line=lines.append) as server:
        while not any(line.startswith("Serving") for line in lines):
            assert server.running, lines
            time.sleep(0.01)
        with httpx.Client(base_url=f"http://127.0.0.1:{port}/v1", trust_env=False, timeout=300) as client:
            yield lambda body: client.post("/chat/completions", json=body).raise_for_status().json()


def seconds_to_start(programs, export, work):
    """The medians, from starting the process until `serve` listens with a warm model, and until run.py has ended."""
    serving, asking = [], []
    for _ in range(STARTS):
        began = time.perf_counter()
        with served(programs, export, work):
            serving.append(time.perf_counter() - began)
        began = time.perf_counter()
        command = [programs / "python", export / "run.py", "Hello"]
        subprocess.run(command, check=True, env=bare(work), cwd=work, capture_output=True)
        asking.append(time.perf_counter() - began)
    return {"serve_seconds": round(statistics.median(serving), 2), "run_seconds": round(statistics.median(asking), 2)}


def agreement(store, version, ask):
    """How many held-out rows get the gate's reply, its confidence and its decision to defer."""
    record = made_by(store, version)
    scored = predictions_of(store, record.done[StepId(Subject("engine", version.title), "scores")])
    cases = {case.question: case for case in stored_cases(store, record.digest(EVAL_ROWS))}
    certificate = version.defaults.certificate
    same = {"rows": len(scored), "same_reply": 0, "same_confidence": 0, "same_deferred": 0}
    for row in scored:
        answer = ask({"messages": cases[row.question].messages})
        same["same_reply"] += answer["choices"][0]["message"]["content"] == row.reply
        if certificate:
            confidence = certificate.confidence(row.evidence, is_whole=row.stopped)
            same["same_confidence"] += abs(answer["confidence"] - confidence) < 1e-3
            same["same_deferred"] += answer["deferred"] == certificate.defers(confidence)
    return same


def hand_over(reference, work):
    store = open_store()
    resolved = resolve(store, reference)
    owner, _, title = resolved.reference.partition("/")
    export = Path(tempfile.mkdtemp(dir=work)) / "export"
    export_files(store, owner, title, export)
    folder = environment_for(export, work)
    programs = folder / "bin"
    subprocess.run([programs / "tunelathe", "check", export], check=True, env=bare(work), cwd=work)
    kilobytes = int(subprocess.check_output(["du", "-sk", folder]).split()[0])
    figures = {"reference": resolved.reference, "environment_mb": round(kilobytes * 1024 / 1e6)}
    figures |= seconds_to_start(programs, export, work)
    with served(programs, export, work) as ask:
        figures |= agreement(store, resolved.version, ask)
    assert not (work / "empty-home" / "store").exists()
    return figures


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("references", nargs="+", metavar="REF", help="An ONNX or GGUF engine in the store.")
    parser.add_argument("--work", type=Path, help="A folder in which to keep the environment for the next time.")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        work = (arguments.work or Path(temporary)).absolute()
        work.mkdir(exist_ok=True)
        for reference in arguments.references:
            print(json.dumps(hand_over(reference, work)), flush=True)
