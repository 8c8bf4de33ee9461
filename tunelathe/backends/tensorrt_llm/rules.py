"""Which settings work on which runtime, GPU and model. Everything here is known before training."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tunelathe.backends.protocol import ModelFacts
from tunelathe.models.portable import context_of, dtype_of, text_config
from tunelathe.recipe.engines import TensorRtLlm

NO_ENGINES = "TensorRT-LLM 1.3 removed the TensorRT backend and trtllm-build; only 1.2 builds engines."


@dataclass(frozen=True)
class Target:
    version: str
    builds: bool
    """Whether it has trtllm-build."""
    gpu: str
    capability: float | None
    """None for a GPU that we do not know."""
    gpu_count: int | None = None

    @property
    def builds_integers(self) -> bool:
        """Whether trtllm-build takes integer weights or an int8 KV cache for this GPU: not for the B200's family."""
        return self.capability is None or not 10 <= self.capability < 12


ANY_TARGET = Target("1.2", True, "", None)


@dataclass(frozen=True)
class Mode:
    algorithm: str | None
    """TensorRT-LLM's name for it."""
    calibrated: bool = True
    modelopt: str | None = None
    """ModelOpt's configuration, for the modes that the PyTorch runtime loads."""
    capability: float = 8.0
    grouped: bool = False
    is_integer: bool = True

    @property
    def is_on_pytorch(self) -> bool:
        return self.algorithm is None or self.modelopt is not None


MODES = {
    "none": Mode(None, calibrated=False, is_integer=False),
    "w8a16": Mode("W8A16", calibrated=False),
    "w4a16": Mode("W4A16", calibrated=False),
    "w4a16_awq": Mode("W4A16_AWQ", modelopt="INT4_AWQ_CFG", grouped=True),
    "w4a8_awq": Mode("W4A8_AWQ", modelopt="W4A8_AWQ_BETA_CFG", capability=8.9, grouped=True),
    "w4a16_gptq": Mode("W4A16_GPTQ", grouped=True),
    "fp8": Mode("FP8", modelopt="FP8_DEFAULT_CFG", capability=8.9, is_integer=False),
    "int8": Mode("W8A8_SQ_PER_CHANNEL"),  # its own INT8 is a type of KV cache
    "nvfp4": Mode("NVFP4", modelopt="NVFP4_DEFAULT_CFG", capability=10.0, is_integer=False),
}
KV_CACHES = {"float16": None, "float8": "FP8", "int8": "INT8"}

_GPTQ = ("Llama", "Mistral", "Qwen2", "Qwen3")  # Mistral is built as a Llama
_ARCHITECTURES = {
    "pytorch": (*_GPTQ, "Mixtral", "Gemma3", "Phi3"),
    "engine": (*_GPTQ, "Mixtral", "Gemma", "Gemma2", "Gemma3", "Phi", "Phi3", "Falcon", "GPTJ", "GPT2"),
}
_NO_INT8_CACHE = ("Phi", "Phi3", "Falcon", "GPTJ")
_NVFP4_BLOCK = 16
_USUAL_SEQUENCE, _USUAL_BATCH_TOKENS = 4096, 8192


def generation(version: str) -> tuple[int, ...]:
    return tuple(int(number) for number in re.findall(r"\d+", version)[:2])


def settle(engine: TensorRtLlm, model: ModelFacts, target: Target) -> TensorRtLlm:
    """Fill in every default, so that keys and later steps see values."""
    wanted = max(_USUAL_SEQUENCE, 2 * model.max_length)
    sequence = engine.max_seq_len or min(wanted, context_of(model.config) or wanted)
    values: dict[str, Any] = {
        "runtime": engine.runtime or _default_runtime(engine, model, target),
        "max_seq_len": sequence,
        "max_num_tokens": engine.max_num_tokens or max(_USUAL_BATCH_TOKENS, sequence, engine.max_batch_size),
    }
    if engine.dtype == "auto":
        values["dtype"] = "bfloat16" if dtype_of(model.config) == "bfloat16" else "float16"
    if MODES[engine.quantization].grouped and not engine.group_size:
        is_narrow = any(width % 128 for width in _input_widths(engine, model))
        values["group_size"] = 64 if is_narrow and engine.quantization != "w4a8_awq" else 128
    return engine.model_copy(update=values)


