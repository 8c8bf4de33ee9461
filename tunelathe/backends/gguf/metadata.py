"""Writes a model's sizes and RoPE settings into a GGUF file."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import gguf
import numpy as np

from tunelathe.backends.gguf.families import Family, context_lengths, keeps_window
from tunelathe.models.portable import local_rope_base, rope_of


@dataclass(frozen=True)
class Sizes:
    layers: int
    width: int
    inner: int
    heads: int
    kv_heads: int
    head: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Self:
        def first(*keys: str) -> Any:
            return next((config[key] for key in keys if config.get(key)), None)

        width, heads = first("hidden_size", "n_embd"), first("num_attention_heads", "n_head")
        kv_heads = heads if config["model_type"] == "gpt2" else first("num_key_value_heads") or heads
        if config["model_type"] == "falcon":
            kv_heads = config["num_kv_heads"] if config["new_decoder_architecture"] else heads
            kv_heads = 1 if config["multi_query"] and not config["new_decoder_architecture"] else kv_heads
        inner = first("ffn_hidden_size", "n_inner") if config["model_type"] in ("falcon", "gpt2") else None
        inner = inner or (4 * width if config["model_type"] == "gpt2" else config["intermediate_size"])
        return cls(
            first("num_hidden_layers", "n_layer"), width, inner, heads, kv_heads, first("head_dim") or width // heads
        )


def add_metadata(writer: gguf.GGUFWriter, family: Family, config: Mapping[str, Any]) -> dict[str, Any]:
    """Write a model's settings. Returns the tensors that stand for RoPE scaling, by name."""
    sizes = Sizes.of(config)
    writer.add_context_length(context_lengths(config)[0])
    writer.add_block_count(sizes.layers)
    writer.add_embedding_length(sizes.width)
    writer.add_feed_forward_length(sizes.inner)
    writer.add_head_count(sizes.heads)
    writer.add_head_count_kv(sizes.kv_heads)
    writer.add_key_length(sizes.head)
    writer.add_value_length(sizes.head)
    if "rms_norm_eps" in config:
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    else:
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    if family.window_period:
        _add_gemma_settings(writer, family, config)
        if not keeps_window(family, config):  # every layer is a local one, and the context ends at its window
            config = {**config, "rope_parameters": {"rope_theta": local_rope_base(config)}, "rope_scaling": None}
    return {} if family.name == "gpt2" else _add_rope(writer, config, sizes.head)


def _add_gemma_settings(writer: gguf.GGUFWriter, family: Family, config: Mapping[str, Any]) -> None:
    if keeps_window(family, config):
        writer.add_sliding_window(config["sliding_window"])
    writer.add_rope_freq_base_swa(local_rope_base(config) or rope_of(config)["rope_theta"])
    # Gemma 2 is always capped, at a default unless the file says otherwise. A cap this high changes nothing.
    uncapped = 1e4 if family.name == "gemma2" else None
    if family.name == "gemma2":
        writer.add_attn_logit_softcapping(config["attn_logit_softcapping"] or 1e4)
    if cap := config["final_logit_softcapping"] or uncapped:
        writer.add_final_logit_softcapping(cap)


def _add_rope(writer: gguf.GGUFWriter, config: Mapping[str, Any], head: int) -> dict[str, Any]:
    rope = rope_of(config)
    dimensions = int(head * rope.get("partial_rotary_factor", 1)) if config["model_type"] == "phi3" else head
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(dimensions)
    original = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    match rope["rope_type"]:
        case "linear" | "yarn" as kind:
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
            writer.add_rope_scaling_orig_ctx_len(original)
        case "llama3":
            return {"rope_freqs.weight": _llama3_divisors(rope, dimensions)}
        case "longrope":
            stretch = rope.get("factor") or config["max_position_embeddings"] / original
            usual = math.sqrt(1 + math.log(stretch) / math.log(original)) if stretch > 1 else 1.0
            writer.add_rope_scaling_orig_ctx_len(original)
            writer.add_rope_scaling_attn_factors(rope.get("attention_factor") or usual)
            return {f"rope_factors_{span}.weight": np.array(rope[f"{span}_factor"]) for span in ("long", "short")}
    return {}


def _llama3_divisors(rope: Mapping[str, Any], dimensions: int) -> Any:
    """Llama 3's RoPE scaling, as a divisor for each frequency.

    Slow rotations are stretched by the whole factor, fast ones not at all, and those between by a blend.
    """
    frequencies = rope["rope_theta"] ** -(np.arange(0, dimensions, 2) / dimensions)
    turns = rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.clip((turns - rope["low_freq_factor"]) / (rope["high_freq_factor"] - rope["low_freq_factor"]), 0, 1)
    return 1 / ((1 - kept) / rope["factor"] + kept)
