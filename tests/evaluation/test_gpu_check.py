"""`doctor --check gpu` on a CPU, and that all which a GPU is to run imports on an image with little installed."""

import subprocess
import sys

import pytest
import torch

from tests.support.needs import ROOT
from tests.support.projects import command, document
from tunelathe.train.kernels import attention

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="tests/gpu runs the real one")]


def test_the_cpu_twin_passes_and_says_what_it_is():
    found = document("doctor", "--check", "gpu")["check"]
    assert (found["passed"], found["gpus"]) == (True, 0)
    assert found["tokens_per_s"] > 0 < found["matmul_share"]


@pytest.mark.long
def test_it_fails_on_a_wrong_gradient(monkeypatch):
    attend = attention._attend
    monkeypatch.setattr(attention, "_attend", lambda query, key, *rest: attend(query, key.detach(), *rest))
    done = command("doctor", "--check", "gpu")
    assert done.returncode == 1
    assert "FAILED the tree's gradient" in done.stdout
    assert "ran on the CPU" in done.stderr


def test_it_fails_at_once_where_cuda_is_broken(monkeypatch):
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    assert "cannot use CUDA" in document("doctor", "--check", "gpu", code=2)["error"]


BARE_IMAGE = """
import importlib.metadata as metadata, runpy, sys
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

there, wanted = set(), ["torch", "transformers", "peft", "pyarrow", "pydantic", "pytest"]
while wanted:
    if (name := canonicalize_name(wanted.pop())) not in there:
        there.add(name)
        needs = map(Requirement, metadata.requires(name) or ())
        wanted += [need.name for need in needs if not need.marker or need.marker.evaluate({"extra": ""})]
for module, owners in metadata.packages_distributions().items():
    if module != "tunelathe" and not there & set(map(canonicalize_name, owners)):
        sys.modules.setdefault(module, None)
assert sys.modules["prefect"] is sys.modules["boto3"] is None
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("pytest tests/gpu --disable-plugin-autoload -W ignore", "skipped"),
        pytest.param(
            "benchmarks.training_gpu --models tiny --steps 2 --trial-steps 2 --runs 1",
            "times as fast",
            marks=pytest.mark.long,
        ),
    ],
)
def test_the_gpu_tests_and_benchmark_need_only_what_training_imports(arguments, said):
    done = subprocess.run(
        [sys.executable, "-c", BARE_IMAGE, *arguments.split()], capture_output=True, text=True, cwd=ROOT
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert said in done.stdout
