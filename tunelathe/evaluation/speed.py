"""The step that times a model or an engine, from the timestamps of each request or by the backend's own benchmark."""

import dataclasses
import functools
import math
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np

from tunelathe.backends.build import model_folder
from tunelathe.backends.opening import open_session
from tunelathe.backends.protocol import TimesItself, backend_of
from tunelathe.data.label_tokenizer import open_tokenizer
from tunelathe.data.tokens import Case, read_cases
from tunelathe.errors import TunelatheError
from tunelathe.evaluation.generate import room_for
from tunelathe.inference.session import Capacity, Session, Timing
from tunelathe.progress import OnProgress, Progress
from tunelathe.recipe.benchmark import FEWEST_OUTPUT_TOKENS
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Speed

_FEWEST_REQUESTS = 16
_FEWEST_ROUNDS = 2

_STAND_IN_PROMPT_TOKENS = 64
_REPLAYED, _WARM_UP = 16, 2
_REPLAYED_LABELS = 100
"""A classifier's requests are so short that a few of them would time the machine's noise."""


def measure_speed(work: Speed, inputs: Inputs, context: Context) -> Result:
    if work.engine is None and context.machine.gpu:
        _require_cuda(context.machine.gpu)
    cases = read_cases(inputs["eval"])
    tokenizer = open_tokenizer(inputs["tokenizer"])
    ordinary = sorted(set(range(tokenizer.backend.get_vocab_size())) - set(tokenizer.control_tokens))
    generator = random.Random(0)
    lengths = [len(case.prompt_ids) for case in cases] or [_STAND_IN_PROMPT_TOKENS]
    lengths = [work.benchmark.prompt_tokens] if work.benchmark.prompt_tokens else lengths
    usual_output = round(statistics.fmean([len(case.answer_ids) for case in cases] or [0]))
    output_tokens = work.benchmark.output_tokens or max(FEWEST_OUTPUT_TOKENS, usual_output)

    timed_lengths: list[int] = []

    def prompts(count: int) -> list[list[int]]:
        """Random prompts as long as the held-out ones, so that no prefix cache can flatter the figures."""
        return [generator.choices(ordinary, k=n) for n in generator.sample(spread_lengths(lengths, count), count)]

    def load(done: int, at_once: int) -> list[list[int]]:
        context.progress(Progress(f"{at_once} at once", done, len(levels)))
        chosen = prompts(_request_count(at_once))
        timed_lengths.extend(map(len, chosen))
        return chosen

    backend, levels = work.engine and backend_of(work.engine), work.benchmark.concurrency
    figures, replay, start = [], None, time.perf_counter()
    folder = model_folder(work, inputs, context)
    open_with = functools.partial(open_session, work.engine, folder, inputs["tokenizer"], context)
    with open_with(Capacity(max(levels), max(lengths) + output_tokens)) as session:
        load_seconds = time.perf_counter() - start
        output_tokens = session.reply_tokens or output_tokens
        replayed = _REPLAYED_LABELS if session.reply_tokens else _REPLAYED
        alone: list[Timing] = []
        for done, at_once in enumerate(() if isinstance(backend, TimesItself) else levels):
            if session.batching == "continuous":
                session.timed(prompts(at_once), 2)  # warm-up
                timings = time_requests(session, load(done, at_once), output_tokens, at_once)
            else:
                if len(alone) != _request_count(at_once):  # the engine does the same work however many clients wait
                    session.timed(prompts(1), 2)
                    alone = session.timed(load(done, at_once), output_tokens)
                timings = queued(alone, at_once)
            figures.append({"concurrency": at_once, "batching": session.batching} | speed_figures(timings))
        if cases and session.batching == "none":
            replay = replay_figures(lambda _: nullcontext(session), cases, context.progress, replayed)
    if isinstance(backend, TimesItself):  # it loads the engine again, so the server must be gone
        for done, at_once in enumerate(levels):
            own = backend.time(work.engine, inputs["engine"], context, load(done, at_once), output_tokens, at_once)
            figures.append({"concurrency": at_once} | own)
    if cases and session.batching == "continuous":  # opened anew, with one slot and nothing cached
        replay = replay_figures(open_with, cases, context.progress, replayed)
    mean_length = statistics.fmean(timed_lengths)
    conditions = {"hardware": work.hardware, "prompt_tokens": mean_length, "output_tokens": output_tokens}
    return Result({}, {"speed": figures, "replay": replay, "load_seconds": load_seconds} | conditions)


