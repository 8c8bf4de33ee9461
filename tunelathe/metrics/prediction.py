"""A held-out row with a model's reply and its scores, as a scoring step stores it."""

from collections.abc import Container, Sequence

from pydantic import BaseModel

from tunelathe.data.call_syntax import Call
from tunelathe.metrics.labels import MACRO_F1, LabelSets, macro_f1_by_row, tag_set
from tunelathe.work.certificate import Evidence

_FULL_MARKS = 1 - 1e-9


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
    has_tags: bool = False
    """Whether the answers are tags. The lists in `compared` are then in their one spelling."""
    wrong_fields: list[str] = []
    stopped: bool = True
    evidence: Evidence | None = None
    file: str | None = None
    line: int | None = None
    id: str | int | None = None

    def is_wrong(self, metric: str) -> bool:
        """Whether the metric counts it, and gives it less than full marks."""
        score = self.scores.get(metric)
        return score is not None and score < _FULL_MARKS

    @property
    def label_pair(self) -> tuple[str, str]:
        """Its answer and its reply, as labels."""
        return (self.compared.answer.strip(), self.compared.reply.strip()) if self.compared else ("", "")

    @property
    def label_sets(self) -> LabelSets:
        answer, reply = self.label_pair
        return (tag_set(answer), tag_set(reply)) if self.has_tags else ({answer}, {reply})


Pair = tuple[Prediction, Prediction]
"""Two models' predictions for one row: ours, and then the one that it is compared with."""


def distinct_pairs(
    ours: Sequence[Prediction], theirs: Sequence[Prediction], unfit: Container[str | int] = ()
) -> list[Pair]:
    """Two models' predictions for the same rows, side by side. A repeated row is no new evidence, so it comes once.

    `unfit` has the rows to leave out: by their prompts, or by their places if they have none.
    """
    pairs: dict[object, Pair] = {}
    for place, (one, other) in enumerate(zip(ours, theirs, strict=True) if ours and theirs else ()):
        if (place if one.prompt is None else one.prompt) not in unfit:
            identity = place if one.prompt is None else repr((one.prompt, one.reference, one.tool_calls))
            pairs[identity] = one, other
    return list(pairs.values())


def have_tags(pairs: Sequence[Pair]) -> bool:
    return any(ours.has_tags for ours, _ in pairs)


def row_values(predictions: Sequence[Prediction], metric: str) -> list[float | None]:
    """A value for each row, whose mean is the metric. It is None for a row that the metric does not count."""
    scores = [row.scores.get(metric) for row in predictions]
    if metric == MACRO_F1 and scores and None not in scores:
        return macro_f1_by_row([row.label_sets for row in predictions])
    return scores


def paired_values(pairs: Sequence[Pair], metric: str) -> list[tuple[float, float]]:
    """Our value and theirs, for each row that both have one for."""
    ours, theirs = (row_values([pair[side] for pair in pairs], metric) for side in (0, 1))
    return [(one, other) for one, other in zip(ours, theirs, strict=True) if one is not None and other is not None]
