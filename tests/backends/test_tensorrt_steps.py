"""TensorRT-LLM's steps, against stand-ins that can fail, hang or write nothing."""

import json
import os
import re

import psutil
import pytest
import yaml

from tests.support.engines import Workbench, cases_for, save_merged
from tests.support.models import VOCABULARY
from tests.support.needs import ROOT
from tests.support.tensorrt import StandIn, contract_file
from tests.support.training import examples_for, inputs_for
from tunelathe.backends import server
from tunelathe.backends.protocol import ModelFacts, backend_of
from tunelathe.backends.tensorrt_llm import bench as trtllm_bench
from tunelathe.backends.tensorrt_llm.installation import _entry
from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import read_json, write_json
from tunelathe.inference.session import Capacity
from tunelathe.recipe.engines import TensorRtLlm
from tunelathe.site.machine import Machine, Place, Tools
from tunelathe.work.kinds import Load, Speed, Toolchain


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_merged(tmp_path_factory.mktemp("tensorrt") / "model", hidden_size=128)


@pytest.fixture
def tools(tmp_path, monkeypatch):
    return StandIn(tmp_path / "tools", monkeypatch)


@pytest.fixture
def workbench(model, tools, tmp_path):
    return lambda **settings: Workbench(on_engine(**settings), model, tmp_path, tools.machine)


def on_engine(**settings):
    return TensorRtLlm(runtime="engine", **settings)


def time(bench):
    return bench.run(Speed, benchmark=Load(concurrency=[4]), hardware="any")["speed"][0]


@pytest.mark.parametrize("mode", ["W4A16_AWQ", "INT8"])
def test_calibration_uses_every_training_row_with_no_padding(mode, model, tools, tmp_path):
    (folder := tmp_path / "attempt").mkdir()  # "mpt" in a path is taken for the model's family
    bench, examples = Workbench(on_engine(quantization=mode), model, folder, tools.machine), examples_for("sft", 40)
    bench.inputs["train"] = inputs_for(tmp_path, model, examples)["train"]
    bench.convert()
    (call,) = tools.calls("convert")
    assert sorted(call["rows"]) == sorted(row.input_ids for (row,) in examples)


def test_qwens_int8_cache_is_calibrated_on_few_rows(tools, tmp_path):
    model = save_merged(tmp_path / "qwen", "qwen2")
    Workbench(TensorRtLlm(kv_cache="int8"), model, tmp_path, tools.machine).convert()
    (call,) = tools.calls("convert")
    assert set(call["texts"]) == {f"{case.prompt_text}{case.reference}<|im_end|>" for case in cases_for(model)}


def test_the_server_knows_every_stop_token_and_reuses_blocks(tools, tmp_path):
    model = save_merged(tmp_path / "model")
    write_json(model / "generation_config.json", {"eos_token_id": list(range(VOCABULARY))})
    bench = Workbench(on_engine(), model, tmp_path, tools.machine)
    bench.build()
    with bench.session(Capacity()) as session:
        assert session._tokens([5, 6], 4) == ([], "stop")  # asked as its own clients ask, with no stop_token_ids
    assert yaml.safe_load((bench.inputs["engine"] / "options.yaml").read_text())["kv_cache_config"][
        "enable_block_reuse"
    ]


def test_weight_only_modes_convert_rank_by_rank(workbench, tools):
    workbench(quantization="w8a16", pipeline_parallel=2).convert()
    assert [call["rank"] for call in tools.calls("convert")] == [0, 1]


def test_gptq_weights_are_made_from_the_tuned_model(workbench, tools, model):
    bench = workbench(quantization="w4a16_gptq")
    bench.convert()

    (call,) = tools.calls("gptq")
    assert sorted(call["rows"]) == sorted(case.prompt_ids + case.answer_ids for case in cases_for(model))
    assert call["settings"] == {"bits": 4, "group_size": 128, "desc_act": False, "sym": True}
    assert read_json(bench.inputs["checkpoint"] / "config.json")["quantization"]["has_zero_point"]


def test_speed_is_read_from_the_report_and_no_launcher_variable_gets_through(workbench, tools, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "3")
    bench = workbench()
    bench.build()

    figures = time(bench)

    keys = list(json.loads(contract_file().read_text())["generations"]["1.2"]["report_json"]["keys"])
    assert keys[int(figures["output_tokens_per_s"])] == "performance.system_output_throughput_tok_s"
    assert keys[int(figures["ttft_ms"]["p99"])] == "streaming_metrics.ttft_percentiles.p99"
    assert keys[int(figures["tpot_ms"]["p50"])] == "streaming_metrics.tpot_percentiles.p50"
    assert sorted(tools.calls("bench")[0]["variables"]) == ["PMIX_HOSTNAME", "TRTLLM_NO_USAGE_STATS"]
    assert not bench.notices


