"""Scores the replies that a training samples, by the same metrics as score held-out ones."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from tunelathe.backends.opening import open_chat_model
from tunelathe.data.replies import ReplyParser
from tunelathe.evaluation.generate import reply_row
from tunelathe.evaluation.judge import VERDICT_TOKENS, question_for, score_in
from tunelathe.inference.chat_model import ChatModel
from tunelathe.metrics.built_in import Answer, answers_of, built_in_score
from tunelathe.metrics.own import load_own_metrics, own_score
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.benchmark import JUDGE
from tunelathe.train.grpo.groups import Rewarder, SampledReply
from tunelathe.work.base import Context, Inputs
from tunelathe.work.kinds import JUDGES_INPUT, Rewards

_JUDGED_TOKENS = 8192
"""The context that a judge's engine is opened with."""


@contextlib.contextmanager
def open_rewards(rewards: Rewards, inputs: Inputs, context: Context) -> Iterator[Rewarder]:
    judges = {name.removeprefix(JUDGES_INPUT): path for name, path in inputs.items() if name.startswith(JUDGES_INPUT)}
    with contextlib.ExitStack() as stack:
        judge = None
        if rewards.judge:
            judge = stack.enter_context(open_chat_model(rewards.judge, judges, context, _JUDGED_TOKENS))
        yield _Rewarder(rewards, ChatTokenizer(inputs["tokenizer"]), judge)


class _Rewarder:
    def __init__(self, rewards: Rewards, tokenizer: ChatTokenizer, judge: ChatModel | None) -> None:
        self._rewards = rewards
        self._tokenizer = tokenizer
        self._parser = ReplyParser.of(tokenizer)
        self._own = load_own_metrics(rewards.quality)
        self._judge = judge

    def __call__(self, replies: Sequence[SampledReply]) -> list[float | None]:
        """Each reply's mean score by the metrics that apply to it."""
        rows = list(map(self._row, replies))
        rewards = []
        for reply, row, grade in zip(replies, rows, self._grades(rows), strict=True):
            made, answer = (Answer(**each) for each in row["answers"])
            scores = [
                grade if name == JUDGE else self._score(name, made, answer, reply)
                for name in self._rewards.quality.metrics
            ]
            counted = [score for score in scores if score is not None]
            rewards.append(statistics.fmean(counted) if counted else None)
        return rewards

    def _row(self, reply: SampledReply) -> dict[str, Any]:
        case = reply.prompt.case
        parsed = self._parser.parse(self._tokenizer.decode(reply.token_ids), case.prompt_text, case.tools)
        return reply_row(case, parsed, *answers_of(case, parsed, self._parser), stopped=True)

    def _score(self, name: str, made: Answer, answer: Answer, reply: SampledReply) -> float | None:
        case = reply.prompt.case
        if name not in self._own:
            return built_in_score(name, made, answer, is_answered=bool(case.reference or case.tool_calls))
        row = {"question": case.question} | reply.prompt.columns
        return own_score(name, self._own[name], made.text, answer.text, row, reply.prompt.place)

    def _grades(self, rows: list[dict[str, Any]]) -> list[float | None]:
        work = self._rewards.judge
        if not (work and self._judge and rows):
            return [None] * len(rows)
        questions = [question_for(row, work.rubric) for row in rows]
        verdicts = self._judge.answer(questions, work.max_new_tokens or VERDICT_TOKENS, lambda _: None)
        return [score_in(verdict.reply) for verdict in verdicts]
