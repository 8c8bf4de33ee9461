"""The step that times an engine. Every figure is derived from the time at which each token of each request appeared."""

import itertools
import math
import random
import statistics
from typing import Any

import numpy as np

from tunelathe.data.tokens import read_cases
from tunelathe.engines.protocol import Reply, backend_of
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.benchmark import Speed

_FEWEST_REQUESTS = 16
_FEWEST_OUTPUT_TOKENS = 8  # one-word answers leave too few gaps between tokens to time
_STAND_IN_PROMPT_TOKENS = 64


def measure_speed(work: Speed, inputs: Inputs, context: Context) -> Result:
    cases = read_cases(inputs["eval"])
    tokenizer = ChatTokenizer(inputs["tokenizer"])
    ordinary = sorted(set(range(tokenizer.backend.get_vocab_size())) - set(tokenizer.control_tokens))
    generator = random.Random(0)
    lengths = itertools.cycle([len(case.prompt_ids) for case in cases] or [_STAND_IN_PROMPT_TOKENS])
    output_tokens = max(_FEWEST_OUTPUT_TOKENS, round(statistics.fmean([len(c.answer_ids) for c in cases] or [0])))

    def prompts(count: int) -> list[list[int]]:
        """As long as the held-out ones, but random, so that no prefix cache can flatter the figures."""
        return [generator.choices(ordinary, k=length) for length in itertools.islice(lengths, count)]

    figures = []
    with backend_of(work.engine).open_session(work.engine, inputs["engine"], context) as session:
        for done, concurrency in enumerate(work.benchmark.concurrency):
            context.progress(done, len(work.benchmark.concurrency), f"{concurrency} at once")
            session.generate(prompts(concurrency), 2, ignore_stop=True)  # warm-up
            replies = []
            for _ in range(math.ceil(_FEWEST_REQUESTS / concurrency)):
                replies += session.generate(prompts(concurrency), output_tokens, ignore_stop=True)
            figures.append({"concurrency": concurrency} | speed_figures(replies))
    return Result({}, {"speed": figures, "hardware": work.hardware, "output_tokens": output_tokens})


def speed_figures(replies: list[Reply]) -> dict[str, Any]:
    """The first token belongs to the prompt's cost, so it is no part of the time per output token."""
    seconds = max(reply.token_times[-1] for reply in replies) - min(reply.sent for reply in replies)
    gaps = [
        (r.token_times[-1] - r.token_times[0]) / (len(r.token_times) - 1) for r in replies if len(r.token_times) > 1
    ]
    return {
        "requests": len(replies),
        "output_tokens_per_s": sum(len(reply.token_times) for reply in replies) / seconds,
        "ttft_ms": _percentiles([reply.token_times[0] - reply.sent for reply in replies]),
        "tpot_ms": _percentiles(gaps),
    }


def _percentiles(seconds: list[float]) -> dict[str, float | None]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) if seconds else None for rank in (50, 90, 99)}
