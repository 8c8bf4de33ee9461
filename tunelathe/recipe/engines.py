"""The recipe's `engines` list: one type of settings for each backend."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Final, Literal

from pydantic import BeforeValidator, Field

from tunelathe.errors import suggestion
from tunelathe.recipe.base import Count, Labels, Name, Settings

AUTO: Final = "auto"

_AnyCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
_NullIsNone = BeforeValidator(lambda value: "none" if value is None else value)

GgufType = Literal["f16", "bf16", "q8_0", "q4_0"]
KQuant = Literal["q2_k", "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m", "q6_k"]
TensorRtMode = Literal["none", "w8a16", "w4a16", "w4a16_awq", "w4a8_awq", "w4a16_gptq", "fp8", "int8", "nvfp4"]


class EngineSettings(Settings):
    placement = frozenset({"name", "labels"})
    most_at_once: ClassVar[int] = 4096
    """The most requests that it can be timed with at once."""

    backend: str
    quantization: str
    name: Name | None = None
    """The default is BACKEND-QUANTIZATION."""
    labels: Labels = []
    """What the pool that converts, builds and benchmarks it must have."""

    @property
    def needed_labels(self) -> list[str]:
        return self.labels

    @property
    def title(self) -> str:
        return self.name or f"{self.backend}-{self.quantization}"


class Onnx(EngineSettings):
    backend: Literal["onnx"] = "onnx"
    quantization: Annotated[Literal["int8", "w8a8", "int4", "none"], _AnyCase, _NullIsNone] = "int8"
    """`w8a8` computes in 8 bits too, and is often the fastest. `none` keeps the weights in float32."""
    drafts: bool = True
    """Whether it guesses a reply's next tokens, to check several in one pass."""


class Gguf(EngineSettings):
    most_at_once = 256  # each takes a slot, and llama-server does not start with more

    backend: Literal["gguf"] = "gguf"
    quantization: Annotated[Literal[GgufType, KQuant], _AnyCase] = "q8_0"
    """The K-quants need llama.cpp's programs, and are calibrated on the training rows."""


class TensorRtLlm(EngineSettings):
    backend: Literal["tensorrt-llm"] = "tensorrt-llm"
    runtime: Annotated[Literal["engine", "pytorch"] | None, _AnyCase] = None
    """The default is `pytorch`, or on 1.2 `engine` for a model, quantization or KV cache that `pytorch` lacks."""
    quantization: Annotated[TensorRtMode, _AnyCase, _NullIsNone] = "none"
    dtype: Annotated[Literal["auto", "float16", "bfloat16"], _AnyCase] = "auto"
    """The type to compute in. `auto` is bfloat16 for a model that was published in it, and float16 otherwise."""
    kv_cache: Annotated[Literal["float16", "float8", "int8"], _AnyCase] = "float16"
    """`float16` leaves the cache in `dtype`."""
    group_size: Literal[64, 128] | None = None
    """For AWQ and GPTQ. The default is the larger one that fits the model."""
    calibration_rows: Count = 512
    """How many of the training rows calibrate the modes that need it."""
    tensor_parallel: Count = 1
    pipeline_parallel: Count = 1
    scheduling: Annotated[Literal["guaranteed_no_evict", "max_utilization", "static"], _AnyCase] = "guaranteed_no_evict"
    max_batch_size: Count = 64
    """The most requests in one batch."""
    max_num_tokens: Count | None = None
    """The most tokens in one batch, which also caps a prompt. The default is 8192, or `max_seq_len` if that is more."""
    max_seq_len: Count | None = None
    """Prompt plus reply. The default is 4096 or twice data.max_length, as far as the model reaches."""

    @property
    def needed_labels(self) -> list[str]:
        return list(dict.fromkeys([*self.labels, "tensorrt-llm"]))


ENGINE_TYPES: dict[str, type[Onnx | Gguf | TensorRtLlm]] = {"onnx": Onnx, "gguf": Gguf, "tensorrt-llm": TensorRtLlm}


def _by_backend(value: Any) -> Any:
    """Validate an engine by its backend's type.

    Choosing the type here keeps its name out of the path that an error gives.
    """
    if isinstance(value, EngineSettings):
        return value
    if not isinstance(value, Mapping):
        raise ValueError(f"must be a mapping such as {{backend: gguf, quantization: q8_0}}, not {value!r:.60}.")
    backend = str(value.get("backend", "onnx")).lower()
    if backend not in ENGINE_TYPES:
        raise ValueError(f"there is no backend '{backend}'. {suggestion(backend, ENGINE_TYPES)}")
    return ENGINE_TYPES[backend].model_validate({**value, "backend": backend})


AnyEngine = Annotated[Onnx | Gguf | TensorRtLlm, Field(discriminator="backend"), BeforeValidator(_by_backend)]
