"""A tiny random model of each family, written as F16, must predict in llama.cpp what it predicts in torch."""

import pytest

from tests.support import needs
from tests.support.families import MODELS, divergence, rope, uneven_model
from tests.support.models import random_model
from tunelathe.backends.gguf.families import FAMILIES, context_lengths, family_problems
from tunelathe.recipe.engines import Gguf


def gguf_divergence(model, folder, quantization):
    needs.program("llama-server")
    return divergence(Gguf(quantization=quantization), model, folder)


@pytest.mark.parametrize("name", MODELS)
def test_f16_gives_the_distribution_that_torch_gives(name, tmp_path, record_property):
    kl = gguf_divergence(uneven_model(*MODELS[name]), tmp_path, "f16")
    record_property("kl", kl)
    assert kl < 5e-5


def test_a_gemma_3_whose_layers_all_have_a_window(tmp_path):
    settings = {"num_hidden_layers": 2, "sliding_window": 256}
    assert gguf_divergence(uneven_model("gemma3_text", settings), tmp_path, "f16") < 5e-5


@pytest.mark.parametrize(("quantization", "most"), [("bf16", 1e-3), ("q8_0", 3e-3), ("q4_0", 0.2)])
def test_the_other_types_that_we_write(quantization, most, tmp_path):
    odd_width = {"intermediate_size": 136}  # no multiple of a block, so those tensors stay in F16
    assert 0 < gguf_divergence(uneven_model("llama", odd_width), tmp_path, quantization) < most


def test_every_family_is_tested():
    tested = {type(random_model(kind, **settings)).__name__ for kind, settings in MODELS.values()}
    assert tested == set(FAMILIES)


@pytest.mark.parametrize(
    ("architecture", "config", "named"),
    [
        ("GPTJForCausalLM", {}, "cannot be written for GPTJForCausalLM"),
        ("LlamaForCausalLM", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "type dynamic"),
        ("LlamaForCausalLM", {"hidden_act": "relu"}, "hidden_act: relu"),
        ("Qwen2ForCausalLM", rope("yarn", factor=4, beta_fast=16), "beta_fast: 16"),
        ("FalconForCausalLM", {"alibi": True}, "alibi: True"),
        ("Gemma2ForCausalLM", {"query_pre_attn_scalar": 144, "head_dim": 128}, "query_pre_attn_scalar"),
    ],
)
def test_what_llama_cpp_would_compute_wrongly_is_refused(architecture, config, named):
    (problem,) = family_problems(architecture, config)
    assert named in problem


def test_the_context_ends_at_a_window_that_llama_cpp_would_not_apply():
    config = {"max_position_embeddings": 32768, "sliding_window": 4096}
    assert context_lengths(config | {"architectures": ["MistralForCausalLM"]}) == (4096, 4096)
    assert context_lengths(config | {"architectures": ["Gemma2ForCausalLM"]}) == (32768, 8192)
    assert context_lengths(config | {"architectures": ["Qwen2ForCausalLM"], "use_sliding_window": False})[0] == 32768


def test_the_context_ends_where_longrope_would_change_its_factors():
    config = MODELS["phi-3-longrope"][1] | {"architectures": ["Phi3ForCausalLM"], "max_position_embeddings": 512}
    assert context_lengths(config) == (256, 256)
