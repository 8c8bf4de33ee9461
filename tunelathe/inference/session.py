"""A loaded model or engine, as benchmarks and `chat` see it. It takes token ids: exactly what training saw."""

import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import numpy as np
from tokenizers.decoders import DecodeStream

from tunelathe.data.constraint import Constraint
from tunelathe.inference.evidence import token_evidence
from tunelathe.inference.grammars import Grammars
from tunelathe.inference.sampling import GREEDY, Sampling, Token
from tunelathe.inference.watchdog import Watchdog
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.certificate import Evidence


@dataclass(frozen=True)
class Capacity:
    """What a session will be asked for, so that a server can set memory aside."""

    at_once: int | None = 1
    """How many replies are written at once. None leaves it to the engine."""
    tokens: int | None = None
    """The longest prompt plus reply. None leaves it to the engine."""
    served_as: str | None = None
    """The model's name for the clients of `serve`. None where nothing is served."""


TIMED = Sampling(ignores_stop=True)
BATCH_SIZE = 8
OnStep = Callable[[list[Token]], None]
OnToken = Callable[[Token], None]
"""Gets each token that has a known probability, the stop token too, before the text that it adds."""
OnText = Callable[[str, int], None]
"""Gets the text that a step adds, which may be none, and the count of tokens so far. Raising ends the generation."""


@dataclass(frozen=True)
class Ending:
    """How a streamed reply ended."""

    tokens: int
    """With the stop token."""
    stopped: bool
    evidence: Evidence | None = None
    """That of a reply that is not written token by token."""


@dataclass
class Reply:
    token_ids: list[int]
    """Without the stop token."""
    stopped: bool = False
    """Whether the model ended the reply itself."""
    evidence: Evidence | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Timing:
    """One request. Times are by `time.perf_counter`."""

    sent: float
    first_token: float
    last_token: float
    output_tokens: int


@dataclass(frozen=True)
class NextTokens:
    """What a model would write at each place of an answer, having been given the answer up to there."""

    best: list[int]
    log_probabilities: Any = None
    """A NumPy array with a row for each place. NaN or no column for tokens that a server leaves out; None for all."""

    @classmethod
    def from_logits(cls, logits: Any) -> "NextTokens":
        shifted = np.asarray(logits, np.float64) - logits.max(-1, keepdims=True)
        return cls(shifted.argmax(-1).tolist(), shifted - np.log(np.exp(shifted).sum(-1, keepdims=True)))


class Session(ABC):
    """A loaded model that takes token ids. Only `stream` can sample; the rest is greedy."""

    batching: ClassVar[Literal["none", "continuous"]]
    """How it serves. A continuous session may be called from several threads; any other writes one reply at a time."""
    sampling_options: ClassVar[frozenset[str]] = frozenset()
    """The options of a request that it honours beyond Sampling's own."""
    context_length: int
    """The most tokens in a prompt and its reply."""
    reply_tokens: int | None = None
    """How many tokens every reply counts as, if it does not write text."""
    has_probabilities: ClassVar[bool] = True
    """Whether it tells how likely its replies are."""
    slots = 1
    """How many replies it streams at once."""
    shared_tokens: int | None = None
    """The size of a context that all its slots share, which the caller must keep them within."""
    watchdogs: Sequence[Watchdog] = ()
    """One for each outside program that it runs on."""

    @property
    def is_alive(self) -> bool:
        return True

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        """Mark a block in which its server, if it has one, owes us something."""
        return contextlib.nullcontext()

    def batch_size(self, tokens: int) -> int:
        """How many prompts to give `generate` at once, if a prompt and its reply take at most so many tokens."""
        return BATCH_SIZE

    @abstractmethod
    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        """Replies to all the prompts at once."""

    @abstractmethod
    def timed(self, prompts: list[list[int]], output_tokens: int) -> list[Timing]:
        """Send all the prompts at once, as clients of `serve` would, and write on past any stop token."""

    @abstractmethod
    def stream(
        self,
        prompt: list[int],
        max_new_tokens: int,
        on_text: OnText,
        sampling: Sampling = GREEDY,
        on_token: OnToken | None = None,
    ) -> Ending:
        """Write one reply as text that continues the prompt, so its first word keeps any space before it."""

    @abstractmethod
    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens: ...

    @abstractmethod
    def encode(self, texts: list[str]) -> list[list[int]]:
        """What the engine's own tokenizer makes of rendered prompts."""


class BatchSession(Session):
    """A session for a runtime that gives one token for every prompt at each step."""

    batching: ClassVar[Literal["none", "continuous"]] = "none"

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._grammars = Grammars(tokenizer)

    @abstractmethod
    def _decode(self, prompts: list[list[int]], steps: int, on_step: OnStep, sampling: Sampling) -> None: ...

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        if len(prompts) > 1 and max(map(len, prompts)) + max_new_tokens > self.context_length:
            # A batch ends when its longest row fills the context, which would cut the others short.
            return [self.generate([prompt], max_new_tokens, constraint)[0] for prompt in prompts]
        steps: list[list[Token]] = []
        self._decode(prompts, max_new_tokens, steps.append, Sampling(constraint=constraint))
        return [self._reply_of([step[index] for step in steps]) for index in range(len(prompts))]

    def _reply_of(self, tokens: list[Token]) -> Reply:
        """The reply that picked tokens make, up to their first stop token."""
        ids = [token.id for token in tokens]
        length = next((at for at, token in enumerate(ids) if token in self._tokenizer.stop_ids), len(ids))
        evidence = token_evidence([token.logprob for token in tokens[: length + 1]])
        return Reply(ids[:length], length < len(ids), evidence)

    def timed(self, prompts: list[list[int]], output_tokens: int) -> list[Timing]:
        sent = time.perf_counter()

        def timing(prompt: list[int]) -> Timing:
            times: list[float] = []
            self._decode([prompt], output_tokens, lambda _: times.append(time.perf_counter()), TIMED)
            return Timing(sent, times[0], times[-1], len(times))

        return [timing(prompt) for prompt in prompts]

    def stream(
        self,
        prompt: list[int],
        max_new_tokens: int,
        on_text: OnText,
        sampling: Sampling = GREEDY,
        on_token: OnToken | None = None,
    ) -> Ending:
        tokenizer, written, pieces = self._tokenizer, list[int](), list[str]()
        lead = tokenizer.encode(["a"])[0]  # a decoder drops the space before its first word
        decoder = DecodeStream(lead, skip_special_tokens=False)  # it holds back the bytes of an unfinished character

        def show(tokens: list[Token]) -> None:
            (token,) = tokens
            written.append(token.id)
            if on_token:
                on_token(token)
            if token.id not in tokenizer.stop_ids:
                pieces.append(decoder.step(tokenizer.backend, token.id) or "")
                on_text(pieces[-1], len(written))

        self._decode([prompt], max_new_tokens, show, sampling)
        whole = tokenizer.decode(lead + written[: len(pieces)]).removeprefix(tokenizer.decode(lead))
        if rest := whole[sum(map(len, pieces)) :]:
            on_text(rest, len(written))
        return Ending(len(written), len(written) > len(pieces))
