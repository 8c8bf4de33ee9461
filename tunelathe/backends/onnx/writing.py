"""One request to a generator, as it goes from pass to pass."""

import numpy as np

from tunelathe.backends.onnx.binding import Feed
from tunelathe.backends.onnx.drafter import Drafter
from tunelathe.backends.onnx.messages import Request, Step
from tunelathe.inference.sampling import Picker


class Writing:
    """A reply that is being written. A drafted token is kept only if the model picks it too."""

    def __init__(self, request: Request, picker: Picker, drafter: Drafter | None, stop_ids: list[int]) -> None:
        self.tokens = list(request.prompt)
        self.kept = 0
        """How many of them the cache holds."""
        self._end = len(request.prompt) + request.steps
        self._stop_ids = [] if request.sampling.ignores_stop else stop_ids
        self._picker = picker
        self._drafter = drafter
        self._draft: list[int] = []

    def feed(self, room: int) -> Feed:
        spare = min(room, self._end - 1) - len(self.tokens)
        self._draft = self._drafter.draft(spare) if self._drafter else []
        return Feed(self.kept, self.tokens[self.kept :] + self._draft, len(self._draft) + 1)

    def step(self, rows: np.ndarray) -> Step:
        """Pick tokens from the logits of the last feed, up to the first that was not drafted."""
        picked = []
        for logits, drafted in zip(rows, [*self._draft, None], strict=True):
            token = self._picker(logits)
            picked.append(token)
            self.tokens.append(token.id)
            if token.id in self._stop_ids or len(self.tokens) >= self._end:
                return Step(picked)
            if self._drafter:
                self._drafter.add(token.id)
            if token.id != drafted:
                break
        self.kept = len(self.tokens) - 1
        return Step(picked, is_last=False)


class Reading:
    """An answer that is given, and takes one pass."""

    def __init__(self, prompt: list[int], answer: list[int]) -> None:
        self.tokens = prompt + answer[:-1]
        self.kept = 0
        self._places = len(answer)

    def feed(self, room: int) -> Feed:
        return Feed(self.kept, self.tokens[self.kept :], self._places)

    def step(self, rows: np.ndarray) -> Step:
        return Step(logits=rows)
