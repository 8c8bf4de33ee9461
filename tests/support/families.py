"""A tiny random model of each family, and how far an engine built from one is from torch."""

import random

import torch

from tests.support.engines import Workbench, save_merged
from tests.support.models import random_model
from tunelathe.inference.agreement import agreement
from tunelathe.inference.session import Capacity
from tunelathe.inference.torch_session import torch_next_tokens


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


ORIGINAL = {"original_max_position_embeddings": 128}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 16}
FACTORS = {"short_factor": [1 + n / 2 for n in range(8)], "long_factor": [2.0 + n for n in range(8)]}
MODELS = {
    "llama-2": ("llama", {"num_key_value_heads": 4}),
    "llama-3": ("llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)),
    "smollm": ("llama", rope("default") | {"tie_word_embeddings": True}),
    "llama-linear-biased": ("llama", rope("linear", factor=4.0) | {"attention_bias": True, "mlp_bias": True}),
    "mistral": ("mistral", {"head_dim": 32, "sliding_window": 256}),
    "qwen2": ("qwen2", {}),
    "qwen2-yarn": ("qwen2", rope("yarn", factor=4.0, **ORIGINAL)),
    "qwen3": ("qwen3", {"head_dim": 32}),
    "gemma": ("gemma", {"head_dim": 32}),
    "gemma-2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma-3": ("gemma3_text", GEMMA | {"num_hidden_layers": 6}),
    "phi-3": ("phi3", {"original_max_position_embeddings": 512}),
    "phi-3-longrope": ("phi3", rope("longrope", **FACTORS) | {"original_max_position_embeddings": 256}),
    "falcon-7b": ("falcon", {}),
    "falcon-40b": ("falcon", {"new_decoder_architecture": True, "num_kv_heads": 2}),
    "gpt-2": ("gpt2", {}),
}


def uneven_model(model_type, settings):
    """Norms and biases start as ones and zeros, which would hide a mix-up between them."""
    model = random_model(model_type, **settings)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.2 * torch.randn_like(parameter)
    return model


def divergence(engine, model, folder):
    bench = Workbench(engine, save_merged(folder / "model", model=model), folder)
    bench.build()
    tokens = random.Random(0).choices(range(3, 300), k=96)
    with bench.session(Capacity(tokens=96)) as session:
        actual = session.next_tokens(tokens[:88], tokens[88:])
    return agreement([(torch_next_tokens(model, tokens[:88], tokens[88:]), actual)])["kl"]
