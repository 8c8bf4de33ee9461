"""A recipe with generated data that a tiny model learns in seconds, and ways to run it."""

import contextlib
import io
import json
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import yaml

import tunelathe
from tunelathe.cli import main
from tunelathe.runs.driver import LocalRunner, drive, store_report

KINDS = {"apple": "fruit", "pear": "fruit", "plum": "fruit", "horse": "animal", "tiger": "animal"}


def rows(numbers):
    return [{"prompt": f"{n} Is the {thing}", "response": kind} for n in numbers for thing, kind in KINDS.items()]


def write_jsonl(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(value) + "\n" for value in values))
    return path


class Project:
    def __init__(self, folder, model, **settings):
        self.folder = folder
        self.recipe = folder / "recipe.yaml"
        write_jsonl(folder / "train.jsonl", rows(range(10, 26)))
        write_jsonl(folder / "eval.jsonl", rows([31, 42]))
        recipe = {
            "name": "kinds",
            "model": str(model),
            "data": {"train": "train.jsonl", "eval": "eval.jsonl"},
            "train": {"epochs": 8, "learning_rate": 1e-2},
            "engines": [],
        }
        self.recipe.write_text(yaml.safe_dump(recipe | settings))

    def run(self, overrides=None, **options):
        """In this process, which is the quick way. Ask for the `local_runner` or `prefect` fixture too."""
        return tunelathe.run(self.recipe, overrides=overrides, **options)


def building_here():
    """Runs ONNX's builder in this process, since it is slow to start. Tests of the real program do start it."""

    def run(command, **_):
        with mock.patch.object(sys, "argv", list(map(str, command[3:]))):
            runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
        return mock.MagicMock()

    return mock.patch("tunelathe.backends.onnx.Program", run)


@contextlib.contextmanager
def running_locally():
    """Makes the runs of this process do their steps with `LocalRunner`, so that no Prefect server starts."""

    def launch(run, _embedded):
        try:
            with run:
                drive(run, LocalRunner(run))
        finally:
            store_report(run.store, run.record)

    with (
        mock.patch("tunelathe.flows.launch.launch", launch),
        mock.patch("tunelathe.api.EmbeddedServer"),
        building_here(),
    ):
        yield


def cli(*arguments, **options):
    """The real program, in a process of its own."""
    command = [sys.executable, "-P", "-m", "tunelathe", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def steps(result):
    return {step["name"]: step for step in result["steps"]}


def ran(result):
    return {step["name"] for step in result["steps"] if step["status"] == "ran"}


def command(*arguments):
    """The program in this process, which spares the imports. Its result is shaped like that of `cli`."""
    out, errors, code = io.StringIO(), io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["tunelathe", *map(str, arguments)]),
        mock.patch("tunelathe.cli.output._json_printed", False),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(errors),
    ):
        try:
            main.main()
        except SystemExit as end:
            code = end.code or 0
    return subprocess.CompletedProcess(arguments, code, out.getvalue(), errors.getvalue())


def document(*arguments, code=0):
    done = command(*arguments, "--json")
    assert done.returncode == code, done.stderr
    return json.loads(done.stdout)


def flip_a_byte(store, name):
    content = bytearray(store.storage.read(name))
    content[len(content) // 2] ^= 1
    store.storage.write(name, bytes(content))


def holds_no_work(home):
    """Whether nothing was written but the record of a rejected run, and its store's mark."""
    files = {path.relative_to(home) for path in home.rglob("*") if path.is_file()}
    files -= {Path("store/tunelathe.json")}
    return len(files) <= 1 and all(path.parent == Path("store/runs") for path in files)
