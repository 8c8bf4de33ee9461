"""What TensorRT-LLM is refused before training, and that all the rest gives command lines that its contract allows."""

import importlib
import itertools
import json
from typing import get_args

import pytest

from tests.support.needs import ROOT
from tests.support.tensorrt import HERE, contract_file
from tests.support.tensorrt.contract import Violation, check_build, check_options, parse
from tunelathe.backends.protocol import ModelFacts, backend_of
from tunelathe.backends.tensorrt_llm import commands
from tunelathe.backends.tensorrt_llm.gpus import compute_capability, is_model
from tunelathe.backends.tensorrt_llm.rules import KV_CACHES, MODES
from tunelathe.errors import InputError
from tunelathe.recipe.base import validate
from tunelathe.recipe.engines import TensorRtLlm, TensorRtMode
from tunelathe.recipe.model import Recipe
from tunelathe.site.machine import Machine, Place

LLAMA = {"architectures": ["LlamaForCausalLM"], "hidden_size": 4096, "intermediate_size": 14336, "dtype": "bfloat16"}
LLAMA |= {"num_attention_heads": 32, "num_key_value_heads": 8, "num_hidden_layers": 32, "max_position_embeddings": 8192}
SMOLLM2 = {"hidden_size": 576, "intermediate_size": 1536, "num_attention_heads": 9, "num_key_value_heads": 3}


def check(settings, version="1.2.1", gpu="H100", **config):
    engine, place = TensorRtLlm(**settings), Place(pool="gpus", machine=Machine(gpu=gpu, tensorrt_llm=version))
    return backend_of(engine).check(engine, ModelFacts(LLAMA | config, 2048), place)


def gpu_with(mode):
    """A GPU for which trtllm-build has a mode, with an int8 KV cache too. None has them all."""
    return "RTX 5090" if mode == "nvfp4" else "H100"


def family(name):
    return {"architectures": [name]}


@pytest.mark.parametrize(
    ("settings", "circumstances", "named"),
    [
        ({"runtime": "engine"}, {"version": "1.3.0"}, "1.3 removed the TensorRT backend"),
        ({}, {"version": "0.20.0"}, "too old"),
        ({}, {"version": None}, "tensorrt_llm: 1.2.1"),
        ({"runtime": "pytorch", "quantization": "W8A16"}, {}, "not known to load w8a16"),
        ({"quantization": "W4A16"}, {"version": "1.3.0"}, "has no w4a16"),
        ({"quantization": "INT8"}, {"version": "1.3.0"}, "has no int8"),
        ({"quantization": "W4A16_GPTQ"}, {"version": "1.4.0rc1"}, "has no w4a16_gptq"),
        ({"kv_cache": "int8"}, {"version": "1.3.0"}, "no int8 KV cache"),
        ({"quantization": "w8a16", "kv_cache": "float8"}, {}, "cannot pair"),
        ({"quantization": "w4a16_gptq", "kv_cache": "int8"}, {}, "imported"),
        ({"quantization": "fp8"}, {"gpu": "A100"}, "needs compute capability 8.9"),
        ({"quantization": "w4a8_awq"}, {"gpu": "A10G"}, "needs compute capability 8.9"),
        ({"runtime": "engine", "kv_cache": "float8"}, {"gpu": "A100"}, "needs compute capability 8.9"),
        ({"quantization": "nvfp4"}, {}, "needs compute capability 10.0"),
        ({"quantization": "w4a16_awq"}, {"gpu": "RTX 5090"}, "no AWQ or GPTQ"),
        ({"quantization": "w4a16_awq"}, {"gpu": "RTX PRO 6000"}, "no AWQ or GPTQ"),
        *(
            ({"quantization": mode}, {"gpu": gpu}, f"no {mode} for the {gpu}. Choose fp8 or nvfp4.")
            for mode in ("w8a16", "w4a16", "w4a16_gptq", "int8")
            for gpu in ("B200", "GB300")
        ),
        ({"runtime": "engine", "quantization": "w4a16_awq"}, {"gpu": "B200"}, "nvfp4, or `runtime: pytorch`"),
        ({"runtime": "engine", "quantization": "w4a8_awq"}, {"gpu": "B300"}, "nvfp4, or `runtime: pytorch`"),
        ({"kv_cache": "int8"}, {"gpu": "B200"}, "no int8 KV cache for the B200"),
        ({"runtime": "pytorch", "kv_cache": "int8"}, {"gpu": "B200"}, "no int8 KV cache. Choose float8."),
        ({}, {"gpu": "T4"}, "needs compute capability 8.0"),
        ({}, family("BloomForCausalLM"), "cannot run BloomForCausalLM"),
        *(
            ({"runtime": "pytorch"}, family(name), "Use `runtime: engine`")
            for name in (
                "FalconForCausalLM",
                "GPTJForCausalLM",
                "GPT2LMHeadModel",
                "Gemma2ForCausalLM",
                "PhiForCausalLM",
            )
        ),
        ({"quantization": "w4a16_gptq"}, family("GemmaForCausalLM"), "GPTQ is only for"),
        ({"quantization": "w4a16_awq", "group_size": 128}, SMOLLM2, "Use `group_size: 64`"),
        ({"quantization": "w4a8_awq", "group_size": 64}, {}, "only in groups of 128"),
        ({"quantization": "w4a8_awq"}, SMOLLM2, "Choose w4a16_awq"),
        ({"quantization": "w4a16_awq", "tensor_parallel": 8}, {"intermediate_size": 11008}, "1376 inputs"),
        ({"quantization": "fp8", "group_size": 64}, {}, "means nothing"),
        ({"tensor_parallel": 2}, SMOLLM2, "cannot split 9 attention heads"),
        ({"pipeline_parallel": 33}, {}, "32 layers"),
        ({"max_seq_len": 9000}, {}, "8192 positions"),
        ({"max_num_tokens": 8}, {}, "a token for each request"),
    ],
)
def test_refusals(settings, circumstances, named):
    (problem,) = check(settings, **circumstances).problems
    assert named in problem