def replay_figures(
    open_with: Callable[[Capacity], AbstractContextManager[Session]],
    cases: list[Case],
    progress: OnProgress,
    count: int = _REPLAYED,
) -> dict[str, Any]:
    """Time held-out prompts as they are served: one at a time, with the shared prefix and drafts, to a stop.

    No prompt is sent twice unless there are too few, since a server would remember the whole of it.
    """
    distinct = list({case.prompt_text: case.prompt_ids for case in cases}.values())
    prompts = distinct[:: max(1, len(distinct) // (count + _WARM_UP))][: count + _WARM_UP]
    prompts += prompts[:1] * (_WARM_UP + 1 - len(prompts))
    limit, seconds = room_for([case.answer_ids for case in cases]), list[float]()
    with open_with(Capacity(tokens=max(map(len, prompts)) + limit)) as session:
        for done, prompt in enumerate(prompts):
            progress(Progress("held-out prompts", done, len(prompts)))
            start = time.perf_counter()
            session.stream(prompt, limit, lambda text, count: None)
            seconds.append(time.perf_counter() - start)
    del seconds[:_WARM_UP]
    latency = _percentiles(seconds, (50, 90))
    return {"requests": len(seconds), "latency_ms": latency, "requests_per_s": len(seconds) / sum(seconds)}


def _request_count(at_once: int) -> int:
    return at_once * max(_FEWEST_ROUNDS, math.ceil(_FEWEST_REQUESTS / at_once))


def spread_lengths(lengths: list[int], count: int) -> list[int]:
    """Pick lengths evenly from the 1st percentile to the 99th, so that few requests still meet the long prompts."""
    return [int(length) for length in np.percentile(lengths, np.linspace(1, 99, count), method="higher")]


def _require_cuda(gpu: str) -> None:
    import torch

    if not torch.cuda.is_available():
        raise TunelatheError(f"This worker's torch cannot use the {gpu}. Install a CUDA build to get speed-ups.")


def time_requests(session: Session, prompts: list[list[int]], output_tokens: int, at_once: int) -> list[Timing]:
    """Time every prompt on a server, which gets a new request whenever one ends."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(lambda prompt: session.timed([prompt], output_tokens)[0], prompts))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def queued(timings: list[Timing], at_once: int) -> list[Timing]:
    """Replies that were written one after another, as so many clients see them. Each asks again once it is answered."""
    asked = [timings[0].sent] * at_once + [timing.last_token for timing in timings]
    return [dataclasses.replace(timing, sent=sent) for timing, sent in zip(timings, asked, strict=False)]


def speed_figures(timings: list[Timing]) -> dict[str, Any]:
    """Rates and percentiles of timed requests.

    The first token belongs to the prompt's cost, so it is no part of the time per output token.
    """
    seconds = max(each.last_token for each in timings) - min(each.sent for each in timings)
    gaps = [(t.last_token - t.first_token) / (t.output_tokens - 1) for t in timings if t.last_token > t.first_token]
    return {
        "requests": len(timings),
        "output_tokens_per_s": sum(each.output_tokens for each in timings) / seconds,
        "requests_per_s": len(timings) / seconds,
        "latency_ms": _percentiles([each.last_token - each.sent for each in timings]),
        "ttft_ms": _percentiles([each.first_token - each.sent for each in timings]),
        "tpot_ms": _percentiles(gaps),
    }


def _percentiles(seconds: list[float], ranks: tuple[int, ...] = (50, 90, 99)) -> dict[str, float | None]:
    return {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) if seconds else None for rank in ranks}
