"""A tiny random model of any architecture, made by shrinking the sizes in its default config."""

import copy
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto import modeling_auto

from tests.support.models import VOCABULARY

WRAPPERS = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
ARCHITECTURES = sorted({*modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *WRAPPERS})
_MOST_PARAMETERS = 120_000_000
_SIZES = {
    r"(.*_)?vocab_size(_per_layer_input)?|vocabulary_size": VOCABULARY,
    r"(.*_)?(num_attention_heads|num_heads|n_heads?|attention_heads)|linear_num_(key|value)_heads": 4,
    r"(.*_)?(num_key_value_heads|num_kv_heads|kv_n_heads|key_value_heads)": 4,
    r"(.*_)?(head_dim|d_head|dim_head|d_kv|kv_channels|head_size)|hidden_size_per_layer_input": 16,
    r"qk_(no|ro)pe_head_dim|rotary_dim": 8,
    r".*(intermediate_size|ffn_dim|ffn_hidden_size|_lora_rank|mlp_dim|d_ff|dff|d_inner|n_inner|dim_ff).*": 32,
    r"(.*_)?(hidden_size|hidden_dim|d_model|n_embd|emb(ed|edding)?_(dim|size)|embed_proj_dim|projection_dim)": 64,
    r"(.*_)?(num_experts|num_local_experts|n_routed_experts)": 4,
    r"num_experts_per_tok|top_k_experts|moe_top_?k|moe_k|experts_per_token": 2,
    r"n_group|topk_group": 1,
    r"bos_token_id|decoder_start_token_id": 1,
    r"eos_token_id": 2,
    r"pad_token_id": 0,
}
_MROPE = {"text_config.rope_parameters.mrope_section": [2, 3, 3]}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 16, "mamba_chunk_size": 16}
_VOCABULARY_MAP = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}}
_DEFAULT_ROPE = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [3, 3, 2]}
_COMPASS = {"rope_parameters": {"full_attention": _DEFAULT_ROPE}}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 16}
_INDEXER |= {"indexer_compress_ratio": 4, "ngram_vocab_size_base": 128, "split_ngram_parts": 2}


def _in(part, settings):
    return {f"{part}.{key}": value for key, value in settings.items()}


OWN = {
    **dict.fromkeys(["glm46v", "glm4v", "glm_ocr", "glmga", "paddleocr_vl", "qwen2_vl", "qwen2_5_vl"], _MROPE),
    **dict.fromkeys(["bamba", "granitemoehybrid"], _MAMBA),
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "apertus1p5": {"audio_config.codebook_dim": 64},
    "bailing_hybrid": {"num_expert_group": 1, "topk_group": 1, "num_experts_per_token": 2},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "chameleon": _VOCABULARY_MAP | {"vq_config.base_channels": 32},
    "cohere_compass": _in("text_config", _COMPASS),
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config.rope_theta": 10000.0, "attn_config.clip_qkv": 8.0},
    "deepseek_ocr2": _in("text_config", {"num_hidden_layers": 2, "mlp_layer_types": ["dense", "sparse"]})
    | {"text_config.num_experts_per_tok": 2},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "diffusion_gemma": _in("text_config", {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}),
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "emu3": _VOCABULARY_MAP | {"vq_config.base_channels": 32},
    "ernie4_5_vl_moe": {"text_config.rope_parameters.mrope_section": [3, 3, 2]},
    "falcon_h1": _MAMBA | {"mamba_d_ssm": 128},
    "glm4v_moe": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "granite4_vision": {"downsample_rate": "4/8", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_vl": {"text_config.head_dim": 16, "text_config.rope_parameters.mrope_section": [2] * 4},
    "hy_v4_vl": {"text_config.rope_parameters.mrope_section": [2, 1, 1]},
    "inkling_mm_model": {"vision_config.n_layers": 1, "vision_config.patch_size": 2},
    "janus": {"vq_config.base_channels": 32, "vq_config.latent_channels": 32},
    "kimi_linear": {"num_experts_per_token": 2},
    "kolibri1_1": {"num_key_value_heads": 1},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 16},
    "muse_spark": {"text_config.num_hidden_layers": 2},  # with all 62, rounding alone changes its logits wholly
    "nemotron": {"num_key_value_heads": 4},
    "nemotron_h": {"n_groups": 1},
    "nemotron_h_omni": {"text_config.n_groups": 1},
    "qwen2_5_omni_thinker": _MROPE | {"vision_start_token_id": 400},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 400},
    "qwen4_exp": _in("text_config", _INDEXER),
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"lru_width": 64},
    "reformer": {"axial_pos_embds_dim": [32, 32]},
    "step3p7": {"text_config.sliding_window": 16},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    "zamba2": {"attention_hidden_size": 128, "attention_head_dim": 32, "mamba_headdim": 16, "chunk_size": 16},
    "zaya": {"num_experts_per_tok": 1},
}
"""What shrinking cannot tell, and what a default config leaves out."""


def _shrunk(config):
    """The numbers of layers stay, since many settings name single layers."""
    small = {}
    for key, value in config.items():
        size = next((size for pattern, size in reversed(_SIZES.items()) if re.fullmatch(pattern, str(key))), None)
        if isinstance(value, dict):
            value = _shrunk(value)
        elif size is not None and type(value) is int and (value > 0 or "token" in key):
            value = size
        elif key == "eos_token_id" and value:
            value = 2
        elif size and isinstance(value, list) and all(type(each) is int for each in value):
            value = [size] * len(value)
        elif key == "mrope_section":
            value = [2, 3, 3] if len(value) == 3 else [2] * 4
        small[key] = value
    if "qk_rope_head_dim" in small:
        small |= {key: size for key, size in (("head_dim", 8), ("qk_head_dim", 16)) if key in small}
    return small


def _updated(config, changes):
    for path, value in changes.items():
        *parents, key = path.split(".")
        part = config
        for parent in parents:
            part = part[parent]
        if key == "num_hidden_layers":
            part |= {k: v[:value] for k, v in part.items() if isinstance(v, list) and len(v) == part[key]}
        part[key] = copy.deepcopy(value)
    return config


def tiny_architecture(model_type, **changes):
    """Raises whatever its config or its model does."""
    kind, auto = (
        CONFIG_MAPPING[model_type],
        AutoModelForImageTextToText if model_type in WRAPPERS else AutoModelForCausalLM,
    )
    values = _updated(_shrunk(kind().to_dict()), OWN.get(model_type, {}) | changes)
    if not kind.sub_configs:  # encoders, and encoder-decoders, in the causal form that transformers lists
        values |= {key: True for key in ("is_decoder", "causal") if values.get(key) is False}
    with torch.device("meta"):
        size = sum(weight.numel() for weight in auto.from_config(kind.from_dict(copy.deepcopy(values))).parameters())
    if size > _MOST_PARAMETERS:
        raise ValueError(f"it still has {size:,} parameters")
    torch.manual_seed(0)
    return auto.from_config(kind.from_dict(values), dtype=torch.float32).eval()
