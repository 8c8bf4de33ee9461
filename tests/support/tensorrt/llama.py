"""A Llama in NumPy, which starts in a moment. Like TensorRT-LLM, it reads only transformers 4's `rope_theta`."""

import numpy as np
import safetensors


def _values(tensor):
    data, kind = tensor["data"], tensor["dtype"]
    if kind == "F8_E4M3":
        bits = np.frombuffer(data, np.uint8).astype(int)
        exponent, fraction = bits >> 3 & 15, (bits & 7) / 8
        values = np.where(bits >> 7, -1, 1) * (fraction + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - 7)
    elif kind == "BF16":
        values = (np.frombuffer(data, np.uint16).astype(np.uint32) << 16).view(np.float32)
    else:
        values = np.frombuffer(data, {"F16": np.float16, "F32": np.float32}[kind])
    return values.astype(np.float32).reshape(tensor["shape"])


class Llama:
    def __init__(self, config, weights):
        self.config = config
        self.tensors = {name: _values(tensor) for name, tensor in safetensors.deserialize(weights.read_bytes())}

    def next_token(self, ids):
        state, heads = self.tensors["model.embed_tokens.weight"][ids], self.config["num_attention_heads"]
        width = state.shape[1] // heads
        angles = np.outer(range(len(ids)), self.config.get("rope_theta", 10000) ** -(np.arange(0, width, 2) / width))
        cos, sin = np.tile(np.cos(angles), 2), np.tile(np.sin(angles), 2)
        for layer in (f"model.layers.{number}" for number in range(self.config["num_hidden_layers"])):
            normed = self._norm(state, f"{layer}.input_layernorm")
            parts = (self._linear(normed, f"{layer}.self_attn.{name}_proj") for name in "qkv")
            parts = (part.reshape(len(ids), -1, width).swapaxes(0, 1) for part in parts)
            query, key, value = (part.repeat(heads // len(part), 0) for part in parts)
            query, key = (
                x * cos + np.roll(x, width // 2, -1) * np.repeat([-1, 1], width // 2) * sin for x in (query, key)
            )
            scores = np.where(np.tri(len(ids)), query @ key.swapaxes(1, 2) / width**0.5, -np.inf)
            scores = np.exp(scores - scores.max(-1, keepdims=True))
            mixed = (scores / scores.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(len(ids), -1)
            state = state + self._linear(mixed, f"{layer}.self_attn.o_proj")
            normed = self._norm(state, f"{layer}.post_attention_layernorm")
            gate, up = (self._linear(normed, f"{layer}.mlp.{name}_proj") for name in ("gate", "up"))
            state = state + self._linear(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down_proj")
        return int(self._linear(self._norm(state[-1], "model.norm"), "lm_head").argmax())

    def _linear(self, state, name):
        return state @ self.tensors[f"{name}.weight"].T * self.tensors.get(f"{name}.weight_scale", 1)

    def _norm(self, state, name):
        return state / np.sqrt((state**2).mean(-1, keepdims=True) + 1e-6) * self.tensors[f"{name}.weight"]
