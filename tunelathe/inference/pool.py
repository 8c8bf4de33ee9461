"""Writes several replies at once with an engine that writes one at a time, by keeping a copy of it for each."""

import contextlib
import queue
from collections.abc import Iterator

from tunelathe.data.constraint import Constraint
from tunelathe.inference.sampling import GREEDY, Sampling
from tunelathe.inference.session import Ending, NextTokens, OnText, OnToken, Reply, Session, Timing


class SessionPool(Session):
    """Hands each call to a session that is free."""

    batching = "continuous"

    def __init__(self, sessions: list[Session]) -> None:
        self.slots = len(sessions)
        self.context_length = sessions[0].context_length
        self.reply_tokens = sessions[0].reply_tokens
        self.watchdogs = [watchdog for session in sessions for watchdog in session.watchdogs]
        self._sessions = sessions
        self._free: queue.SimpleQueue[Session] = queue.SimpleQueue()
        for session in sessions:
            self._free.put(session)

    @property
    def is_alive(self) -> bool:
        return all(session.is_alive for session in self._sessions)

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        with self._session() as session:
            return session.generate(prompts, max_new_tokens, constraint)

    def timed(self, prompts: list[list[int]], output_tokens: int) -> list[Timing]:
        with self._session() as session:
            return session.timed(prompts, output_tokens)

    def stream(
        self,
        prompt: list[int],
        max_new_tokens: int,
        on_text: OnText,
        sampling: Sampling = GREEDY,
        on_token: OnToken | None = None,
    ) -> Ending:
        with self._session() as session:
            return session.stream(prompt, max_new_tokens, on_text, sampling, on_token)

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        with self._session() as session:
            return session.next_tokens(prompt, answer)

    def encode(self, texts: list[str]) -> list[list[int]]:
        with self._session() as session:
            return session.encode(texts)

    @contextlib.contextmanager
    def _session(self) -> Iterator[Session]:
        session = self._free.get()
        try:
            yield session
        finally:
            self._free.put(session)
