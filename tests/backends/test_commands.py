"""Engines in a whole run, and `chat`, `serve` and `doctor` on its results."""

import json
import sys

import pytest
import yaml

import tunelathe
from tests.support import needs
from tests.support.projects import Project, cli, ran, running_locally, steps
from tests.support.serving import serving
from tests.support.tensorrt import StandIn

pytestmark = pytest.mark.slow

ENGINES = [
    {"backend": "onnx", "quantization": "int4"},
    {"backend": "tensorrt-llm", "runtime": "engine", "quantization": "FP8", "name": "engine"},
    {"backend": "gguf", "quantization": "Q8_0"},
]
BUILT_AND_MEASURED = {"engine", "engine:replies", "engine:quality", "engine:fidelity", "engine:speed"}


def site_file(folder, tools):
    (folder / "site.yaml").write_text(yaml.safe_dump({"tools": tools.tools}))
    return folder / "site.yaml"


@pytest.fixture(scope="module")
def finished(tmp_path_factory, tiny_model):
    """A run in which trtllm-build failed, and the same run again once it worked."""
    needs.program("llama-server")
    folder = tmp_path_factory.mktemp("engines")
    project = Project(folder, tiny_model, engines=ENGINES, benchmark={"concurrency": [2]})
    with pytest.MonkeyPatch.context() as patch, running_locally():
        project.tools = StandIn(folder / "tools", patch)
        patch.setenv("TUNELATHE_HOME", str(folder / "home"))
        patch.setenv("TUNELATHE_STORE", str(folder / "store"))
        patch.setenv("TUNELATHE_SITE", str(site_file(folder, project.tools)))
        project.tools.misbehave(build="fail")
        with pytest.raises(tunelathe.TunelatheError, match="trtllm-build"):
            project.run()
        project.failed = json.loads(cli("show", "latest", "--json").stdout)
        project.tools.misbehave()
        project.result = project.run()
        yield project


def test_one_engine_failing_loses_nothing_of_the_others(finished):
    assert (finished.failed["status"], steps(finished.failed)["engine"]["status"]) == ("failed", "failed")
    assert [engine["name"] for engine in finished.failed["engines"] if engine["speed"]] == ["onnx-int4", "gguf-q8_0"]
    assert ran(finished.result) == BUILT_AND_MEASURED


def test_every_engine_has_every_figure(finished):
    for engine in finished.result["engines"]:
        assert engine["quality"]["exact_match"] >= 0.8
        assert engine["fidelity"]["top1"] >= 0.8
        assert set(engine["fidelity"]) == {"top1", "kl", "token_ids_match"}
        assert engine["speed"][0]["ttft_ms"]["p50"] > 0


def test_a_new_toolchain_redoes_its_own_engine_alone(finished, tmp_path, monkeypatch):
    site = site_file(tmp_path, StandIn(tmp_path / "tools", monkeypatch, "1.3.0"))
    engines = [{key: value for key, value in each.items() if key != "runtime"} for each in ENGINES]

    result = finished.run({"engines": engines}, site=site)

    assert ran(result) == {"engine:checkpoint", *BUILT_AND_MEASURED}
    assert 'toolchain.version changed from "1.2.1" to "1.3.0"' in steps(result)["engine"]["why"]
    assert steps(result)["engine:checkpoint"]["metrics"]["simulated_fidelity"]["top1"] > 0.8
    assert result["engines"][1]["quality"]["exact_match"] >= 0.8


def test_a_refusal_comes_before_any_work_is_stored(project, tmp_path, monkeypatch):
    site = site_file(tmp_path, StandIn(tmp_path / "tools", monkeypatch, "1.3.0"))
    with pytest.raises(tunelathe.InputError, match=r"1\.3 removed"):
        project.run({"engines": [{"backend": "tensorrt-llm", "runtime": "engine"}]}, site=site, store=tmp_path / "new")
    assert [path.parent.name for path in tmp_path.glob("new/*/*")] == ["runs"]


@pytest.mark.parametrize("name", ["", "/engine", "/gguf-q8_0", "/model"])
def test_chat(finished, name):
    done = cli("chat", finished.result["run"] + name, input="31 Is the tiger\n")
    assert (done.returncode, done.stdout) == (0, "animal\n"), done.stderr


def test_chat_keeps_the_conversation(finished):
    done = cli("chat", "latest/gguf-q8_0", "-p", "31 Is the pear", "-p", "And?", "--max-new-tokens", "3", "--json")
    messages = json.loads(done.stdout)["messages"]
    assert [message["role"] for message in messages] == ["user", "assistant"] * 2
    assert messages[1]["content"] == "fruit"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["chat", "latest/gguf-q8", "-p", "Hi"], "Did you mean 'gguf-q8_0'"),
        (["chat", "latest", "-p", " "], "is empty"),
        (["doctor", "--check", "ggu"], "Did you mean 'gguf'"),
    ],
)
def test_bad_requests(finished, arguments, message):
    done = cli(*arguments)
    assert done.returncode == 2
    assert message in done.stderr


def test_serve_stands_in_front_of_trtllm_serve(finished):
    with serving(finished.result["run"] + "/engine") as api:
        assert api.ask("31 Is the horse").model == "engine"
        assert api.reply("31 Is the horse") == api.reply("31 Is the horse", stream=True) == "animal"


def test_doctor_says_what_runs_and_how_to_get_the_rest(finished, tmp_path):
    def available(*options):
        return {each["name"]: each for each in json.loads(cli("doctor", "--json", *options).stdout)["backends"]}

    assert all(backend["available"] for backend in available().values())
    (tmp_path / "bare.yaml").write_text(yaml.safe_dump({"tools": {"llama_cpp": ".", "tensorrt_llm": sys.executable}}))
    bare = available("--site", tmp_path / "bare.yaml")
    assert [name for name, backend in bare.items() if backend["available"]] == ["onnx"]
    assert "conda-forge" in bare["gguf"]["capabilities"][0]["detail"]
    assert "tools.tensorrt_llm" in bare["tensorrt-llm"]["capabilities"][0]["detail"]


@pytest.mark.long
def test_doctor_checks_a_backend_end_to_end(finished):
    done = cli("doctor", "--check", "tensorrt-llm", "--recipe", finished.recipe, "--json")

    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["check"] == {"passed": True, "faults": []}
    names = [engine["name"] for engine in result["engines"]]
    assert names == ["engine-none", "engine-fp8", "pytorch-none", "pytorch-fp8"]
