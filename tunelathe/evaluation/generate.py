"""The step that has a model or an engine reply to every held-out prompt. Scoring the replies is another step."""

import json
from typing import Any

from tunelathe.backends.opening import open_chat_model
from tunelathe.data.predictions import REPLIES, write_rows
from tunelathe.data.replies import ParsedReply
from tunelathe.data.tokens import Case, read_cases
from tunelathe.evaluation.self_check import cut_off_notices
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.chat_model import (
    DEFAULT_NEW_TOKENS,
    ChatAnswer,
    ChatModel,
    Question,
    refusal_notices,
    truncation_notices,
)
from tunelathe.inference.prompts import Prompt, last_question
from tunelathe.metrics.built_in import Answer, answers_of
from tunelathe.progress import OnProgress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Generate

_CALL_MARKS = "<tool_call> </tool_call> " * 2  # as long as what any template writes around a call


def generate_replies(work: Generate, inputs: Inputs, context: Context) -> Result:
    """Each row holds the reply, and under `answers` both it and the held-out answer as metrics see them."""
    cases, folder = read_cases(inputs["eval"]), context.folder("replies")
    if not cases:
        return Result({"replies": write_rows(folder, REPLIES, [])})
    context.notices += cut_off_notices(cases, work.max_new_tokens)
    with open_chat_model(work, inputs, context, _most_tokens(work, cases)) as chat_model:
        replies = _ask(work, cases, chat_model, context.progress)
    context.notices += refusal_notices([each.refusal for each in replies], "count as wrong")
    context.notices += truncation_notices(sum(each.is_truncated for each in replies))
    rows = []
    for case, answered in zip(cases, replies, strict=True):
        made, answer = answers_of(case, answered.reply, chat_model.parser)
        row = reply_row(case, answered.reply, made, answer, stopped=answered.stopped)
        rows.append(row | ({"evidence": answered.evidence} if answered.evidence else {}))
    return Result({"replies": write_rows(folder, REPLIES, rows)})


def reply_row(case: Case, reply: ParsedReply, made: Answer, answer: Answer, *, stopped: bool) -> dict[str, Any]:
    """A stored reply. `made` is that reply as metrics see it."""
    return {
        "source": case.source,
        "prompt": case.prompt_text,
        "question": case.question,
        "reference": case.reference,
        "tool_calls": case.tool_calls,
        "reply": reply.raw,
        "stopped": stopped,
        "parsed": {"reasoning": reply.reasoning, "content": reply.content, "tool_calls": made.calls},
        "compared": {"reply": made.text, "answer": answer.text},
        "answers": [vars(made), vars(answer)],
    }


def _ask(work: Generate, cases: list[Case], chat_model: ChatModel, progress: OnProgress) -> list[ChatAnswer]:
    # For an endpoint, a limit that followed the rows would have stored answers asked again.
    if not isinstance(chat_model, LocalChatModel):
        return chat_model.answer(list(map(Question.of, cases)), work.max_new_tokens or DEFAULT_NEW_TOKENS, progress)
    answers = [case.answer_ids for case in cases]
    if work.retokenize:
        limit = work.max_new_tokens or room_for(answers + chat_model.tokenizer.encode(list(map(_written, cases))))
        return chat_model.answer(list(map(Question.of, cases)), limit, progress)
    prompts = [
        Prompt(case.prompt_text, case.prompt_ids, case.tools, question=last_question(case.messages)) for case in cases
    ]
    return chat_model.ask_all(prompts, work.max_new_tokens or room_for(answers), progress)


def _most_tokens(work: Generate, cases: list[Case]) -> int:
    answers = [case.answer_ids for case in cases]
    if not work.retokenize:
        return max(len(case.prompt_ids) for case in cases) + (work.max_new_tokens or room_for(answers))
    answers += [list(_written(case).encode()) for case in cases]
    return max(Question.of(case).most_tokens for case in cases) + (work.max_new_tokens or room_for(answers))


def _written(case: Case) -> str:
    """Text that takes at least as many tokens as the answer does."""
    return case.reference + "".join(json.dumps(call, indent=1) + _CALL_MARKS for call in case.tool_calls)


def room_for(answers: list[list[int]]) -> int:
    return max(map(len, answers)) * 3 // 2 + 4