def _default_runtime(engine: TensorRtLlm, model: ModelFacts, target: Target) -> str:
    """PyTorch, which is NVIDIA's own default and the only runtime after 1.2, unless only an engine might do."""
    has_model = _family(model) in _ARCHITECTURES["pytorch"]
    has_mode = MODES[engine.quantization].is_on_pytorch and engine.kv_cache != "int8"
    return "pytorch" if (has_model and has_mode) or not target.builds else "engine"


def reuses_blocks(config: Mapping[str, Any]) -> bool:
    """Whether a server may reuse the cache of a shared prefix. NVIDIA switches that off for Gemma 3's windows."""
    return not str(text_config(config).get("model_type")).startswith("gemma3")


def problems(engine: TensorRtLlm, model: ModelFacts, target: Target) -> list[str]:
    """Why an engine, with its defaults filled in, cannot be built."""
    return [
        *toolchain_problems(engine, target),
        *_runtime_problems(engine, target),
        *(_architecture_problems(engine, model) or _shape_problems(engine, model)),
    ]


def toolchain_problems(engine: TensorRtLlm, target: Target) -> list[str]:
    found, mode = [], MODES[engine.quantization]
    if generation(target.version) < (1, 2):
        found.append(f"TensorRT-LLM {target.version} is too old. Install 1.2 or later.")
    elif engine.runtime == "engine" and not target.builds:
        found.append(f"`runtime: engine` cannot be had with {target.version}. {NO_ENGINES} Use `runtime: pytorch`.")
    if (capability := target.capability) is not None:
        what = "TensorRT-LLM" if mode.capability == MODES["none"].capability else engine.quantization
        needs: dict[str, float] = {what: mode.capability}
        if engine.runtime == "engine" and engine.kv_cache == "float8":
            needs["An engine's float8 KV cache"] = MODES["fp8"].capability
        found += [
            f"{what} needs compute capability {least}, and the {target.gpu} has {capability}. "
            "Choose another setting, or a newer GPU."
            for what, least in needs.items()
            if capability < least
        ]
        if mode.grouped and capability >= 12:
            found.append(f"TensorRT-LLM has no AWQ or GPTQ for the {target.gpu}. Choose fp8 or nvfp4.")
    if engine.runtime == "engine" and not target.builds_integers:
        found += _integer_problems(engine, target)
    ranks = engine.tensor_parallel * engine.pipeline_parallel
    if target.gpu_count is not None and ranks > target.gpu_count:
        found.append(f"Its parallelism needs {ranks} GPUs, and this machine has {target.gpu_count}. Lower it.")
    return found


def _integer_problems(engine: TensorRtLlm, target: Target) -> list[str]:
    """What trtllm-build refuses on a GPU for which it builds no integers."""
    found = []
    mode = MODES[engine.quantization]
    if mode.is_integer:
        other = ", or `runtime: pytorch`" if mode.is_on_pytorch else ""
        found.append(
            f"The engine runtime has no {engine.quantization} for the {target.gpu}. Choose fp8 or nvfp4{other}."
        )
    if engine.kv_cache == "int8":
        found.append(f"The engine runtime has no int8 KV cache for the {target.gpu}. Choose float8 or float16.")
    return found


def _runtime_problems(engine: TensorRtLlm, target: Target) -> list[str]:
    found, name, mode = [], engine.quantization, MODES[engine.quantization]
    if engine.runtime == "pytorch":
        or_engine = ", or `runtime: engine` on 1.2" if target.builds_integers else ""  # all that it lacks are integers
        if not mode.is_on_pytorch:
            lacks = "is not known to load" if name == "w8a16" else "has no"
            usable = ", ".join(each for each, other in MODES.items() if other.modelopt)
            found.append(f"The PyTorch runtime {lacks} {name}. Choose from {usable}{or_engine}.")
        if engine.kv_cache == "int8":
            found.append(f"The PyTorch runtime has no int8 KV cache. Choose float8{or_engine}.")
    elif engine.kv_cache != "float16" and name == "w4a16_gptq":
        found.append("GPTQ weights are imported, so no KV cache can be calibrated with them. Use `kv_cache: float16`.")
    elif engine.kv_cache == "float8" and name in ("w8a16", "w4a16"):
        found.append(f"TensorRT-LLM cannot pair {name} with a float8 KV cache. Choose int8 or float16 for kv_cache.")
    if name == "w4a8_awq" and engine.group_size == 64:
        found.append("TensorRT-LLM has w4a8_awq only in groups of 128. Remove group_size, or choose w4a16_awq.")
    if engine.group_size and not mode.grouped:
        found.append(f"group_size is for AWQ and GPTQ, and means nothing with quantization {name}. Remove it.")
    if (engine.max_num_tokens or 0) < engine.max_batch_size:
        found.append("max_num_tokens must leave a token for each request. Raise it, or lower max_batch_size.")
    return found


