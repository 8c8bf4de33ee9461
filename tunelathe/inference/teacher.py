"""Asks a model as a teacher: under its own system prompt, and never twice for one prompt."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from tunelathe.data.fences import unfenced
from tunelathe.data.replies import ParsedReply
from tunelathe.files import canonical_json, sha256
from tunelathe.inference.chat_model import ChatAnswer, ChatModel, Question
from tunelathe.inference.session import BATCH_SIZE
from tunelathe.progress import OnProgress, Progress
from tunelathe.work.base import Answers
from tunelathe.work.kinds import Teaching

_AROUND_AN_ANSWER = " \t\r\n\"'`*."
_MOST_AROUND_JSON = 200  # characters. More are an explanation, in which the JSON is only an example.


class TaughtSpelling:
    """Takes JSON out of its fence, and spells an allowed answer as the list does.

    That is what the student learns, and what the teacher's own score and an audit are of.
    """

    def __init__(self, allowed: Sequence[str]) -> None:
        self._listed = {_plain(answer): answer for answer in allowed}

    def __call__(self, answered: ChatAnswer) -> ChatAnswer:
        bare = unfenced(answered.reply, _MOST_AROUND_JSON)
        text = self._listed.get(_plain(bare), bare)
        if text == answered.reply:
            return answered
        reply = ParsedReply(text)
        vars(reply).update(vars(answered.reply), content=text)
        return dataclasses.replace(answered, reply=reply)


class TeacherChatModel:
    def __init__(self, chat_model: ChatModel, teaching: Teaching, answers: Answers) -> None:
        self._asker, self._teaching, self._answers = chat_model, teaching, answers
        self.parser, self.defaults = chat_model.parser, chat_model.defaults
        self._spelling = TaughtSpelling(teaching.answers)

    def answer(self, questions: Sequence[Question], limit: int, progress: OnProgress) -> list[ChatAnswer]:
        return list(map(self._spelling, self._answer(list(map(self._with_own_system, questions)), limit, progress)))

    def _answer(self, questions: list[Question], limit: int, progress: OnProgress) -> list[ChatAnswer]:
        if self._teaching.weights is None:  # an endpoint stores its answers itself
            return self._asker.answer(questions, limit, progress)
        asked_as = [self._teaching.weights, self.defaults.model_dump(), limit]
        keys = [sha256(canonical_json([*asked_as, vars(question)])) for question in questions]
        distinct = dict(zip(keys, questions, strict=True))
        found = {key: stored for key in distinct if (stored := self._answers.get(key))}
        waiting = sorted((key for key in distinct if key not in found), key=lambda key: distinct[key].most_tokens)
        for start in range(0, len(waiting), BATCH_SIZE):
            progress(Progress(done=len(found), total=len(distinct), unit="row"))
            batch = waiting[start : start + BATCH_SIZE]
            answers = self._asker.answer([distinct[key] for key in batch], limit, lambda _: None)
            for key, answered in zip(batch, answers, strict=True):
                self._answers[key] = found[key] = _as_json(answered)
        return [_from_json(found[key]) for key in keys]

    def _with_own_system(self, question: Question) -> Question:
        if self._teaching.system is None or not question.messages:
            return question
        turns = question.messages[question.messages[0]["role"] == "system" :]
        return dataclasses.replace(question, messages=[{"role": "system", "content": self._teaching.system}, *turns])


def _plain(answer: str) -> str:
    return answer.strip(_AROUND_AN_ANSWER).casefold() or answer.strip()


def _as_json(answered: ChatAnswer) -> dict[str, Any]:
    return vars(answered) | {"reply": str(answered.reply), "parts": vars(answered.reply), "evidence": None}


def _from_json(stored: dict[str, Any]) -> ChatAnswer:
    vars(reply := ParsedReply(stored["reply"])).update(stored["parts"])
    return ChatAnswer(reply, stored["stopped"], stored["refusal"], stored.get("is_truncated", False))
