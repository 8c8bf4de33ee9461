"""The step in which a teacher answers the prompts of one source."""

import itertools
from collections import Counter
from collections.abc import Iterator

from tunelathe.backends.opening import open_chat_model
from tunelathe.data.example import Example
from tunelathe.data.fetch import fetched_source
from tunelathe.data.predictions import line_of
from tunelathe.data.rows import shaped_rows
from tunelathe.data.taught import LEFT_OUT_ROWS, TAUGHT_ROWS, TaughtShaper, logged_reply, question_key, taught_row
from tunelathe.errors import InputError
from tunelathe.inference.chat_model import DEFAULT_NEW_TOKENS, ChatAnswer, Question
from tunelathe.inference.endpoint import answer_in
from tunelathe.inference.teacher import TaughtSpelling
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Label

_PROMPTS_AT_ONCE = 4096
_REASONS = {
    "refused": "were refused or unusable",
    "cut_off": "were cut off at teacher.max_new_tokens",
    "empty": "were empty",
    "not_allowed": "were not among teacher.answers",
}
_REMEDIES = {
    "refused": "Check the prompts, and the teacher's limits.",
    "cut_off": "Raise teacher.max_new_tokens, or ask for shorter answers in teacher.system.",
    "empty": "Check teacher.system.",
    "not_allowed": "Have teacher.system list the answers, and ask for nothing else.",
}


def label_prompts(work: Label, inputs: Inputs, context: Context) -> Result:
    """Each different prompt gets a line in one of two files: with its answer, or with why that was left out."""
    folder, limit = context.folder("rows"), work.max_new_tokens or DEFAULT_NEW_TOKENS
    allowed = work.teaching.answers if work.teaching else []
    as_taught = TaughtSpelling(allowed)
    sizes = [_question(example).most_tokens for example in _unanswered(work, inputs)]
    waiting, done, faults, first = _unanswered(work, inputs), 0, Counter[str](), ""

    def progress(event: Progress) -> None:
        context.progress(Progress(done=done + event.done, total=len(sizes), unit="prompt"))

    with (
        open_chat_model(work, inputs, context, max(sizes, default=0) + limit) as chat_model,
        (folder / TAUGHT_ROWS).open("wb") as kept,
        (folder / LEFT_OUT_ROWS).open("wb") as left_out,
    ):
        while examples := list(itertools.islice(waiting, _PROMPTS_AT_ONCE)):
            new = [_question(example) for example in examples if logged_reply(example) is None]
            answers = iter(chat_model.answer(new, limit, progress) if new else ())
            for example in examples:
                logged = logged_reply(example)
                answered = next(answers) if logged is None else as_taught(answer_in(logged, example.tools))
                text, calls = answered.reply.content.strip(), answered.reply.tool_calls
                answer = {"role": "assistant", "content": text}
                if fault := _fault(answered, allowed):
                    faults[fault] += 1
                    first = first or f"{example.origin}: {answered.refusal or repr(text[:100])}"
                    left_out.write(line_of(taught_row(example, answer) | {"reason": fault}))
                else:
                    kept.write(line_of(taught_row(example, answer | ({"tool_calls": calls} if calls else {}))))
            done += len(examples)
            if faults.total() == len(sizes) or faults.total() > work.max_left_out * len(sizes):
                remedy = _REMEDIES[faults.most_common(1)[0][0]]
                raise InputError(
                    f"{_account(faults, done)} At most {work.max_left_out:.0%} may be left out, which "
                    f"teacher.max_left_out sets. {remedy} The first is for {first}"
                )
    if faults:
        context.notices.append(f"{_account(faults, done)} They are left out. The first is for {first}")
    return Result({"rows": folder}, {"prompts": done, "answers": done - faults.total(), "left_out": dict(faults)})


def _account(faults: Counter[str], answers: int) -> str:
    counts = ", ".join(f"{count:,} {_REASONS[fault]}" for fault, count in faults.items())
    return f"Of the teacher's {answers:,} answers, {counts}."


def _unanswered(work: Label, inputs: Inputs) -> Iterator[Example]:
    source, paths = fetched_source(inputs["files"], work.split, work.number, work.source)
    seen = set()
    for example in shaped_rows(paths, source, TaughtShaper(source, None), []):
        if isinstance(example, Example) and example.is_taught:
            key = question_key(example.messages[:-1], example.tools, example.chat_template_kwargs)
            if key not in seen:
                seen.add(key)
                yield example


def _question(example: Example) -> Question:
    return Question(example.messages[:-1], example.tools, example.chat_template_kwargs)


def _fault(answered: ChatAnswer, allowed: list[str]) -> str | None:
    found = {
        "refused": answered.refusal,
        "cut_off": not answered.stopped,
        "empty": not (answered.reply.content.strip() or answered.reply.tool_calls),
        "not_allowed": allowed and answered.reply not in allowed,
    }
    return next((fault for fault, holds in found.items() if holds), None)
