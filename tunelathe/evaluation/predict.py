"""The step that replies to every row of a file, in bounded memory, and continues where a killed try left off."""

import itertools
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.backends.opening import open_chat_model
from tunelathe.data.predictions import REPLIES, line_of, stream_rows
from tunelathe.data.tokens import CASES, Case
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.chat_model import ChatAnswer, ChatModel, Question, refusal_notices, truncation_notices
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Predict

_ROWS_AT_ONCE = 256  # fixed, since a row's neighbours in a batch can change its reply's last bits
_LEAST_SECONDS_BETWEEN_SAVES, _MOST_TIME_SAVING = 2, 0.02


def predict_replies(work: Predict, inputs: Inputs, context: Context) -> Result:
    """Write a line for each row: its reply, or null where it has no question or got no usable answer."""
    folder = context.folder("replies")
    limit = work.max_new_tokens or Defaults.model_validate(work.defaults or {}).reply_cap
    total = longest = 0
    for question in _questions(inputs["eval"]):
        total += 1
        longest = max(longest, question.most_tokens if question else 0)
    done = continued = _restore(folder, context)
    waiting = itertools.islice(_questions(inputs["eval"]), done, None)
    with (
        open_chat_model(work, inputs, context, longest + limit) as chat_model,
        (folder / REPLIES).open("ab", 0) as file,
    ):
        due = time.monotonic() + _LEAST_SECONDS_BETWEEN_SAVES

        def progress(event: Progress) -> None:
            context.progress(Progress(done=done + event.done, total=total, unit="row"))

        size = _rows_at_once(chat_model)
        while chunk := list(itertools.islice(waiting, size)):
            answers = iter(chat_model.answer([question for question in chunk if question], limit, progress))
            file.write(b"".join(line_of(_row(next(answers)) if question else {"reply": None}) for question in chunk))
            done += len(chunk)
            if (start := time.monotonic()) > due:
                _save(folder, done, context)
                due = start + max(_LEAST_SECONDS_BETWEEN_SAVES, (time.monotonic() - start) / _MOST_TIME_SAVING)
    context.notices += _notices(folder / REPLIES)
    return Result({"replies": folder}, {"rows": total, "continued_at": continued})


def _rows_at_once(chat_model: ChatModel) -> int:
    """A classifier takes more, since it needs many rows of each length to keep the cores busy."""
    if isinstance(chat_model, LocalChatModel) and chat_model.session.reply_tokens:
        return chat_model.session.batch_size(0)
    return _ROWS_AT_ONCE


def _notices(replies: Path) -> list[str]:
    refusals = []
    marks = Counter[str]()
    for row in stream_rows(replies):
        refusals += [row["refusal"]] if "refusal" in row else []
        marks.update(row.keys())
    notices = refusal_notices(refusals, "have no reply") + truncation_notices(marks["is_truncated"])
    if cut := marks["is_cut"]:
        notices.append(f"{cut:,} replies were cut off, as `cut_off` marks. Raise benchmark.max_new_tokens.")
    return notices


def _questions(folder: Path) -> Iterator[Question | None]:
    return (row and Question.of(Case(**row)) for row in stream_rows(folder / CASES))


def _row(answered: ChatAnswer) -> dict[str, Any]:
    if answered.refusal:
        return {"reply": None, "refusal": answered.refusal}
    row: dict[str, Any] = {"reply": str(answered.reply)} | ({} if answered.stopped else {"is_cut": True})
    row |= {"evidence": answered.evidence} if answered.evidence else {}
    row |= {"is_truncated": True} if answered.is_truncated else {}
    return row | ({"tool_calls": answered.reply.calls} if answered.reply.calls else {})


def _save(folder: Path, done: int, context: Context) -> None:
    """Store a copy, since a local store links to the file that it is given, and this one still grows."""
    shutil.copyfile(folder / REPLIES, (copy := context.folder("checkpoint")) / REPLIES)
    context.checkpoints.save(done, copy)
    shutil.rmtree(copy)


def _restore(folder: Path, context: Context) -> int:
    """Bring back the replies of an earlier try, and count them."""
    if not context.checkpoints.load(saved := context.scratch / "saved"):
        return 0
    shutil.copyfile(saved / REPLIES, folder / REPLIES)
    return sum(1 for _ in stream_rows(folder / REPLIES))
