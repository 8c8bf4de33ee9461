"""A loaded classifier, as a session that writes its whole reply in one step."""

import time
from abc import abstractmethod

import numpy as np

from tunelathe.data.constraint import Constraint
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.inference.evidence import label_evidence
from tunelathe.inference.sampling import GREEDY, Sampling
from tunelathe.inference.session import Ending, NextTokens, OnText, OnToken, Reply, Session, Timing

_ROWS_AT_ONCE = 2048


class LabelSession(Session):
    """It has nothing to sample and nothing to cut off, so it ignores a temperature, a constraint and a limit."""

    reply_tokens = 1

    def __init__(self, tokenizer: LabelTokenizer) -> None:
        self._tokenizer = tokenizer
        self.context_length = tokenizer.settings.max_length + 1

    @abstractmethod
    def logits(self, prompts: list[list[int]]) -> np.ndarray:
        """A row for each prompt, with a column for each label. A tag is given where its logit is above 0."""

    def batch_size(self, tokens: int) -> int:
        return _ROWS_AT_ONCE

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        logits = self.logits(prompts)
        if self._tokenizer.settings.are_tags:
            chosen = [np.flatnonzero(row > 0).tolist() for row in logits]
        else:
            chosen = logits.argmax(axis=1, keepdims=True).tolist()
        evidence = label_evidence(logits, are_tags=self._tokenizer.settings.are_tags).tolist()
        answers = map(self._tokenizer.answer_ids, chosen)
        return [Reply(ids, stopped=True, evidence=each) for ids, each in zip(answers, evidence, strict=True)]

    def stream(
        self,
        prompt: list[int],
        max_new_tokens: int,
        on_text: OnText,
        sampling: Sampling = GREEDY,
        on_token: OnToken | None = None,
    ) -> Ending:
        (reply,) = self.generate([prompt], 1)
        on_text(self._tokenizer.decode(reply.token_ids), 1)
        return Ending(1, stopped=True, evidence=reply.evidence)

    def timed(self, prompts: list[list[int]], output_tokens: int) -> list[Timing]:
        sent = time.perf_counter()
        timings = []
        for prompt in prompts:
            self.generate([prompt[: self.context_length - 1]], 1)
            answered = time.perf_counter()
            timings.append(Timing(sent, answered, answered, 1))
        return timings

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        """One choice among the labels, or for each tag a choice between no and yes."""
        logits = self.logits([prompt])
        if self._tokenizer.settings.are_tags:
            logits = np.concatenate([np.zeros_like(logits), logits]).T
        return NextTokens.from_logits(logits)

    def encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer.encode(texts)
