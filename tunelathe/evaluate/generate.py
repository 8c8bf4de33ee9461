"""The step that has a model or an engine reply to every held-out prompt. Scoring the replies is another step."""

from tunelathe.data.predictions import REPLIES, write_rows
from tunelathe.data.tokens import Case, read_cases
from tunelathe.engines.build import model_folder
from tunelathe.engines.chat import BATCH_SIZE, Chat, Prompt, open_chat
from tunelathe.engines.session import Capacity
from tunelathe.errors import InputError
from tunelathe.evaluate.metrics import answers_of
from tunelathe.evaluate.self_check import cut_off_notices
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Generate

_SPARE_TOKENS = 256


def generate_replies(work: Generate, inputs: Inputs, context: Context) -> Result:
    """Each row holds the reply, and under `answers` both it and the held-out answer as metrics see them."""
    cases, folder = read_cases(inputs["eval"]), context.folder("replies")
    if not cases:
        return Result({"replies": write_rows(folder, REPLIES, [])})
    prompts = [Prompt(case.prompt_text, case.prompt_ids, case.tools) for case in cases]
    limit = work.max_new_tokens or _room_for([case.answer_ids for case in cases])
    context.notices += cut_off_notices(cases, work.max_new_tokens)
    tokens = max(len(prompt.ids) for prompt in prompts) + limit
    # A server's room is set before another tokenizer can be asked how much its prompts take.
    capacity = Capacity(BATCH_SIZE, 3 * tokens + _SPARE_TOKENS if work.retokenize else tokens)
    with open_chat(work.engine, model_folder(work, inputs, context), inputs["tokenizer"], context, capacity) as chat:
        if work.retokenize:
            prompts = [_own_prompt(case, chat) for case in cases]
            limit = work.max_new_tokens or max(
                limit, _room_for(chat.tokenizer.encode([case.reference for case in cases]))
            )
        replies = chat.ask_all(prompts, limit, context.progress)
    if refused := sum(not prompt.ids for prompt in prompts):
        context.notices.append(
            f"The earlier version's chat template refuses {refused} held-out rows, which count as wrong."
        )
    rows = []
    for case, (reply, stopped) in zip(cases, replies, strict=True):
        made, answer = answers_of(case, reply, chat.parser)
        rows.append(
            {"source": case.source, "prompt": case.prompt_text, "question": case.question, "reference": case.reference}
            | {"tool_calls": case.tool_calls, "reply": reply.raw, "stopped": stopped}
            | {"parsed": {"reasoning": reply.reasoning, "content": reply.content, "tool_calls": made.calls}}
            | {"compared": {"reply": made.text, "answer": answer.text}, "answers": [vars(made), vars(answer)]}
        )
    return Result({"replies": write_rows(folder, REPLIES, rows)})


def _room_for(answers: list[list[int]]) -> int:
    return max(map(len, answers)) * 3 // 2 + 4


def _own_prompt(case: Case, chat: Chat) -> Prompt:
    """A case's prompt under the template and the tokenizer of another model than it was made for."""
    if not case.messages:
        return Prompt(case.prompt_text, chat.tokenizer.encode([case.prompt_text])[0], case.tools)
    try:
        return chat.prompt(case.messages, case.tools, case.chat_template_kwargs)
    except InputError:
        return Prompt("", [])
