"""What llama.cpp can compute rightly: its model families, their contexts, and the size of each quantization."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from tunelathe.models.portable import context_of, rope_of, short_context_of, window_of
from tunelathe.models.skeleton.model import Weight

USUAL_CONTEXT = 8192
_GELU = ("gelu_pytorch_tanh", "gelu_new", "gelu")
_SILU = {"hidden_act": ("silu", "swish")}
_UNBIASED = {"attention_bias": (False,)}
_GEMMA = {"hidden_act": _GELU, "hidden_activation": _GELU, "use_bidirectional_attention": (False,)} | _UNBIASED
_TIED = {"tie_word_embeddings": (True,)}


@dataclass(frozen=True)
class Family:
    name: str
    """llama.cpp's name for the architecture."""
    fixed: Mapping[str, tuple[Any, ...]] = field(default_factory=dict)
    """Settings that llama.cpp does not read, with the values that it assumes."""
    scalings: tuple[str, ...] = ("linear", "yarn")
    window_period: int | None = None
    """Every layer has a sliding window but the last of each period. None where llama.cpp applies no window."""
    layers_of_27b: int | None = None
    """llama.cpp tells by their number that a Gemma scales its queries by another rule."""


_LLAMA = Family("llama", _SILU, ("linear", "yarn", "llama3"))
FAMILIES = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": Family("qwen2", _SILU),
    "Qwen3ForCausalLM": Family("qwen3", _SILU | _UNBIASED),
    "GemmaForCausalLM": Family("gemma", _GEMMA | _TIED, ()),
    "Gemma2ForCausalLM": Family("gemma2", _GEMMA | _TIED, (), 2, 46),
    "Gemma3ForCausalLM": Family("gemma3", _GEMMA | {"sliding_window_pattern": (6,)}, ("linear",), 6, 62),
    "Phi3ForCausalLM": Family("phi3", _SILU, ("longrope",)),
    "FalconForCausalLM": Family(
        "falcon", {"alibi": (False,), "parallel_attn": (True,), "bias": (False,), "activation": _GELU}, ()
    ),
    "GPT2LMHeadModel": Family(
        "gpt2",
        {"activation_function": _GELU, "scale_attn_weights": (True,), "scale_attn_by_inverse_layer_idx": (False,)},
        (),
    ),
}
_YARN_DEFAULTS = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "attention_factor": None, "mscale": None}


def family_problems(architecture: str, config: Mapping[str, Any]) -> list[str]:
    family = FAMILIES.get(architecture)
    if family is None:
        names = ", ".join(name.removesuffix("ForCausalLM").removesuffix("LMHeadModel") for name in FAMILIES)
        return [f"GGUF cannot be written for {architecture}, only for {names}. Choose another backend."]
    odd = [f"{key}: {config[key]}" for key, known in family.fixed.items() if config.get(key) not in (None, *known)]
    rope = rope_of(config)
    if rope["rope_type"] not in ("default", *family.scalings):
        odd.append(f"RoPE scaling of type {rope['rope_type']}")
    elif rope["rope_type"] == "yarn":
        odd += [f"{key}: {rope[key]}" for key, usual in _YARN_DEFAULTS.items() if rope.get(key) not in (None, usual)]
    if period := family.window_period:
        windowed = [kind == "sliding_attention" for kind in config.get("layer_types") or []]
        if windowed != [(layer + 1) % period > 0 for layer in range(len(windowed))]:
            odd.append("this order of layer_types")
        if family.name == "gemma2" and not keeps_window(family, config):
            odd.append("only one layer")
        if family.name == "gemma2" and query_factor(family, config) != 1:
            odd.append(f"query_pre_attn_scalar: {config.get('query_pre_attn_scalar', 256)}")
    return [f"llama.cpp would not compute {architecture} rightly with {what}. Choose another backend." for what in odd]


def keeps_window(family: Family, config: Mapping[str, Any]) -> bool:
    """Whether llama.cpp can apply a model's sliding window. It crashes if no layer sees the whole context."""
    period = family.window_period
    return period is not None and config.get("num_hidden_layers", period) >= period


def query_factor(family: Family, config: Mapping[str, Any]) -> float:
    """How much larger a Gemma's attention scores are than llama.cpp makes them."""
    by_width = config.get("num_hidden_layers") == family.layers_of_27b
    assumed = config["hidden_size"] // config["num_attention_heads"] if by_width else config.get("head_dim", 256)
    return math.sqrt(assumed / config.get("query_pre_attn_scalar", 256))


def context_lengths(config: Mapping[str, Any]) -> tuple[int, int]:
    """The longest context in which llama.cpp agrees with transformers, and the one to serve with."""
    longest = min(context_of(config), context_limit(config) or context_of(config))
    return longest, min(longest, USUAL_CONTEXT)


def context_limit(config: Mapping[str, Any]) -> int | None:
    """The longest context in which llama.cpp is right.

    llama.cpp has no sliding window for some families, and picks LongRoPE's factors by the size of the context.
    """
    window = None if keeps_window(FAMILIES[config["architectures"][0]], config) else window_of(config)
    return min(filter(None, [window, short_context_of(config)]), default=None)


_PLAIN_BITS = {"f16": 16.0, "bf16": 16.0, "q8_0": 8.5, "q4_0": 4.5}
# Average bits of llama-quantize's mixes: in blocks of 256, and in the types that it falls back to for other widths.
_K_BITS = {
    "q2_k": (2.9, 4.5),
    "q3_k_s": (3.44, 4.5),
    "q3_k_m": (3.85, 4.9),
    "q3_k_l": (4.2, 5.1),
    "q4_k_s": (4.55, 5.55),
    "q4_k_m": (4.8, 5.8),
    "q5_k_s": (5.5, 6.0),
    "q5_k_m": (5.65, 6.25),
    "q6_k": (6.56, 8.5),
}


def estimate_bytes(quantization: str, weights: list[Weight]) -> float:
    gives_logits = "head" if any(weight.role == "head" for weight in weights) else "embedding"

    def bits(weight: Weight) -> float:
        if weight.role == "other":
            return 32
        if quantization in _K_BITS:
            return _K_BITS["q6_k" if weight.role == gives_logits else quantization][weight.shape[-1] % 256 > 0]
        return _PLAIN_BITS["q8_0" if quantization == "q4_0" and weight.role != "linear" else quantization]

    return sum(weight.elements * bits(weight) for weight in weights) / 8
