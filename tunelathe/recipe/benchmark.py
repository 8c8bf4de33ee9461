"""The recipe's `benchmark` block."""

from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from tunelathe.recipe.base import Count, Labels, Settings, as_list

Metric = Literal["exact_match", "chrf", "final_number", "valid_json", "json_fields", "tool_call"]


class Benchmark(Settings):
    metrics: Annotated[list[Metric], BeforeValidator(as_list)] = Field(["exact_match"], min_length=1)
    """How replies are scored against the held-out answers."""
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
