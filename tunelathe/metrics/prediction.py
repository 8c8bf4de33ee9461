"""A held-out row with a model's reply and its scores, as a scoring step stores it."""

from collections.abc import Sequence

from pydantic import BaseModel

from tunelathe.data.call_syntax import Call


class Compared(BaseModel):
    """The reply and the answer as metrics saw them."""

    reply: str
    answer: str


class Prediction(BaseModel):
    """One that scored a given answer, rather than writing a reply, has only `scores`."""

    scores: dict[str, float | None]
    prompt: str | None = None
    question: str = ""
    reference: str = ""
    references: list[str] = []
    """Every answer, where the prompt has several."""
    tool_calls: list[Call] = []
    reply: str = ""
    compared: Compared | None = None
    wrong_fields: list[str] = []

    @property
    def label_pair(self) -> tuple[str, str]:
        """Its answer and its reply, as labels."""
        return (self.compared.answer.strip(), self.compared.reply.strip()) if self.compared else ("", "")


def distinct_pairs(ours: Sequence[Prediction], theirs: Sequence[Prediction]) -> list[tuple[Prediction, Prediction]]:
    """Two models' predictions for the same rows, side by side. A repeated row is no new evidence, so it comes once."""
    pairs: dict[object, tuple[Prediction, Prediction]] = {}
    for place, (one, other) in enumerate(zip(ours, theirs, strict=True) if ours and theirs else ()):
        identity = place if one.prompt is None else repr((one.prompt, one.reference, one.tool_calls))
        pairs[identity] = one, other
    return list(pairs.values())
