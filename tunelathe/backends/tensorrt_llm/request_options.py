"""The options of a request that `trtllm-serve` accepts, and then ignores, misreads or fails on."""

import json
import re
from collections.abc import Mapping
from typing import Any

from tunelathe.backends.tensorrt_llm.rules import generation
from tunelathe.data.constraint import Constraint
from tunelathe.inference.sampling import Sampling

_NEW_TO_PYTORCH = ("frequency_penalty", "min_p", "presence_penalty", "repetition_penalty")
"""With the seed, what the PyTorch runtime's sampler gained late in 1.3's release candidates."""


def refusals(sampling: Sampling, runtime: str | None, version: str) -> dict[str, str]:
    """The options that must not reach the server, each with why."""
    found = {}
    if "logit_bias" in sampling.extra:
        # The bias is as long as the tokenizer's vocabulary without its added tokens, which is seldom the model's.
        found["logit_bias"] = "In TensorRT-LLM it can end every request that is being answered."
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


def respelt(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options with any JSON schema in the one spelling that every version enforces."""
    schema = _schema_in(options.get("response_format"))
    if schema is None:
        return dict(options)
    return {**options, "response_format": {"type": "json", "schema": schema}}


def _schema_in(response_format: Any) -> dict[str, Any] | None:
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:  # 1.2 takes the wrapper for the schema
            return schema
        case {"type": "json_object", "schema": dict(schema)}:  # llama-server's spelling, whose schema it passes over
            return schema
    return None


def _has_whole_sampler(version: str) -> bool:
    is_before_release = re.match(r"1\.3\.0\.?(a|b|rc|dev)", version) is not None
    return generation(version) >= (1, 3) and not is_before_release