@pytest.mark.parametrize("name", ["Llama", "Qwen3", "Gemma", "Gemma2", "Gemma3", "Phi", "Phi3", "Falcon", "GPTJ"])
def test_every_calibration_that_is_allowed_has_a_flow_in_the_converter(name, monkeypatch):
    monkeypatch.syspath_prepend(HERE)
    package, allowed = importlib.import_module("package"), 0
    for mode, cache in itertools.product(MODES, KV_CACHES):
        settings = {"runtime": "engine", "quantization": mode, "kv_cache": cache}
        checked = check(settings, gpu=gpu_with(mode), **family(f"{name}ForCausalLM"))
        asked = package.QuantConfig(quant_algo=MODES[mode].algorithm, kv_cache_quant_algo=KV_CACHES[cache])
        if asked.calibrated and not checked.problems:
            package.check_quantization(name, asked, 512)
            allowed += 1
    assert allowed >= 12


@pytest.mark.parametrize("gpu", ["H100", "B200", "B300"])
def test_every_engine_that_is_allowed_can_be_built_on_its_gpu(gpu):
    allowed = set()
    for mode, cache in itertools.product(MODES, KV_CACHES):
        if not check({"runtime": "engine", "quantization": mode, "kv_cache": cache}, gpu=gpu).problems:
            quantization = {"quant_algo": MODES[mode].algorithm, "kv_cache_quant_algo": KV_CACHES[cache]}
            check_build(quantization, compute_capability(gpu))
            allowed.add(mode)
    assert allowed == (set(MODES) - {"nvfp4"} if gpu == "H100" else {"none", "fp8", "nvfp4"})


@pytest.mark.parametrize(
    ("settings", "circumstances", "runtime"),
    [
        *(({"quantization": mode}, {}, "pytorch") for mode in ("none", "fp8", "w4a16_awq", "w4a8_awq")),
        *(({"quantization": mode}, {"gpu": "B200"}, "pytorch") for mode in ("nvfp4", "w4a16_awq")),
        *(({"quantization": mode}, {}, "engine") for mode in ("w8a16", "w4a16", "w4a16_gptq", "int8")),
        ({"kv_cache": "float8"}, {}, "pytorch"),
        ({"kv_cache": "int8"}, {}, "engine"),
        ({}, family("Gemma3ForCausalLM"), "pytorch"),
        ({}, family("Gemma2ForCausalLM"), "engine"),
        ({}, {"version": "1.3.0"}, "pytorch"),
        ({"runtime": "engine"}, {}, "engine"),
    ],
)
def test_pytorch_is_the_default_wherever_it_has_the_model_and_the_mode(settings, circumstances, runtime):
    checked = check(settings, **circumstances)
    assert (checked.engine.runtime, checked.problems) == (runtime, [])


def test_the_requirements_name_torchs_build_for_cuda_13():
    assert "torch==2.9.1+cu130" in (ROOT / "infra" / "requirements-tensorrt-llm.txt").read_text().split()


