"""The package as users install it: from a wheel built from the sdist, and from a git URL."""

import json
import os
import site
import subprocess
import sys
import venv
import zipfile

import pytest

from tests.support.needs import ROOT
from tests.support.serving import serving, stored_replies

pytestmark = pytest.mark.slow


def call(*command, **options):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, env=environment, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(params=["wheel", pytest.param("git", marks=pytest.mark.long)])
def requirement(request, tmp_path):
    if request.param == "git":
        return f"git+{ROOT.as_uri()}"
    call("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    call(sys.executable, "-m", "build", "--outdir", tmp_path / "dist", tmp_path / "clone")  # the sdist, then its wheel
    (wheel,) = (tmp_path / "dist").glob("*.whl")
    assert {name.split("/")[0] for name in zipfile.ZipFile(wheel).namelist() if "-info/" not in name} == {"tunelathe"}
    return wheel


def test_an_installed_copy_runs_beside_a_users_own_flows_and_tasks(requirement, tmp_path, tiny_model, prefect):
    # The dependencies are borrowed through a .pth file, which does not bring this checkout's editable install along.
    venv.create(tmp_path / "venv", symlinks=True)
    python, program = tmp_path / "venv/bin/python", tmp_path / "venv/bin/tunelathe"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", requirement)
    (packages,) = (tmp_path / "venv").glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    theirs = tmp_path / "theirs"
    (theirs / "flows").mkdir(parents=True)
    for name in ("flows/__init__.py", "tasks.py"):
        (theirs / name).write_text("raise SystemExit('a module of the user was imported')")
    assert call(python, "-c", "import tunelathe.tasks as t; print(t.__file__)", cwd=theirs).startswith(str(packages))

    call(program, "init", cwd=theirs)
    small = [
        "--set",
        f"model={tiny_model}",
        "--set",
        "benchmark={concurrency: 1, max_new_tokens: 8}",
        "--set=gate=null",
    ]
    result = json.loads(call(program, "run", "recipe.yaml", *small, "--json", cwd=theirs))

    assert result["status"] == "completed"
    assert result["engines"][0]["speed"][0]["output_tokens_per_s"] > 0

    question, scored = next(iter(stored_replies(result["run"], result["engines"][0]["name"], tmp_path).items()))
    with serving("latest", program=[program], cwd=theirs, PYTHONPATH="") as api:
        assert api.reply(question, max_tokens=8) == scored
