"""The steps that measure models and engines."""

from tunelathe.recipe.base import Settings
from tunelathe.recipe.benchmark import Metric
from tunelathe.recipe.engines import Engine
from tunelathe.work.engines import EngineWork


class Scoring(Settings):
    metrics: list[Metric]
    max_new_tokens: int | None


class Quality(EngineWork):
    stage = "benchmark"
    function = "tunelathe.evaluate.quality:measure_quality"
    version = 4

    engine: Engine | None
    """None scores a Hugging Face folder with torch."""
    benchmark: Scoring
    retokenize: bool = False
    """Whether the rows were tokenized for another model, so that the prompts must be made again."""


class Fidelity(EngineWork):
    stage = "benchmark"
    function = "tunelathe.evaluate.fidelity:measure_fidelity"
    version = 2

    engine: Engine


class Load(Settings):
    concurrency: list[int]
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class Speed(EngineWork):
    stage = "benchmark"
    function = "tunelathe.evaluate.speed:measure_speed"
    alone = True
    version = 4

    engine: Engine | None
    benchmark: Load
    hardware: str