def test_defaults_follow_the_toolchain_and_the_model():
    old, new = (check({"quantization": "W4A16_AWQ"}, version, **SMOLLM2) for version in ("1.2.1", "1.3.0"))
    assert (old.engine.runtime, new.engine.runtime) == ("pytorch", "pytorch")
    assert (old.engine.group_size, old.engine.dtype, old.engine.max_seq_len) == (64, "bfloat16", 4096)
    assert (old.problems, old.engine.title) == ([], "tensorrt-llm-w4a16_awq")
    assert old.toolchain.model_dump() == {"version": "1.2.1", "gpu": "H100"}
    assert check({}, dtype="float32", max_position_embeddings=1024).engine.model_dump(
        include={"dtype", "max_seq_len"}
    ) == {"dtype": "float16", "max_seq_len": 1024}


def test_limits_and_scheduling_do_not_change_the_checkpoint():
    one, other, wider = (
        backend_of(TensorRtLlm()).checkpoint_of(check({"runtime": "engine", "quantization": "fp8"} | settings).engine)
        for settings in ({}, {"max_batch_size": 3, "scheduling": "static", "name": "x"}, {"tensor_parallel": 2})
    )
    assert one == other != wider


def test_gpus_are_matched_by_whole_words():
    assert is_model("h100", "NVIDIA H100 80GB HBM3")
    assert not is_model("A10", "NVIDIA A100-SXM4-80GB")
    names = ["NVIDIA L4", "NVIDIA A100-SXM4-80GB", "NVIDIA RTX 5000 Ada Generation", "RTX A6000", "B200", "X9"]
    assert list(map(compute_capability, names)) == [8.9, 8.0, 8.9, 8.6, 10.0, None]


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        ({"backend": "tensorrt"}, r"engines\[0\]: there is no backend 'tensorrt'. Did you mean 'tensorrt-llm'"),
        ({"backend": "gguf", "quantization": "int8"}, r"engines\[0\].quantization: should be 'f16'"),
        ({"backend": "tensorrt-llm", "python": "/bin/sh"}, "unknown key 'python'"),
        ("gguf", "must be a mapping"),
    ],
)
def test_bad_settings_name_their_place(engine, message):
    with pytest.raises(InputError, match=message):
        validate(Recipe, {"model": "a/b", "data": {"train": "rows.jsonl"}, "engines": [engine]}, "recipe")


@pytest.mark.parametrize(("version", "count"), [("1.2.1", 792), ("1.3.0", 240)])
def test_every_command_line_keeps_the_contract(version, count, tmp_path):
    generation = json.loads(contract_file().read_text())["generations"][version[:3]]
    (tmp_path / "requests.jsonl").touch()
    options_file = tmp_path / commands.OPTIONS_FILE
    choices = {
        "runtime": ["engine", "pytorch"],
        "quantization": get_args(TensorRtMode),
        "kv_cache": ["float16", "float8", "int8"],
        "scheduling": ["guaranteed_no_evict", "max_utilization", "static"],
        "dtype": ["float16", "bfloat16"],
        "tensor_parallel": [1, 2],
        "pipeline_parallel": [1, 2],
    }
    combinations = (dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values()))
    checked = (check(settings, version, gpu_with(settings["quantization"])) for settings in combinations)
    engines = [each.engine for each in checked if not each.problems]
    assert len(engines) == count

    for engine in engines:
        backend = "tensorrt" if engine.runtime == "engine" else "pytorch"
        if engine.runtime == "engine":
            parse(generation, commands.build(engine, tmp_path, tmp_path, tmp_path))
        flags = parse(generation, commands.serve(engine, tmp_path, options_file, "127.0.0.1", 8000))
        commands.write_options(commands.options(engine, reuse=True), options_file)
        check_options(commands.serving_options(tmp_path), flags)
        assert flags.get("--backend", "pytorch") == backend
        for at_once in (1, 8):
            flags = parse(generation, commands.bench(engine, tmp_path, tmp_path, 16, at_once))
            check_options(commands.options(engine, batching=at_once > 1), flags)
            assert flags["--backend"] == backend


@pytest.mark.parametrize(
    "line",
    [
        "trtllm-build --output_dir x",
        "trtllm-serve x --kv_cache_free_gpu_mem_fraction 0.5",
        "trtllm-bench --model x latency --dataset . --streaming",
        "trtllm-bench --model x latency --dataset . --backend tensorrt",
        "trtllm-bench latency --model x --dataset .",
    ],
)
def test_the_contract_check_can_fail(line):
    with pytest.raises(Violation):
        parse(json.loads(contract_file().read_text())["generations"]["1.3"], line.split())
