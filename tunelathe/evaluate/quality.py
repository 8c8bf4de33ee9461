"""The step that scores a model or an engine by generating a reply to every held-out prompt."""

import statistics
from collections.abc import Sequence
from typing import Any

from tunelathe.data.predictions import write_predictions
from tunelathe.data.replies import ReplyParser
from tunelathe.data.tokens import Case, read_cases
from tunelathe.engines.session import Demand, Reply, Session
from tunelathe.evaluate.metrics import METRICS, answers_of
from tunelathe.evaluate.self_check import cut_off_notices
from tunelathe.evaluate.subject import open_subject, tokenizer_for
from tunelathe.intervals import bootstrap
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import Tokenizer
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
    context.notices += cut_off_notices(cases, work.benchmark.max_new_tokens)
    tokens = max(map(len, prompts)) + limit
    # A server's room is set before another tokenizer can be asked how much its prompts take.
    demand = Demand(_PROMPTS_AT_ONCE, 3 * tokens + _SPARE_TOKENS if work.retokenize else tokens)
    with open_subject(work, inputs, context, demand) as session:
        tokenizer = tokenizer_for(session, inputs["tokenizer"])
        parser, asked = ReplyParser.of(tokenizer), [case.prompt_text for case in cases]
        if work.retokenize:
            prompts = tokenizer.encode(asked := _own_prompts(cases, tokenizer, context.notices))
            own_longest = max(map(len, tokenizer.encode([case.reference for case in cases])))
            limit = work.benchmark.max_new_tokens or max(limit, own_longest * 3 // 2 + 4)
        replies = _replies(session, prompts, limit, context)
        texts = [tokenizer.decode(reply.token_ids) for reply in replies]
    parsed = [parser.parse(text, prompt, case.tools) for text, prompt, case in zip(texts, asked, cases, strict=True)]
    pairs = [answers_of(case, reply, parser) for case, reply in zip(cases, parsed, strict=True)]
    metrics = work.benchmark.metrics
    # Where no answer calls a tool, any model that cannot call one would be perfect.
    unfit = () if any(answer.calls for _, answer in pairs) else ("tool_call",)
    rows = [
        {"source": case.source, "prompt": case.prompt_text, "question": case.question, "reference": case.reference}
        | {"tool_calls": case.tool_calls, "reply": read.raw, "stopped": reply.stopped}
        | {"parsed": {"reasoning": read.reasoning, "content": read.content, "tool_calls": made.calls}}
        | {"compared": {"reply": made.text, "answer": answer.text}}
        | {"scores": {metric: None if metric in unfit else METRICS[metric](made, answer) for metric in metrics}}
        for case, reply, read, (made, answer) in zip(cases, replies, parsed, pairs, strict=True)
    ]
    figures = _figures(rows, metrics)
    figures["sources"] = [
        {"source": source} | _figures([row for row in rows if row["source"] == source], metrics)
        for source in sorted({case.source for case in cases})
    ]
    return Result({"predictions": write_predictions(context.folder("predictions"), rows)}, figures)


def _own_prompts(cases: list[Case], tokenizer: Tokenizer, notices: list[str]) -> list[str]:
    def text(case: Case) -> str:
        if not case.messages:
            return case.prompt_text
        try:
            options = case.chat_template_kwargs
            return tokenizer.template.render(case.messages, prompt=True, tools=case.tools, options=options)
        except TemplateRefusal:
            return ""

    prompts = list(map(text, cases))
    if refused := prompts.count(""):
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


def _figures(rows: Sequence[dict[str, Any]], metrics: Sequence[str]) -> dict[str, Any]:
    scores = {name: [row["scores"][name] for row in rows if row["scores"][name] is not None] for name in metrics}
    return {
        "quality": {name: statistics.fmean(values) if values else None for name, values in scores.items()},
        "intervals": {name: bootstrap(values) if values else None for name, values in scores.items()},
        "stopped": statistics.fmean(row["stopped"] for row in rows),
        "rows": len(rows),
    }
