"""What every request for a completion is made of: its reading, its place in the queue, its entry and its spelling."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from tunelathe.serve.admission import Admission
from tunelathe.serve.bodies import Json
from tunelathe.serve.completions import Completion
from tunelathe.serve.guard import CHAT, RESPONSES, TEXT, Exchange
from tunelathe.serve.jobs import Job
from tunelathe.serve.metrics import Metrics
from tunelathe.serve.request_log import Entry, RequestLog
from tunelathe.serve.response_events import ResponseSpelling
from tunelathe.serve.spellings import ChatSpelling, Spelling, TextSpelling

T = TypeVar("T")

_SPELLINGS: dict[str, type[Spelling]] = {CHAT: ChatSpelling, RESPONSES: ResponseSpelling, TEXT: TextSpelling}


class Answering:
    def __init__(self, log: RequestLog | None, metrics: Metrics, queue: int) -> None:
        self.log = log
        self.metrics = metrics
        self.admission = Admission(queue, metrics)
        self._readers = ThreadPoolExecutor()
        """Not asyncio's own, which a name server that is away would fill with the fallback's lookups."""

    async def read(self, reading: Callable[[], T]) -> T:
        return await asyncio.wrap_future(self._readers.submit(reading))

    def entry(self, path: str, model: str, request: Json) -> Entry:
        return Entry(self.log, self.metrics, _SPELLINGS[path].id_prefix, model, request)

    def completion(self, job: Job, path: str, exchange: Exchange, entry: Entry) -> Completion:
        return Completion(job, _SPELLINGS[path](entry, exchange.version.name, job.marks), exchange, entry, self.metrics)
