"""Finds the loads in a recipe's `benchmark` that an engine could not be timed with."""

import os
from collections.abc import Mapping
from typing import Any

from tunelathe.backends.protocol import backend_of
from tunelathe.models.portable import context_of
from tunelathe.pipeline.pins import PlacedEngine
from tunelathe.recipe.benchmark import Benchmark

_LEAST_CACHE_BYTES = 2  # for each number, as float16
_FEWEST_OUTPUT_TOKENS = 8
_MOST_AT_ONCE = 4096


def load_problems(benchmark: Benchmark, placed: PlacedEngine, config: Mapping[str, Any], longest: int) -> list[str]:
    """Why an engine could not be timed as the recipe asks.

    `config` is the text model's, and `longest` the tokens in the longest row.
    """
    engine, backend, at_once = placed.engine, backend_of(placed.engine), max(benchmark.concurrency)
    problems = []
    limit = min(filter(None, [context_of(config), backend.longest_sequence(engine, config)[0]]), default=None)
    asked = (benchmark.prompt_tokens or 0) + (benchmark.output_tokens or _FEWEST_OUTPUT_TOKENS)
    if limit and asked > limit:
        problems.append(
            f"A timed prompt and its reply would take at least {asked:,} tokens, and {engine.title} has a context of "
            f"{limit:,}. Lower benchmark.prompt_tokens or benchmark.output_tokens."
        )
    if at_once > _MOST_AT_ONCE:
        problems.append(
            f"{engine.title} takes at most {_MOST_AT_ONCE:,} requests at once, not {at_once:,}. "
            "Lower benchmark.concurrency."
        )
    tokens = min(asked if benchmark.prompt_tokens else max(asked, longest), limit or 2**63)
    cached = tokens if backend.queues else at_once * tokens
    needed = cached * _cache_bytes_per_token(config)
    machine = placed.benchmark.machine
    room = machine.memory_gb and machine.memory_gb * 2**30 * (machine.gpus or 1)
    room = room if placed.benchmark.pool else os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if room and needed > room:
        problems.append(
            f"Timing {engine.title} on {cached:,} tokens at once needs at least {needed / 2**30:,.1f} GiB of cache, "
            f"and its machine has {room / 2**30:,.1f}. Lower benchmark.concurrency or benchmark.prompt_tokens."
        )
    return problems


def _cache_bytes_per_token(config: Mapping[str, Any]) -> int:
    """The size of one token's keys and values in the layers that see the whole context. 0 if it is not known."""
    layers = config.get("num_hidden_layers") or config.get("n_layer") or 0
    layers -= sum(kind != "full_attention" for kind in config.get("layer_types") or ())
    heads = config.get("num_attention_heads") or config.get("n_head") or 1
    head = config.get("head_dim") or (config.get("hidden_size") or config.get("n_embd") or 0) // heads
    shared = 1 if config.get("multi_query") else config.get("num_key_value_heads") or heads
    return int(2 * layers * shared * head * _LEAST_CACHE_BYTES)
