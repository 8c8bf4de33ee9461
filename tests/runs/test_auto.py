"""`engines: auto`, from the recipe to the registry."""

import pytest

import tunelathe
from tests.support import needs
from tests.support.projects import Project, document, ran
from tunelathe.backends.gguf import GgufBackend
from tunelathe.backends.onnx import OnnxBackend
from tunelathe.errors import InputError, TunelatheError

SETTINGS = {"engines": "auto", "benchmark": {"concurrency": [1], "score_base": False}, "gate": {"margin": 0.3}}


@pytest.mark.usefixtures("builder_in_this_process")
def test_the_fastest_is_promoted_one_that_fails_only_loses_and_a_rollback_holds(
    tmp_path, tiny_model, local_runner, monkeypatch
):
    needs.program("llama-server")
    project, build = Project(tmp_path / "project", tiny_model, **SETTINGS), OnnxBackend.build
    project.run({"engines": []})

    def build_only_w8a8(backend, engine, *arguments):
        if engine.quantization != "w8a8":
            raise TunelatheError("The builder ran out of memory.")
        build(backend, engine, *arguments)

    monkeypatch.setattr(OnnxBackend, "build", build_only_w8a8)
    result = project.run()

    times = {engine["name"]: engine["replay"]["latency_ms"]["p50"] for engine in result["engines"]}
    fastest, slower = sorted(times, key=times.get)
    assert (result["status"], list(times)) == ("completed", [fastest, slower])
    assert (result["gate"]["engine"], result["gate"]["promoted"]) == (fastest, True)
    rules = {rule["rule"]: rule for rule in result["gate"]["rules"]}
    assert (rules["max_quantization_loss"]["figures"]["limit"], list(rules["fastest"]["figures"]["lost"])) == (
        0.01,
        [slower],
    )
    assert "onnx-int8 was tried, and failed. The builder ran out of memory." in result["notices"]
    with tunelathe.load_engine("kinds@production") as engine:
        assert engine.chat("31 Is the apple") == "fruit"

    assert project.run({"gate.max_latency_ms": 1e-6})["gate"]["reasons"][-1].startswith("No engine passes every rule.")
    document("rollback", "kinds")
    again = project.run()
    assert (ran(again), again["gate"]["rules"][0]["rule"]) == ({"gate"}, "rolled_back")


@pytest.mark.parametrize("gate", [None, {}])
def test_a_run_fails_with_the_engines_errors_when_none_is_left(project, local_runner, monkeypatch, gate):
    def fail(*_):
        raise TunelatheError("The disk hums.")

    for backend in (OnnxBackend, GgufBackend):
        monkeypatch.setattr(backend, "build", fail)
    with pytest.raises(TunelatheError, match=r"(?s)Every engine .* onnx-int8: The disk hums") as raised:
        project.run(SETTINGS | {"gate": gate, "train.epochs": 1})
    assert (raised.value.exit_code, document("show", "latest")["status"]) == (1, "failed")


def test_a_tensorrt_llm_pool_gets_the_modes_that_its_gpu_has(project, tmp_path):
    (site := tmp_path / "site.yaml").write_text(
        "pools: {trt: {labels: [gpu, tensorrt-llm], gpu: NVIDIA A100, tensorrt_llm: 1.2.1}}"
    )
    plan = document("plan", project.recipe, "--set", "engines=auto", "--site", site, "--store", tmp_path / "store")
    assert [step["name"] for step in plan["steps"] if step["stage"] == "build"] == [
        "tensorrt-llm-w8a16",
        "tensorrt-llm-none",
    ]
    assert any(notice.startswith("Not tried: tensorrt-llm-fp8") for notice in plan["notices"])


def test_a_blackwell_pool_gets_no_integer_engine(project, tmp_path):
    (site := tmp_path / "site.yaml").write_text(
        "pools: {trt: {labels: [gpu, tensorrt-llm], gpu: NVIDIA B200, tensorrt_llm: 1.2.1}}"
    )
    plan = document("plan", project.recipe, "--set", "engines=auto", "--site", site, "--store", tmp_path / "store")
    built = [step["name"] for step in plan["steps"] if step["stage"] == "build"]
    assert built == ["tensorrt-llm-fp8", "tensorrt-llm-none"]
    assert any(notice.startswith("Not tried: tensorrt-llm-w8a16") for notice in plan["notices"])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"engines": "best"}, "engines: must be `auto`, or a list"),
        (SETTINGS | {"benchmark.concurrency": []}, "choosing the fastest engine takes timings"),
        ({"engines": [], "gate.engine": "fastest"}, "there is no engine 'fastest'"),
    ],
)
def test_what_cannot_be_chosen_is_refused(project, overrides, message):
    with pytest.raises(InputError, match=message):
        project.run(overrides)
