"""The options of a request that `trtllm-serve` accepts, and then ignores, misreads or fails on."""

import json
import re
from typing import Any

from tunelathe.backends.tensorrt_llm.rules import generation
from tunelathe.data.constraint import Constraint
from tunelathe.inference.sampling import Sampling

_NEW_TO_PYTORCH = ("frequency_penalty", "min_p", "presence_penalty", "repetition_penalty")
"""With the seed, what the PyTorch runtime's sampler gained late in 1.3's release candidates."""


def refusals(sampling: Sampling, runtime: str | None, version: str) -> dict[str, str]:
    """The options that must not reach the server, each with why."""
    found: dict[str, str] = {}
    if runtime == "pytorch" and not _has_whole_sampler(version):
        ignored = [name for name in _NEW_TO_PYTORCH if name in sampling.extra]
        if sampling.temperature and sampling.seed is not None:  # a greedy reply repeats without one
            ignored.append("seed")
        why = f"The PyTorch runtime of TensorRT-LLM {version} would ignore it, unlike 1.3.0 or `runtime: engine`."
        found |= dict.fromkeys(ignored, why)
    return found


def format_of(constraint: Constraint | None) -> dict[str, Any]:
    """A constraint as a request's option. 1.2 would take OpenAI's wrapper around a schema for the schema."""
    if constraint is None:
        return {}
    if constraint.json_schema:
        return {"response_format": {"type": "json", "schema": json.loads(constraint.json_schema)}}
    return {"response_format": {"type": "ebnf", "ebnf": constraint.grammar}}


def _has_whole_sampler(version: str) -> bool:
    is_before_release = re.match(r"1\.3\.0\.?(a|b|rc|dev)", version) is not None
    return generation(version) >= (1, 3) and not is_before_release
