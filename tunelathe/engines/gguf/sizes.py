"""Estimates a GGUF file's size from its tensors' shapes."""

from tunelathe.models.sizes import Weight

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
