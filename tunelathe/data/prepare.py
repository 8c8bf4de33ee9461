"""Draws, tokenizes and counts the stored rows as a stream, for the tokenize step, `plan` and `tunelathe data` alike."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tunelathe.data.answer_kinds import AnswerKindFinder
from tunelathe.data.example import Example, Rejection, RowError
from tunelathe.data.label_sequences import LabelSequencer
from tunelathe.data.label_survey import Survey
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.data.mix import draw_rows, training_order
from tunelathe.data.origins import origin_of
from tunelathe.data.report import Report
from tunelathe.data.sequences import Sequencer, Tokens
from tunelathe.data.stored_rows import StoredRows, StoredSource
from tunelathe.data.tokens import Case
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data


class Prepared(NamedTuple):
    """A row that is used. Without a tokenizer, it has only the tokens that its file gave it."""

    source: StoredSource
    example: Example
    tokens: Tokens

    @property
    def is_held_out(self) -> bool:
        return self.example.job == "held_out"


class Preparation:
    """Iterating over it gives each row that is used, eval sources first. After that, `report` accounts for all."""

    def __init__(self, rows: StoredRows, data: Data, tokenizer: ChatTokenizer | None) -> None:
        self.report = Report(rows.sources, data)
        self._rows = rows
        self._answers = AnswerKindFinder(tokenizer) if tokenizer else None
        self._data = data
        packs = self.report.objective == "pt"
        self._sequencer: Sequencer | LabelSequencer | None = None
        if isinstance(tokenizer, LabelTokenizer):
            survey = Survey(training_examples(rows, data))
            self._sequencer = LabelSequencer(tokenizer, data, survey)
            self.report.unfit_answers = survey.problems
            self.report.notices += survey.notices
            self.report.cut_to = f"the {tokenizer.settings.max_length:,} tokens that the classifier reads"
        elif tokenizer:
            self._sequencer = Sequencer(tokenizer, data, packs=packs)
        if tokenizer and tokenizer.has_plain_template and not packs:
            notice = "The model has no chat template, so it gets a plain one, which ships with it."
            self.report.notices.insert(0, notice)

    def __iter__(self) -> Iterator[Prepared]:
        sizes = []
        for source in self._rows.sources:
            before = self.report.training_rows
            yield from self._counted(source)
            if source.split == "train":
                sizes.append(self.report.training_rows - before)
        training = [source for source in self._rows.sources if source.split == "train"]
        self.report.order = training_order(sizes, training, self._data)
        if self._answers:
            self.report.answers = self._answers.kind
            self.report.trained_labels = self._answers.labels

    def _counted(self, source: StoredSource) -> Iterator[Prepared]:
        sequencer = self._sequencer
        examples = self._examples(source)
        tokenized = sequencer.tokenize(examples) if sequencer else ((row, Tokens(row.tokens or [])) for row in examples)
        for example, tokens in tokenized:
            if isinstance(tokens, RowError):
                self.report.eval_rows_left_out += example.job == "held_out"
                self.report.reject(source, tokens.at(example.source, example.line))
                continue
            renderer = sequencer.renderer if example.text and isinstance(sequencer, Sequencer) else None
            if renderer and example.text and renderer.spelt_control_token(example.text):
                self.report.flag("control_tokens", example)
            self.report.count(source, example, tokens)
            if self._answers:
                self._answers.add(example, tokens)
            yield Prepared(source, example, tokens)

    def _examples(self, source: StoredSource) -> Iterator[Example]:
        """A source's usable rows, of those that are drawn. The report gets the others."""
        drawn = self._draw(source, source.samples) if source.samples else None
        seen = set(source.seen_rows)
        for number, row in enumerate(self._rows.read(source)):
            if drawn is not None and number not in drawn:
                continue
            if isinstance(row, Rejection):
                self.report.reject(source, row)
            elif row.is_unanswered:
                self.report.eval_rows_lost += row.job == "held_out"
            elif number in seen:
                self.report.leave_unscored(row)
            else:
                if source.system is not None and row.messages and row.system is None:  # as `serve` would ask it
                    row.messages.insert(0, {"role": "system", "content": source.system})
                yield row

    def _draw(self, source: StoredSource, wanted: int) -> set[int]:
        """Row numbers, drawn until `wanted` are usable. Looking first costs less than tokenizing every row."""
        job = "training" if source.split == "train" else "held_out"
        passed_over = [
            isinstance(row, Rejection) or row.is_unanswered or row.job != job for row in self._rows.read(source)
        ]
        for number in source.seen_rows:
            passed_over[number] = True
        drawn = draw_rows(passed_over, wanted, self._data.seed)
        tested: set[int] = set()
        ahead = wanted
        while self._sequencer and not drawn <= tested and len(drawn) < len(passed_over):
            untested = draw_rows(passed_over, ahead, self._data.seed) - tested
            tested |= untested
            numbers = {number for number in untested if not passed_over[number]}
            rows = enumerate(self._rows.read(source))
            examples = (row for number, row in rows if number in numbers and isinstance(row, Example))
            for number, (_, tokens) in zip(sorted(numbers), self._sequencer.tokenize(examples), strict=True):
                passed_over[number] = isinstance(tokens, RowError)
            drawn = draw_rows(passed_over, wanted, self._data.seed)
            ahead *= 2
        return drawn


def training_examples(rows: StoredRows, data: Data) -> Iterator[Example]:
    """The rows that are drawn for training, before any tokenizer has a say."""
    return (row.example for row in Preparation(rows, data, None) if not row.is_held_out)


class ScoredRows:
    """Collects the case of each row that has an answer to score a reply by. Without a tokenizer there are none."""

    def __init__(self, tokenizer: ChatTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self.cases: list[Case] = []
        self.origins: list[dict[str, Any]] = []
        self.columns: list[dict[str, Any]] = []

    def add(self, row: Prepared) -> None:
        case = self._tokenizer and _case(row, self._tokenizer)
        if case:
            self.cases.append(case)
            self.origins.append(origin_of(row.example.source, row.example.line, row.example.columns))
            self.columns.append(row.example.columns)


def _case(row: Prepared, tokenizer: ChatTokenizer) -> Case | None:
    _, _, last, prompt, answer = row.tokens
    if last:
        *messages, reply = last.messages
        calls = [call["function"] for call in reply.get("tool_calls", ())]
        asked = (messages, row.example.tools, calls, last.options)
        return Case(row.source.number, last.prompt, prompt, answer, reply["content"], *asked)
    if len(prompt) < 2:
        return None
    reference = tokenizer.decode([token for token in answer if token not in tokenizer.stop_ids])
    return Case(row.source.number, tokenizer.decode(prompt), prompt, answer, reference)
