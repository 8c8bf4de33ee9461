"""The step that scores a model or an engine by generating a reply to every held-out prompt."""

import json
import statistics

from tunelathe.data.tokens import read_cases
from tunelathe.engines.session import Demand, Reply
from tunelathe.evaluate.metrics import METRICS
from tunelathe.evaluate.subject import open_subject
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.benchmark import Quality

_PROMPTS_AT_ONCE = 8


def measure_quality(work: Quality, inputs: Inputs, context: Context) -> Result:
    cases = read_cases(inputs["eval"])
    if not cases:
        return Result({}, {"quality": None, "rows": 0})
    tokenizer = ChatTokenizer(inputs["tokenizer"])
    limit = work.benchmark.max_new_tokens or max(len(case.answer_ids) for case in cases) * 3 // 2 + 4
    order = sorted(range(len(cases)), key=lambda index: len(cases[index].prompt_ids))
    replies: dict[int, Reply] = {}
    demand = Demand(_PROMPTS_AT_ONCE, len(cases[order[-1]].prompt_ids) + limit)
    with open_subject(work, inputs, context, demand) as session:
        for start in range(0, len(order), _PROMPTS_AT_ONCE):
            context.progress(start, len(order), f"{start}/{len(order)} rows")
            batch = order[start : start + _PROMPTS_AT_ONCE]
            replies.update(zip(batch, session.generate([cases[i].prompt_ids for i in batch], limit), strict=True))
    texts = [tokenizer.decode(replies[index].token_ids) for index in range(len(cases))]
    scores = [
        {metric: METRICS[metric](text, case.reference) for metric in work.benchmark.metrics}
        for text, case in zip(texts, cases, strict=True)
    ]
    predictions = context.folder("predictions")
    with (predictions / "predictions.jsonl").open("w", encoding="utf-8") as file:
        for index, case in enumerate(cases):
            row = {"prompt": case.prompt_text, "reference": case.reference, "reply": texts[index]}
            file.write(json.dumps(row | {"stopped": replies[index].stopped, "scores": scores[index]}) + "\n")
    return Result(
        {"predictions": predictions},
        {
            "quality": {metric: statistics.fmean(row[metric] for row in scores) for metric in work.benchmark.metrics},
            "stopped": statistics.fmean(reply.stopped for reply in replies.values()),
            "rows": len(cases),
        },
    )
