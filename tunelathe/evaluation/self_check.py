"""Scores the held-out answers, rendered as trained, as if they were replies.

A model that has learned its rows perfectly writes just those. If a metric does not give them full marks, its figure
would be false for every model, so the run stops before it trains.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tunelathe.data.origins import ORIGINS, place_of
from tunelathe.data.predictions import stream_rows
from tunelathe.data.replies import ReplyParser
from tunelathe.data.tokenize import tokenize
from tunelathe.data.tokens import Case, read_cases
from tunelathe.errors import InputError
from tunelathe.metrics.built_in import METRICS, Answer, answers_of
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Tokenize

UNREADABLE_CALLS = (
    "tool_call cannot be scored, because this chat template writes no tool calls that can be read back. "
    "Use a model or a model.chat_template that does."
)
_FULL_MARKS = 1 - 1e-9
_SHOWN_CHARACTERS = 300


def tokenize_and_check(work: Tokenize, inputs: Inputs, context: Context) -> Result:
    """The tokenize step. Planning has checked only the first rows of a large source."""
    result = tokenize(work, inputs, context)
    if not work.metrics:
        return result
    cases = read_cases(result.outputs["eval"])
    origins = list(stream_rows(result.outputs["origins"] / ORIGINS))
    tokenizer = ChatTokenizer(result.outputs["tokenizer"])
    if problems := scoring_problems(cases, origins, tokenizer, work.metrics):
        raise InputError("\n".join(problems))
    return result


def scoring_problems(
    cases: Sequence[Case], origins: Sequence[Mapping[str, Any]], tokenizer: ChatTokenizer, metrics: Sequence[str]
) -> list[str]:
    """A problem for each metric that would fail a perfect model. `origins` gives each case's file and line."""
    if not (cases and metrics):
        return []
    parser = ReplyParser.of(tokenizer)
    failures: dict[str, list[tuple[str, Case, str, Answer]]] = {}
    for origin, case in zip(origins, cases, strict=True):
        if case.answer_ids[-1] not in tokenizer.stop_ids:  # it was cut to data.max_length, which has its own notice
            continue
        written = tokenizer.decode(case.answer_ids[:-1])
        reply, answer = answers_of(case, parser.parse(written, case.prompt_text, case.tools), parser)
        for metric in metrics:
            is_same = metric == "chrf" and reply.text == answer.text  # which spares the slowest metric
            if not is_same and (score := METRICS[metric](reply, answer)) is not None and score < _FULL_MARKS:
                failures.setdefault(metric, []).append((place_of(origin), case, written, reply))
    return [_problem(metric, rows, len(cases), parser) for metric, rows in failures.items()]


def cut_off_notices(cases: Sequence[Case], max_new_tokens: int | None) -> list[str]:
    if not max_new_tokens or not (count := sum(len(case.answer_ids) - 1 > max_new_tokens for case in cases)):
        return []
    return [
        f"{count:,} of {len(cases):,} held-out answers take more than the {max_new_tokens:,} tokens of "
        "benchmark.max_new_tokens, so a right reply to them is cut off. Raise it, or leave it out."
    ]


def _problem(metric: str, rows: list[tuple[str, Case, str, Answer]], total: int, parser: ReplyParser) -> str:
    origin, case, written, reply = rows[0]
    if case.tool_calls and not parser.reads_calls:
        remedy = UNREADABLE_CALLS
    elif metric == "valid_json" and not case.tool_calls:
        remedy = "The answer is not strict JSON. Repair such rows, or choose another metric."
    else:
        remedy = "The chat template or the tokenizer changes it. Repair or remove such rows, or choose another metric."
    facts = {
        "question": case.question,
        "answer": case.tool_calls or case.reference,
        "trained as": written,
        "read back as": reply.calls or reply.text,
    }
    return (
        f"{metric} would not give full marks to a perfect model, on {len(rows):,} of {total:,} held-out rows. "
        f"The first is {origin}. {remedy}"
        + "".join(f"\n  {label + ':':<14}{value!r:.{_SHOWN_CHARACTERS}}" for label, value in facts.items())
    )