@pytest.mark.parametrize(
    ("program", "fault", "message"),
    [
        ("convert", "fail", r"(?s)driver\.py convert` failed with exit code 7.*out of memory"),
        ("convert", "silent", "without finishing"),
        ("convert", "unquantized", "asked for the quant_algo W8A16, and wrote None"),
        ("build", "fail", r"(?s)trtllm-build --checkpoint_dir.*exit code 7.*out of memory"),
        ("build", "silent", r"wrote no config\.json"),
        ("serve", "fail", "exit code 7 before it was ready"),
        ("serve", "hang", "not ready within 1 s"),
        ("bench", "hang", "did not finish within 1 s"),
        ("bench", "silent", "wrote no report"),
        ("bench", "wrong backend", "measured its Pytorch backend, not TRT"),
        ("bench", "other keys", "cannot be read.*streaming_metrics"),
    ],
)
def test_faults(program, fault, message, workbench, tools, monkeypatch):
    tools.misbehave(**{program: fault})
    if fault == "hang":
        monkeypatch.setattr(*((server, "LOAD_SECONDS") if program == "serve" else (trtllm_bench, "BENCH_SECONDS")), 1)
    bench = workbench(quantization="w8a16")

    with pytest.raises(TunelatheError, match=message):
        bench.build()
        time(bench)

    assert not any(psutil.pid_exists(call["pid"]) for call in tools.calls(program))


def test_trtllm_build_has_no_integers_for_a_b200(workbench, tmp_path, monkeypatch):
    bench = workbench(quantization="w8a16")
    bench.machine = StandIn(tmp_path / "other", monkeypatch, gpus=["NVIDIA B200, 10.0"]).machine
    bench.toolchain = Toolchain(version="1.2.1", gpu="B200")
    with pytest.raises(TunelatheError, match="not supported on SM>=100"):
        bench.build()


@pytest.mark.parametrize(("version", "gpu"), [("1.2.0", "H100"), ("1.2.1", "H200")])
def test_a_worker_with_another_toolchain_refuses_the_step(version, gpu, workbench, tools):
    bench = workbench()
    bench.toolchain = Toolchain(version=version, gpu=gpu)
    with pytest.raises(InputError, match=f"planned for TensorRT-LLM {version} on {gpu}, and this machine has 1.2.1"):
        bench.convert()
    assert not tools.calls("convert")


def test_an_engine_is_not_loaded_on_another_gpu(workbench, tmp_path, monkeypatch):
    bench = workbench()
    bench.build()
    bench.machine = StandIn(tmp_path / "other", monkeypatch, gpus=["NVIDIA L4, 8.9"]).machine
    with pytest.raises(InputError, match=r"built with TensorRT-LLM 1\.2\.1 on NVIDIA H100"), bench.session(Capacity()):
        pass


def test_every_command_goes_through_a_containers_prefix(model, tools, tmp_path, home):
    container = tmp_path / "container"
    container.write_text(f'#!/bin/sh\necho "A banner"\necho "$@" >> {tmp_path}/entered\nshift\nexec "$@"\n')
    container.chmod(0o755)
    machine = Machine(tools=Tools(tensorrt_llm={"python": tools.python, "prefix": [str(container), "{home}"]}))

    Workbench(on_engine(), model, tmp_path, machine).build()

    entered = (tmp_path / "entered").read_text()
    assert f"{home} env TRTLLM_NO_USAGE_STATS=1" in entered
    assert all(name in entered for name in ("driver.py convert", "trtllm-build --", "trtllm-serve /"))


def test_the_manuals_container_runs_as_the_worker():
    (example,) = re.findall(r"(?s)```yaml\n([^`]*prefix:.*?)```", (ROOT / "docs" / "tensorrt-llm.md").read_text())
    assert f"--user {os.getuid()}:{os.getgid()} " in " ".join(
        _entry(Tools(**yaml.safe_load(example)["tools"]).tensorrt_llm)
    )


def test_this_machine_is_probed(model, tools, monkeypatch):
    def problems(**settings):
        engine = TensorRtLlm(**settings)
        return backend_of(engine).check(engine, ModelFacts(read_json(model / "config.json"), 64), Place()).problems

    monkeypatch.setenv("PATH", str(tools.folder / "driver"))
    assert "not installed on this machine" in problems()[0]
    monkeypatch.setenv("PATH", f"{tools.folder / 'driver'}:{tools.folder / 'bin'}")
    assert problems() == []
    assert "needs 4 GPUs, and this machine has 2" in problems(tensor_parallel=4)[0]
    monkeypatch.setenv("PATH", str(tools.folder / "bin"))
    assert "needs an NVIDIA GPU" in problems()[0]
