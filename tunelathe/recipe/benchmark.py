"""The recipe's `benchmark` block."""

from pathlib import PurePosixPath
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field, ValidationInfo

from tunelathe.recipe.base import Count, Labels, ModelOrEndpoint, Settings, as_list, resolve_location

JUDGE = "judge"
FEWEST_OUTPUT_TOKENS = 8  # one-word answers leave too few gaps between tokens to time


def metric_file(metric: str) -> str | None:
    """The file of a metric that is written FILE.py:FUNCTION."""
    file = metric.rpartition(":")[0]
    return file if file.endswith(".py") else None


def metric_name(metric: str) -> str:
    """What a metric's scores are filed under. It leaves out a file's folder, which differs between machines."""
    return PurePosixPath(metric).name if metric_file(metric) else metric


def _resolve_file(metric: str, info: ValidationInfo) -> str:
    if metric.endswith(".py"):
        raise ValueError(f"name the function too, as in {metric}:score.")
    return resolve_location(metric, info) if metric_file(metric) else metric


Metric = Annotated[str, Field(min_length=1), AfterValidator(_resolve_file)]


class Judge(ModelOrEndpoint):
    """The model that grades replies for the metric `judge`."""

    rubric: str = Field("Does the reply agree with the reference answer?", min_length=1)
    """What a good reply is."""
    max_new_tokens: Count | None = None
    """Where a verdict is cut off. The default is 256, and an endpoint that needs more room is given it."""


class Benchmark(Settings):
    metrics: Annotated[list[Metric], BeforeValidator(as_list)] = Field(["exact_match"], min_length=1)
    """How replies are scored: `exact_match`, `chrf`, `final_number`, `valid_json`, `json_fields`, `tool_call`,
    `macro_f1`, `judge`, FILE.py:FUNCTION, or a plug-in's name."""
    judge: Judge | None = None
    score_base: bool = True
    """Whether the base model is scored too."""
    concurrency: Annotated[list[Count], BeforeValidator(as_list)] = [1, 8]
    """Speed is measured with this many requests at once; [] measures none."""
    max_new_tokens: Count | None = None
    """Where a scored reply is cut off. The default leaves room for the longest held-out answer and half again."""
    prompt_tokens: Count | None = None
    """The length of each timed prompt. The default is the lengths of the held-out prompts."""
    output_tokens: Count | None = None
    """The length of each timed reply. The default is the mean of the held-out answers, and at least 8."""
    labels: Labels | None = None
    """What the pools that measure must have. By default, models are scored where they were trained or built."""
