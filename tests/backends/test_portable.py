"""A checkpoint that we hand over means the same to transformers 4.57.3, which TensorRT-LLM 1.2 uses."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.engines import Workbench, save_merged
from tests.support.tensorrt import StandIn
from tunelathe.files import read_json, write_json
from tunelathe.models.portable import portable_config
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import TensorRtLlm

TEXT = "<|im_start|>user\nSteps:\n\n1. Mix  20 apples and 3 plums, é<|im_end|>\n"
BASE, ORIGINAL = {"rope_theta": 50.0}, {"original_max_position_embeddings": 16}
LLAMA3 = BASE | ORIGINAL | {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = BASE | {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
GEMMA3 = {
    "full_attention": BASE | {"rope_type": "linear", "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
}
MODELS = {
    "llama": {"rope_parameters": LLAMA3},
    "mistral": {"rope_parameters": BASE | {"rope_type": "default"}},
    "qwen2": {"rope_parameters": BASE | ORIGINAL | {"rope_type": "yarn", "factor": 32.0}},
    "phi3": {"rope_parameters": LONGROPE} | ORIGINAL,
    "gemma3_text": {"rope_parameters": GEMMA3, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
}
IN_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__ == "4.57.3"
for folder in sys.argv[2:]:
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(sys.argv[1], add_special_tokens=False)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    print(json.dumps({"ids": ids, "logits": model(torch.tensor([ids])).logits[0].tolist()}))
"""


@pytest.mark.parametrize("model_type", MODELS)
def test_respelling_twice_changes_nothing(model_type):
    once = portable_config(MODELS[model_type] | {"model_type": model_type, "dtype": "float16"})
    assert portable_config(once) == once
    assert (once["rope_theta"], once["torch_dtype"]) == (50, "float16")


def test_a_version_4_config_gains_the_new_spelling():
    config = portable_config({"rope_theta": 5.0, "rope_scaling": {"type": "linear", "factor": 2}, "torch_dtype": "x"})
    assert (config["rope_parameters"], config["dtype"]) == ({"rope_type": "linear", "factor": 2, "rope_theta": 5}, "x")


@pytest.mark.slow
def test_transformers_4_gives_the_same_ids_and_logits(tmp_path, monkeypatch):
    packages = ["transformers==4.57.3", "huggingface-hub==0.36.2", "tokenizers==0.22.2"]
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--target", tmp_path / "v4"]
    subprocess.run([*install, *packages], check=True, capture_output=True)
    machine, folders, expected = StandIn(tmp_path / "tools", monkeypatch, "1.3.0").machine, [], []
    for model_type, settings in MODELS.items():
        model = save_merged(tmp_path / model_type / "model", model_type, **settings)
        tokens = {"extra_special_tokens": ["<|im_start|>"], "tokenizer_class": "TokenizersBackend"}
        write_json(model / "tokenizer_config.json", read_json(model / "tokenizer_config.json") | tokens)
        bench = Workbench(TensorRtLlm(), model, tmp_path / model_type, machine)
        bench.convert()
        folders.append(bench.inputs["checkpoint"])
        (ids,) = ChatTokenizer(model).encode([TEXT])
        tuned = AutoModelForCausalLM.from_pretrained(model)
        tuned.load_state_dict({name: weight.half() for name, weight in tuned.state_dict().items()})
        expected.append(tuned(torch.tensor([ids])).logits[0])
        handed_over = AutoModelForCausalLM.from_pretrained(folders[-1], dtype=torch.float32)
        torch.testing.assert_close(handed_over(torch.tensor([ids])).logits[0], expected[-1])
    assert AutoTokenizer.from_pretrained(folders[0]).encode(TEXT, add_special_tokens=False) == ids
    unrepaired = shutil.copytree(folders[0], tmp_path / "unrepaired")
    write_json(unrepaired / "config.json", read_json(tmp_path / "llama/model/config.json"))

    done = subprocess.run(
        [sys.executable, "-c", IN_VERSION_4, TEXT, *folders, unrepaired],
        env=os.environ | {"PYTHONPATH": str(tmp_path / "v4")},
        capture_output=True,
        text=True,
        check=False,
    )

    assert done.returncode == 0, done.stderr
    *results, control = map(json.loads, done.stdout.splitlines())
    for result, logits in zip(results, expected, strict=True):
        assert result["ids"] == ids
        torch.testing.assert_close(torch.tensor(result["logits"]), logits, atol=1e-4, rtol=0)
    assert (torch.tensor(control["logits"]) - expected[0]).abs().max() > 0.1
