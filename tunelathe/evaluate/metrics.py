"""How one reply is scored against its held-out case: from 0 to 1, or None where the metric does not apply."""

import json
import re
from collections.abc import Callable
from fractions import Fraction
from typing import NoReturn

from tunelathe.data.tokens import Case
from tunelathe.evaluate.tool_calls import calls_in, same_calls
from tunelathe.recipe.benchmark import Metric

_SIGN = r"(?:(?<![\w)])[-\u2212]\$?)?"
_DIGITS = r"(?:\d{1,3}(?:,\d{3}){1,99}(?!\d)(?:\.\d{1,99})?|\d{1,999}(?:\.\d{1,99})?|(?<![\w.])\.\d{1,99})"
_NUMBER = re.compile(_SIGN + _DIGITS + r"(?:[eE][-+]?\d{1,3}\b|/[1-9]\d{0,99}(?![\d/]|[.,]\d))?")


def exact_match(reply: str, case: Case) -> float:
    """Only white space at either end is forgiven. An answer that calls tools is matched by those calls."""
    if case.tool_calls:
        return tool_call(reply, case)
    return float(reply.strip() == case.reference.strip())


def chrf(reply: str, case: Case) -> float | None:
    return text_chrf(reply, case.reference)


def text_chrf(reply: str, reference: str) -> float | None:
    from sacrebleu.metrics.chrf import CHRF

    return CHRF().sentence_score(reply, [reference]).score / 100 if reference.strip() else None


def final_number(reply: str, case: Case) -> float | None:
    expected = _final_number(case.reference)
    return None if expected is None else float(_final_number(reply) == expected)


def valid_json(reply: str, case: Case) -> float:
    """The whole reply, as a strict parser takes it: no code fence, no NaN."""

    def refuse(constant: str) -> NoReturn:
        raise ValueError(constant)

    try:
        json.loads(reply, parse_constant=refuse)
    except (ValueError, RecursionError):
        return 0.0
    return 1.0


def tool_call(reply: str, case: Case) -> float:
    """The same functions with the same arguments, in any order. Where the answer calls none, nor may the reply."""
    return float(same_calls(calls_in(reply), case.tool_calls or calls_in(case.reference)))


def _final_number(text: str) -> Fraction | None:
    """The first after GSM8K's `####`, or else the last."""
    _, marked, after = text.rpartition("####")
    numbers = (_NUMBER.findall(after)[:1] if marked else []) or _NUMBER.findall(text)
    if not numbers:
        return None
    above, _, below = re.sub("[,$]", "", numbers[-1]).replace("\u2212", "-").partition("/")
    return Fraction(above) / int(below or 1)


METRICS: dict[Metric, Callable[[str, Case], float | None]] = {
    "exact_match": exact_match,
    "chrf": chrf,
    "final_number": final_number,
    "valid_json": valid_json,
    "tool_call": tool_call,
}
