"""Has the fallback check a random share of the small model's answers, and counts the result towards the alarm."""

import asyncio
import logging
import random
from dataclasses import dataclass

from tunelathe.data.traffic import WHOLE_ENDINGS
from tunelathe.errors import TunelatheError, describe
from tunelathe.serve.answering import Answering
from tunelathe.serve.bodies import Json
from tunelathe.serve.briefing import Briefing
from tunelathe.serve.fallback import Fallback, FallbackError
from tunelathe.serve.guard import CHAT
from tunelathe.serve.outcome import Outcome
from tunelathe.serve.relay import ask_whole
from tunelathe.serve.relayed import Relayed
from tunelathe.serve.served import LoadedVersion
from tunelathe.serve.triage import Triaged
from tunelathe.serve.watch import Watch
from tunelathe.serve.watcher import Watcher

logger = logging.getLogger(__name__)

_MOST_WAITING = 1000
_LAST_SECONDS = 15


@dataclass(frozen=True)
class Guess:
    """The small model's reply to a request, and what is needed to judge it."""

    request: Triaged
    outcome: Outcome
    served: LoadedVersion
    briefing: Briefing
    watch: Watch | None


class Audits:
    """It belongs to the event loop."""

    def __init__(self, share: float, fallback: Fallback, watcher: Watcher, answering: Answering) -> None:
        self._share = share
        self._fallback = fallback
        self._watcher = watcher
        self._answering = answering
        self._waiting: set[asyncio.Task[None]] = set()
        self._at_once = asyncio.Semaphore(fallback.endpoint.concurrency)

    def draws(self) -> bool:
        """Whether to audit a request. Ask before its answer is known, so that skipping some leaves a random sample."""
        return random.random() < self._share and len(self._waiting) < _MOST_WAITING

    def start(self, guess: Guess, reply_id: str) -> None:
        """Check an answer that the caller already has."""
        task = asyncio.create_task(self._check(guess, reply_id))
        self._waiting.add(task)
        task.add_done_callback(self._waiting.discard)

    async def finish(self) -> None:
        if self._waiting:
            await asyncio.wait(self._waiting, timeout=_LAST_SECONDS)

    async def _check(self, guess: Guess, reply_id: str) -> None:
        try:
            async with self._at_once:
                _, reply = await ask_whole(self._fallback, guess.request.body)
        except FallbackError:
            return
        notes = {"mark": "audited", "audit_of": reply_id, "fallback": self._fallback.identity}
        notes |= await self.count(guess, reply)
        await self._answering.entry(CHAT, guess.served.name, guess.request.logged).write(reply.record | notes)

    async def count(self, guess: Guess, reply: Relayed) -> Json:
        """Count the fallback's reply towards the alarm, and give what the log says of it."""
        if reply.finish_reason not in WHOLE_ENDINGS or not guess.briefing.can_judge:
            return {}
        notes: Json = {"disagreed": False}  # which a guess that was deferred never has
        if not guess.outcome.decision["deferred"]:
            disagreed = await self._answering.read(lambda: _disagrees(guess, reply))
            if disagreed is None:
                return {}
            notes = {"disagreed": disagreed, "guess": guess.outcome.choices[0].message["content"]}
        if guess.watch:
            self._watcher.add(guess.watch, notes["disagreed"])
        return notes


def _disagrees(guess: Guess, reply: Relayed) -> bool | None:
    ours = guess.outcome.choices[0].message
    try:
        return guess.briefing.disagrees(guess.served, guess.request.logged, ours, reply.message)
    except TunelatheError as error:
        logger.warning("An audit failed: %s", describe(error).partition("\n")[0])  # the other lines quote the row
        return None
