"""Configs written out of the dimensions in each model's paper or model card, with its published parameter count."""


def _falcon(layers, width, heads, kv_heads=None):
    grouped = {"new_decoder_architecture": True, "num_kv_heads": kv_heads} if kv_heads else {"multi_query": True}
    return grouped | {
        "architectures": ["FalconForCausalLM"],
        "model_type": "falcon",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "num_attention_heads": heads,
        "vocab_size": 65024,
        "max_position_embeddings": 2048,
        "parallel_attn": True,
        "bias": False,
        "alibi": False,
        "torch_dtype": "bfloat16",
    }


def _llama(layers, width, inner, heads, kv_heads):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 32000,
        "max_position_embeddings": 4096,
        "torch_dtype": "float16",
    }


_GPT_J = {
    "architectures": ["GPTJForCausalLM"],
    "model_type": "gptj",
    "n_layer": 28,
    "n_embd": 4096,
    "n_head": 16,
    "rotary_dim": 64,
    "n_positions": 2048,
    "vocab_size": 50400,
    "tie_word_embeddings": False,
}

# The counts are those that the checkpoints are published with. Their names round them, by up to 5%.
MODELS = {
    "Falcon-7B": (_falcon(32, 4544, 71), 6.92e9),
    "Falcon-40B": (_falcon(60, 8192, 128, 8), 41.3e9),
    "Falcon-180B": (_falcon(80, 14848, 232, 8), 180e9),
    "Llama-2-7B": (_llama(32, 4096, 11008, 32, 32), 6.74e9),
    "Llama-2-13B": (_llama(40, 5120, 13824, 40, 40), 13.0e9),
    "Llama-2-70B": (_llama(80, 8192, 28672, 64, 8), 69.0e9),
    "GPT-J-6B": (_GPT_J, 6_053_381_344),
}
