"""Times real held-out prompts as they are served: one at a time, with the shared prefix and drafts, to a stop."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tunelathe.data.tokens import Case
from tunelathe.evaluation.generate import room_for
from tunelathe.inference.session import Capacity, Session
from tunelathe.progress import OnProgress, Progress

_REQUESTS, _WARM_UP = 16, 2


def replay_figures(
    open_with: Callable[[Capacity], AbstractContextManager[Session]], cases: list[Case], progress: OnProgress
) -> dict[str, Any]:
    """No prompt is sent twice unless there are too few, since a server would remember the whole of it."""
    distinct = list({case.prompt_text: case.prompt_ids for case in cases}.values())
    prompts = distinct[:: max(1, len(distinct) // (_REQUESTS + _WARM_UP))][: _REQUESTS + _WARM_UP]
    prompts += prompts[:1] * (_WARM_UP + 1 - len(prompts))
    limit, seconds = room_for([case.answer_ids for case in cases]), list[float]()
    with open_with(Capacity(tokens=max(map(len, prompts)) + limit)) as session:
        for done, prompt in enumerate(prompts):
            progress(Progress("held-out prompts", done, len(prompts)))
            start = time.perf_counter()
            session.stream(prompt, limit, lambda text, count: None)
            seconds.append(time.perf_counter() - start)
    del seconds[:_WARM_UP]
    latency = {f"p{rank}": 1000 * float(np.percentile(seconds, rank)) for rank in (50, 90)}
    return {"requests": len(seconds), "latency_ms": latency, "requests_per_s": len(seconds) / sum(seconds)}