def _architecture_problems(engine: TensorRtLlm, model: ModelFacts) -> list[str]:
    family = _family(model)
    known = _ARCHITECTURES[engine.runtime or "engine"]
    if family not in known:
        remedy = "Use `runtime: engine` on 1.2." if family in _ARCHITECTURES["engine"] else "Choose another backend."
        return [f"The {engine.runtime} runtime cannot run {model.architecture}, only {', '.join(known)}. {remedy}"]
    if engine.quantization == "w4a16_gptq" and family not in _GPTQ:
        return [f"GPTQ is only for {', '.join(_GPTQ)}, not {model.architecture}. Choose w4a16_awq."]
    if engine.runtime != "engine":
        return []
    if family.startswith("Gemma") and engine.quantization == "nvfp4":
        return [f"The engine runtime has no nvfp4 for {model.architecture}. Choose fp8."]
    # Without a calibrated mode, the cache is left to each family's own code.
    lacks = ("float8", "int8") if family.startswith("Gemma") else ("int8",) if family in _NO_INT8_CACHE else ()
    if engine.kv_cache in lacks and not MODES[engine.quantization].calibrated:
        return [
            f"TensorRT-LLM cannot pair `quantization: {engine.quantization}` with `kv_cache: {engine.kv_cache}` for "
            f"{model.architecture}. Use `kv_cache: float16`, or a calibrated quantization such as w4a16_awq."
        ]
    return []


def _shape_problems(engine: TensorRtLlm, model: ModelFacts) -> list[str]:
    found, split = [], engine.tensor_parallel
    heads, layers = _size(model, "num_attention_heads", "n_head"), _size(model, "num_hidden_layers", "n_layer")
    kv_heads = _size(model, "num_key_value_heads", "num_kv_heads") or heads
    if model.config.get("multi_query") and not model.config.get("new_decoder_architecture"):  # Falcon-7B
        kv_heads = 1
    if heads % split or (kv_heads % split and split % kv_heads):
        found.append(
            f"tensor_parallel {split} cannot split {heads} attention heads with {kv_heads} KV heads. Choose another."
        )
    elif group := engine.group_size or (_NVFP4_BLOCK if engine.quantization == "nvfp4" else None):
        widths = _input_widths(engine, model)
        if odd := [width for width in widths if width % group]:
            fits_64 = not any(width % 64 for width in widths)
            smaller = "Choose w4a16_awq." if engine.quantization == "w4a8_awq" else "Use `group_size: 64`."
            remedy = smaller if fits_64 else "Choose another quantization, or less tensor_parallel."
            found.append(f"A group size of {group} does not divide a layer's {odd[0]} inputs on each GPU. {remedy}")
    if layers and engine.pipeline_parallel > layers:
        found.append(
            f"pipeline_parallel {engine.pipeline_parallel} is more than the model's {layers} layers. Lower it."
        )
    if (context := context_of(model.config)) and (engine.max_seq_len or 0) > context:
        found.append(f"max_seq_len {engine.max_seq_len} is beyond the model's {context} positions. Lower it.")
    return found


def _input_widths(engine: TensorRtLlm, model: ModelFacts) -> list[int]:
    """The widths that a quantization's groups must divide.

    Tensor parallelism splits the inputs of the attention's and the MLP's last layers.
    """
    width = _size(model, "hidden_size", "n_embd")
    attention = _size(model, "head_dim") * _size(model, "num_attention_heads") or width
    inner = _size(model, "intermediate_size", "ffn_hidden_size", "n_inner") or 4 * width
    return [width, attention // engine.tensor_parallel, inner // engine.tensor_parallel]


def _family(model: ModelFacts) -> str:
    return model.architecture.removesuffix("ForCausalLM").removesuffix("LMHeadModel")


def _size(model: ModelFacts, *keys: str) -> int:
    return next((int(model.config[key]) for key in keys if model.config.get(key)), 0)
