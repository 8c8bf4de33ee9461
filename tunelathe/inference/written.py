"""What was generated for a reply, before it is parsed."""

from collections.abc import Sequence
from dataclasses import dataclass

from tunelathe.inference.evidence import token_evidence
from tunelathe.inference.sampling import Token
from tunelathe.inference.session import Ending
from tunelathe.work.certificate import Evidence


@dataclass(frozen=True)
class Written:
    """The text that was generated, and what is known of it."""

    text: str
    ending: Ending
    tokens: list[Token]
    """Those whose probabilities the engine tells, with any stop token."""

    @property
    def evidence(self) -> Evidence | None:
        return self.ending.evidence or token_evidence([token.logprob for token in self.tokens])

    def followed_by(self, steps: Sequence["Written"]) -> "Written":
        """The same text, with the tokens of further steps. It is no surer than any of them."""
        parts = [self, *steps]
        known = [part.evidence for part in parts if part.evidence]
        weakest = [min(values) for values in zip(*known, strict=True)]
        count = sum(part.ending.tokens for part in parts)
        ending = Ending(count, all(part.ending.stopped for part in parts), weakest or None)
        return Written(self.text, ending, [token for part in parts for token in part.tokens])
