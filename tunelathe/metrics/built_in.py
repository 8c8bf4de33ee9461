"""How one reply is scored against its held-out case: from 0 to 1, or None where the metric does not apply."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tunelathe.data.call_syntax import Call
from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.data.tokens import Case
from tunelathe.metrics.fields import f1, leaves_of, nfc, reply_leaves, strict_json
from tunelathe.metrics.labels import MACRO_F1
from tunelathe.metrics.numbers import final_number_of
from tunelathe.metrics.tool_calls import calls_in_text, same_calls


@dataclass(frozen=True)
class Answer:
    """A reply, or the held-out answer, as metrics see it: without reasoning or the template's own marks."""

    text: str
    calls: Sequence[Call] = ()
    is_call: bool = False
    """Whether the row's answer is given as tool calls, rather than as text that may spell some."""
    is_untyped: bool = False
    """Whether its calls were written in a way that does not tell the text "7" from the number."""


def answers_of(case: Case, reply: ParsedReply, parser: ReplyParser) -> tuple[Answer, Answer]:
    """The reply and the held-out answer, read alike."""
    given, is_untyped = parser.parse_answer(case.reference, case.tools), not parser.writes_types
    if case.tool_calls:
        return Answer(nfc(reply.content), reply.calls, True, is_untyped), Answer(nfc(given), case.tool_calls, True)
    made, wanted = (each.calls or calls_in_text(each) for each in (reply, given))
    return Answer(nfc(reply), made, is_untyped=is_untyped), Answer(nfc(given), wanted)


def exact_match(reply: Answer, answer: Answer) -> float:
    """Whether the texts are equal but for white space at their ends. An answer that calls tools is matched by those."""
    return tool_call(reply, answer) if answer.is_call else float(reply.text.strip() == answer.text.strip())


def chrf(reply: Answer, answer: Answer) -> float | None:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF().sentence_score(reply.text, [answer.text]).score / 100 if answer.text.strip() else None


def final_number(reply: Answer, answer: Answer) -> float | None:
    expected = final_number_of(answer.text)
    return None if expected is None else float(final_number_of(reply.text) == expected)


def valid_json(reply: Answer, answer: Answer) -> float:
    """Whether the whole text is strict JSON: no code fence, no NaN. Where calls are due, whether any can be read."""
    if answer.is_call:
        return float(bool(reply.calls))
    try:
        strict_json(reply.text)
    except ValueError:
        return 0.0
    return 1.0


def json_fields(reply: Answer, answer: Answer) -> float | None:
    """F1 over the leaves of the two, by path and value. There is none where the answer is no JSON object or array."""
    made = reply_leaves(reply.text)
    wanted = leaves_of(answer.text)
    return f1(len(made & wanted), len(wanted), len(made)) if wanted else None


def tool_call(reply: Answer, answer: Answer) -> float:
    """Whether the reply makes the answer's calls, in any order. Where the answer makes none, nor may the reply."""
    return float(same_calls(reply.calls, answer.calls, untyped=reply.is_untyped))


METRICS: dict[str, Callable[[Answer, Answer], float | None]] = {
    "exact_match": exact_match,
    "chrf": chrf,
    "final_number": final_number,
    "valid_json": valid_json,
    "json_fields": json_fields,
    "tool_call": tool_call,
    MACRO_F1: exact_match,  # which says whether a row is right. `row_values` gives the figure.
}


def built_in_score(name: str, reply: Answer, answer: Answer, *, is_answered: bool) -> float | None:
    """A metric's score. A row that has no answer, as with rewards, is scored only by one that needs none."""
    return METRICS[name](reply, answer) if is_answered or name == "valid_json" else None
