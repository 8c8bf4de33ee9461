"""Drafts the next tokens of one reply."""

from collections.abc import Sequence

from tunelathe.backends.onnx.drafts import START, Drafts, EarlierText, Guess, Outline, extended
from tunelathe.backends.onnx.label_guess import next_token
from tunelathe.inference.grammars import Matcher

_LONGEST_DRAFT = 16
_TRUST = 2.0  # how many tokens' worth of evidence the table's own chances count for


class Drafter:
    """Its drafts shorten, and then stop, where fewer tokens are kept than the table expects."""

    def __init__(self, drafts: Drafts, prompt: Sequence[int], matcher: Matcher | None = None) -> None:
        self._drafts = drafts
        self._matcher = matcher
        """It follows the reply, if that has a constraint."""
        self._text = EarlierText(drafts.tokenizer, prompt)
        self._labels = drafts.labels.chances(prompt) if drafts.labels else {}
        self._written: list[int] = []
        self._outline = START
        self._kept = _TRUST
        self._expected = _TRUST

    def add(self, token: int) -> None:
        if guess := self._guess([]):
            self._kept += guess[0] == token
            self._expected += guess[1]
        self._text.add(token)
        self._written.append(token)
        self._outline = self._outline_after([token])

    def draft(self, most: int) -> list[int]:
        """What the constraint forces is drafted for certain, and what it forbids never."""
        most = min(most, _LONGEST_DRAFT)
        ahead = self._matcher and self._matcher.copy()
        trust = min(1, self._kept / self._expected)
        draft: list[int] = []
        chance = 1.0
        while len(draft) < most:
            following = ahead.forced() if ahead else []
            if not following:
                guess = self._guess(draft)
                chance *= guess[1] * trust if guess else 0
                if not guess or chance < self._drafts.least_chance or not self._may_follow(guess[0], ahead):
                    break
                following = [guess[0]]
            draft += following
            if ahead:
                ahead.add(*following)
        return draft[:most]

    def _may_follow(self, token: int, ahead: Matcher | None) -> bool:
        """A stop token needs no pass of its own."""
        return token not in self._drafts.tokenizer.stop_ids and (ahead is None or ahead.allows(token))

    def _guess(self, draft: list[int]) -> Guess | None:
        of_label = next_token(self._labels, (*self._written, *draft)) if self._labels else None
        return of_label or self._drafts.guess(self._outline_after(draft), self._text.copied(draft))

    def _outline_after(self, tokens: list[int]) -> Outline:
        outline = self._outline
        for token in tokens:
            outline = extended(outline, token, is_shared=token in self._drafts.shared_tokens)
        return outline
