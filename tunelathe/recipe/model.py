"""The recipe as a whole, and its `model` block."""

from pathlib import Path
from typing import Any, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from tunelathe.recipe.base import Labels, Name, Settings
from tunelathe.recipe.benchmark import Benchmark
from tunelathe.recipe.data import Data
from tunelathe.recipe.engines import Engine
from tunelathe.recipe.train import Train

RESERVED_STEP_NAMES = frozenset({"data", "base", "tokens", "adapter", "model", "tuned"})


class Model(Settings):
    source: str = Field(min_length=1)
    """A Hugging Face Hub id, a folder, or an s3:// folder."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    chat_template: str | None = None
    """Jinja text to use instead of the model's own template. It ships with the tuned model."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value

    @field_validator("source")
    @classmethod
    def _resolve_folder(cls, source: str, info: ValidationInfo) -> str:
        """`a/b` is a folder when there is one, and a Hub id otherwise."""
        folder: Path | None = info.context
        if folder is None or "://" in source:
            return source
        path = folder / Path(source).expanduser()
        return str(path) if source.startswith((".", "~")) or path.exists() else source


class Convert(Settings):
    labels: Labels = []
    """What the pool that merges the tuned weights must have."""


class Recipe(Settings):
    name: Name = "model"
    """What the runs of this recipe are listed under."""
    model: Model
    data: Data
    train: Train = Train()
    convert: Convert = Convert()
    engines: list[Engine] | None = None
    """The default is ONNX int8 where that can be built; [] builds none."""
    benchmark: Benchmark = Benchmark()

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.train.objective == "rm":
            if self.engines:
                raise ValueError("engines: a reward model scores text and cannot generate it. Leave `engines` out.")
            object.__setattr__(self, "engines", [])
        if self.train.evaluates and not (self.data.eval or self.data.holdout):
            raise ValueError("train: evaluating takes held-out rows. Set data.eval, or raise data.holdout above 0.")
        return self

    @model_validator(mode="after")
    def _check_engine_names(self) -> Self:
        titles = [engine.title for engine in self.engines or []]
        for title in titles:
            if title in RESERVED_STEP_NAMES:
                raise ValueError(f"engines: '{title}' is the name of a step. Give the engine another `name`.")
            if titles.count(title) > 1:
                raise ValueError(f"engines: two are called '{title}'. Give one a `name` of its own.")
        return self
