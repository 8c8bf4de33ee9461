"""The recipe's `engines` list: one type of settings for each backend."""

from typing import Literal

from tunelathe.recipe.base import Labels, Name, Settings


class EngineSettings(Settings):
    placement = frozenset({"name", "labels"})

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
    quantization: Literal["int8"] = "int8"


Engine = Onnx
