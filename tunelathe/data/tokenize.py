"""The step that turns fetched files into training tokens, held-out cases, and an account of every row left out."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.defaults import DEFAULTS_FILE
from tunelathe.data.limits import longest_sequence, model_length_problems, vocabulary_problems
from tunelathe.data.predictions import COLUMNS, write_rows
from tunelathe.data.prepare import Prepared, prepare
from tunelathe.data.replies import ReplyParser
from tunelathe.data.sequences import ID_BYTES, Sequencer, Tokens
from tunelathe.data.tokens import (
    SEQUENCES,
    Case,
    Packed,
    SequenceWriter,
    TokenizedExamples,
    write_cases,
    write_sequences,
)
from tunelathe.data.trained_answers import LABELS_FILE, MOST_LABELS, LabelFinder, longest_answer, reply_cap
from tunelathe.data.validation import ValidationSplit
from tunelathe.data.values import shown_json
from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.models.folder import CONFIG
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Tokenize

CASE_ORIGINS = "cases.json"
_FIGURES = ("train_rows", "eval_rows", "validation_rows", "rejected_rows", "model_labelled")


class _Scored:
    """Rows that are scored: the sequences for a loss, and the cases for replies."""

    def __init__(self, writer: SequenceWriter, *, has_cases: bool) -> None:
        self.writer, self._has_cases = writer, has_cases
        self.origins: list[str] = []
        self._cases: list[Case] = []
        self._columns: list[dict[str, Any]] = []

    def add(self, row: Prepared, sequencer: Sequencer) -> None:
        assert row.tokens
        self.writer.add(row.tokens.sequences)
        if self._has_cases and (case := sequencer.case(row.source, row.example, row.tokens)):
            self._cases.append(case)
            self.origins.append(row.example.origin)
            self._columns.append(shown_json(row.example.columns))

    def save(self, cases: Path, columns: Path) -> None:
        write_cases(cases, self._cases)
        write_rows(columns, COLUMNS, self._columns)


class _Answers:
    """The longest answer of any row, and the labels of the training rows."""

    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self.longest = 0
        self.finder = LabelFinder()
        self._parse = functools.lru_cache(MOST_LABELS)(ReplyParser.of(tokenizer).parse_answer)

    def add(self, tokens: Tokens, *, is_eval: bool) -> None:
        for sequence in tokens.sequences:
            if sequence.desirable:
                self.longest = max(self.longest, longest_answer(sequence.trained))
        if tokens.last and not (is_eval or self.finder.is_ruled_out):
            self.finder.add(self._parse(tokens.last.messages[-1]["content"]).content)


def tokenize(work: Tokenize, inputs: Inputs, context: Context) -> Result:
    tokenizer = ChatTokenizer(inputs["tokenizer"], work.chat_template, added_tokens=work.added_tokens)
    outputs = {name: context.folder(name) for name in ("train", "eval", "columns", "report", "tokenizer", "defaults")}
    tokenizer.save(outputs["tokenizer"])
    block, validation = work.data.max_length if work.objective == "pt" else None, ValidationSplit()
    answers = _Answers(tokenizer)
    with write_sequences(outputs["train"]) as train, write_sequences(outputs["eval"]) as writer:
        held_out = _Scored(writer, has_cases=not block)

        def take(row: Prepared, sequencer: Sequencer | None) -> None:
            assert row.tokens and sequencer
            if row.is_eval:
                held_out.add(row, sequencer)
            else:
                train.add(row.tokens.sequences)
            answers.add(row.tokens, is_eval=row.is_eval)
            if work.validation:
                validation.add(row)
            if (rows := train.examples + writer.examples) % 1000 == 0:
                context.progress(Progress(done=rows, unit="row"))

        report = prepare(inputs["files"], work.data, work.objective, tokenizer, take, taught=inputs)
    config, counts = read_json(inputs["tokenizer"] / CONFIG), {}
    if work.validation and not report.problems():
        taken, report.order = validation.split(report.order)
        outputs |= _write_validation(taken, Sequencer(tokenizer, work.data, packs=bool(block)), block, context)
        counts = {"validation_rows": len(taken)}
    document: dict[str, Any] = report.as_json() | counts
    problems = report.problems() + model_length_problems(longest_sequence(document, work.data, work.objective), config)
    if problems := problems + vocabulary_problems(tokenizer, config, max(train.largest_id, writer.largest_id)):
        raise InputError("\n".join(problems))
    held_out.save(outputs["eval"], outputs["columns"])
    write_json(outputs["report"] / CASE_ORIGINS, held_out.origins)
    if (rows := report.order) is not None or block:
        train, rows = _rewrite(outputs["train"], rows, block, context.folder("unmixed"))
    if block:
        _rewrite(outputs["eval"], None, block, context.folder("unpacked"))
    report.save_origins(outputs["report"], rows)
    write_json(outputs["report"] / "report.json", document)
    write_json(outputs["defaults"] / DEFAULTS_FILE, document["defaults"])
    write_json(outputs["report"] / LABELS_FILE, answers.finder.labels)
    context.notices += document["notices"]
    metrics = {name: document[name] for name in _FIGURES if name in document}
    cap = reply_cap(min(answers.longest, work.data.max_length))
    metrics["defaults"] = document["defaults"] | {"max_new_tokens": cap}
    metrics |= {"eval_rows_left_out": report.eval_rows_left_out, "stop_tokens": tokenizer.stops}
    return Result(outputs, metrics | {"tokens": train.tokens, "trained_tokens": train.trained_tokens})


def _write_validation(
    rows: list[Prepared], sequencer: Sequencer, block: int | None, context: Context
) -> dict[str, Path]:
    outputs = {name: context.folder(name) for name in ("validation", "validation_columns")}
    with write_sequences(outputs["validation"]) as writer:
        scored = _Scored(writer, has_cases=not block)
        for row in rows:
            scored.add(row, sequencer)
    scored.save(*outputs.values())
    if block:
        _rewrite(outputs["validation"], None, block, context.folder("unpacked-validation"))
    return outputs


def _rewrite(folder: Path, order: np.ndarray | None, block: int | None, old: Path) -> tuple[SequenceWriter, np.ndarray]:
    """Put the examples in their order, or pack them into blocks. Also returns the row that each new one starts in."""
    (folder / SEQUENCES).rename(old / SEQUENCES)
    examples = TokenizedExamples(old)
    order = np.arange(len(examples)) if order is None else order
    with write_sequences(folder) as writer:
        if block:
            order = order[_pack((Packed.of(examples[number][0]) for number in order.tolist()), block, writer)]
        else:
            for number in order.tolist():
                writer.add(examples[number])
    return writer, order


def _pack(texts: Iterable[Packed], block: int, writer: SequenceWriter) -> list[int]:
    """Pack sequences into full blocks, and a last shorter one so that no text is lost."""
    starts: list[int] = []
    waiting, flags, start, size = bytearray(), bytearray(), 0, block * ID_BYTES

    def write() -> None:
        ids, trained = bytes(waiting[:size]), b"\0" + flags[1:block]
        del waiting[:size], flags[:block]
        if 1 in trained:
            writer.add([Packed(ids, trained)])
            starts.append(start)

    for index, text in enumerate(texts):
        start = start if waiting else index
        waiting += text.ids
        flags += (
            text.trained[1:2] + text.trained[1:] or b"\1"
        )  # once something precedes it, a first token can be learnt
        while len(waiting) >= size:
            write()
            start = index
    write()
    return starts
