"""NVIDIA ModelOpt really quantizes and exports, on the CPU."""

import pytest
from safetensors import safe_open

from tests.support.engines import Workbench, save_merged
from tests.support.tensorrt import StandIn
from tunelathe.backends.tensorrt_llm.rules import MODES
from tunelathe.files import file_sha256, read_json
from tunelathe.recipe.engines import TensorRtLlm

EXPORTS = {
    "fp8": ({"kv_cache": "float8"}, "F8_E4M3", 0.02),
    "w4a16_awq": ({"group_size": 64}, "U8", 0.3),
    "w4a8_awq": ({"dtype": "bfloat16"}, "U8", 0.3),
    "nvfp4": ({}, "U8", None),
}


def test_every_mode_of_the_pytorch_runtime_is_tested():
    assert set(EXPORTS) == {name for name, mode in MODES.items() if mode.modelopt}


@pytest.mark.parametrize("mode", EXPORTS)
def test_export(mode, tmp_path, monkeypatch, record_property):
    settings, stored_as, most = EXPORTS[mode]
    rope = {"rope_type": "default", "rope_theta": 500.0}
    model = save_merged(tmp_path / "model", hidden_size=128, num_hidden_layers=1, rope_parameters=rope)
    tools = StandIn(tmp_path / "tools", monkeypatch, "1.3.0", ["NVIDIA B200, 10.0"])
    bench = Workbench(TensorRtLlm(quantization=mode, **settings), model, tmp_path, tools.machine)

    fidelity = bench.convert()["simulated_fidelity"]

    record_property("fidelity", fidelity)
    assert fidelity is None if most is None else 0 < fidelity["kl"] < most
    export = bench.inputs["checkpoint"]
    written = read_json(export / "hf_quant_config.json")["quantization"]
    assert written["quant_algo"] == mode.upper()
    assert written["kv_cache_quant_algo"] == ("FP8" if "kv_cache" in settings else None)
    assert not bench.engine.group_size or written["group_size"] == bench.engine.group_size
    with safe_open(export / "model.safetensors", "pt") as file:
        assert file.get_slice("model.layers.0.mlp.down_proj.weight").get_dtype() == stored_as
    config = read_json(export / "config.json")
    assert (config["rope_theta"], config["torch_dtype"]) == (500, settings.get("dtype", "float16"))
    assert file_sha256(export / "tokenizer.json") == file_sha256(model / "tokenizer.json")
