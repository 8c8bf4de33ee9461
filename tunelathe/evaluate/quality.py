"""The step that scores a model or an engine by generating a reply to every held-out prompt."""

import statistics
from collections.abc import Sequence
from typing import Any

from tunelathe.data.example import RowError
from tunelathe.data.predictions import write_predictions
from tunelathe.data.render import render
from tunelathe.data.tokens import Case, read_cases
from tunelathe.engines.session import Demand, Reply, Session, Tokenizer
from tunelathe.evaluate.metrics import METRICS
from tunelathe.evaluate.subject import open_subject, tokenizer_for
from tunelathe.evaluate.tool_calls import calls_in
from tunelathe.intervals import bootstrap
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.benchmark import Quality

_PROMPTS_AT_ONCE = 8
_SPARE_TOKENS = 256


def measure_quality(work: Quality, inputs: Inputs, context: Context) -> Result:
    cases = read_cases(inputs["eval"])
    if not cases:
        return Result({}, {"quality": None, "rows": 0})
    prompts, longest_answer = [case.prompt_ids for case in cases], max(len(case.answer_ids) for case in cases)
    limit = work.benchmark.max_new_tokens or longest_answer * 3 // 2 + 4
    tokens = max(map(len, prompts)) + limit
    # A server's room is set before another tokenizer can be asked how much its prompts take.
    demand = Demand(_PROMPTS_AT_ONCE, 3 * tokens + _SPARE_TOKENS if work.retokenize else tokens)
    with open_subject(work, inputs, context, demand) as session:
        tokenizer = tokenizer_for(session, inputs["tokenizer"])
        if work.retokenize:
            prompts = _own_prompts(cases, tokenizer, context.notices)
            own_longest = max(map(len, tokenizer.encode([case.reference for case in cases])))
            limit = work.benchmark.max_new_tokens or max(limit, own_longest * 3 // 2 + 4)
        replies = _replies(session, prompts, limit, context)
        texts = [tokenizer.decode(reply.token_ids) for reply in replies]
    metrics = work.benchmark.metrics
    # Where no answer calls a tool, any model that cannot call one would be perfect.
    unfit = () if any(case.tool_calls or calls_in(case.reference) for case in cases) else ("tool_call",)
    rows = [
        {"source": case.source, "prompt": case.prompt_text, "question": _question(case), "reference": case.reference}
        | {"tool_calls": case.tool_calls, "reply": text, "stopped": reply.stopped}
        | {"scores": {metric: None if metric in unfit else METRICS[metric](text, case) for metric in metrics}}
        for case, reply, text in zip(cases, replies, texts, strict=True)
    ]
    figures = _figures(rows, metrics)
    figures["sources"] = [
        {"source": source} | _figures([row for row in rows if row["source"] == source], metrics)
        for source in sorted({case.source for case in cases})
    ]
    return Result({"predictions": write_predictions(context.folder("predictions"), rows)}, figures)


def _own_prompts(cases: list[Case], tokenizer: Tokenizer, notices: list[str]) -> list[list[int]]:
    def text(case: Case) -> str:
        try:
            return render(tokenizer.template, case.messages, case.tools, True) if case.messages else case.prompt_text
        except RowError:
            return ""

    prompts = tokenizer.encode(list(map(text, cases)))
    if refused := prompts.count([]):
        notices.append(f"The earlier version's chat template refuses {refused} held-out rows, which count as wrong.")
    return prompts


def _replies(session: Session, prompts: list[list[int]], limit: int, context: Context) -> list[Reply]:
    order = sorted((index for index, prompt in enumerate(prompts) if prompt), key=lambda index: len(prompts[index]))
    replies: dict[int, Reply] = {}
    for start in range(0, len(order), _PROMPTS_AT_ONCE):
        context.progress(start, len(order), f"{start}/{len(order)} rows")
        batch = order[start : start + _PROMPTS_AT_ONCE]
        replies.update(zip(batch, session.generate([prompts[index] for index in batch], limit), strict=True))
    return [replies.get(index, Reply([])) for index in range(len(prompts))]


def _question(case: Case) -> str:
    return next((turn["content"] for turn in reversed(case.messages) if turn["role"] == "user"), case.prompt_text)


def _figures(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
    scores = {name: [row["scores"][name] for row in rows if row["scores"][name] is not None] for name in metrics}
    return {
        "quality": {name: statistics.fmean(values) if values else None for name, values in scores.items()},
        "intervals": {name: bootstrap(values) if values else None for name, values in scores.items()},
        "stopped": statistics.fmean(row["stopped"] for row in rows),
        "rows": len(rows),
    }
