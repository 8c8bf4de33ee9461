"""Whole runs on TensorRT-LLM's stand-ins: which runtime an engine gets, and that it keeps that one."""

from unittest import mock

import pytest
import yaml

from tests.support.needs import ROOT
from tests.support.projects import command, document
from tests.support.tensorrt import StandIn


@pytest.fixture
def tools(tmp_path, monkeypatch):
    tools = StandIn(tmp_path / "tools", monkeypatch)
    (tmp_path / "site.yaml").write_text(yaml.safe_dump({"tools": tools.tools}))
    monkeypatch.setenv("TUNELATHE_SITE", str(tmp_path / "site.yaml"))
    return tools


def backend_in(call):
    return "tensorrt" if "tensorrt" in call["arguments"] else "pytorch"


@pytest.mark.slow
def test_the_example_builds_and_times_both_runtimes(tools, tiny_model, local_runner):
    settings = ("--set", f"model={tiny_model}", "--set", "train.epochs=1")

    result = document("run", ROOT / "examples" / "tensorrt-engine", *settings)

    assert [engine["name"] for engine in result["engines"] if engine["speed"]] == ["engine", "pytorch"]
    assert len(tools.calls("build")) == 1
    assert set(map(backend_in, tools.calls("bench"))) == {"tensorrt", "pytorch"}


def test_a_version_from_when_engine_was_the_default_is_served_as_an_engine(tools, project, local_runner):
    settings = {"engines": [{"backend": "tensorrt-llm"}], "train.epochs": 1, "benchmark.concurrency": []}
    with mock.patch("tunelathe.backends.tensorrt_llm.rules._default_runtime", return_value="engine"):
        project.run(settings)
    assert command("promote", "latest").returncode == 0
    earlier = len(tools.calls("serve"))

    done = command("chat", "kinds@production", "-p", "31 Is the pear")

    assert done.returncode == 0, done.stderr
    assert list(map(backend_in, tools.calls("serve")[earlier:])) == ["tensorrt"]


def test_an_error_budget_is_refused_before_training(tools, project):
    settings = ("--set", "engines=[{backend: tensorrt-llm}]", "--set", "defer.max_error=0.2")
    done = command("plan", project.recipe, *settings)
    assert (done.returncode, "tells no probabilities" in done.stdout + done.stderr) == (2, True)
