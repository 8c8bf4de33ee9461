"""The step that turns the split rows into training tokens, held-out cases, and an account of every row left out."""

import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.answer_kinds import answer_problems
from tunelathe.data.answer_shape import find_constraint
from tunelathe.data.constraint import CONSTRAINT_FILE
from tunelathe.data.familiarity import FamiliarityFinder
from tunelathe.data.label_tokenizer import base_tokenizer
from tunelathe.data.limits import longest_sequence, model_length_problems, vocabulary_problems
from tunelathe.data.origins import ORIGINS
from tunelathe.data.predictions import COLUMNS, write_rows
from tunelathe.data.prepare import Preparation, Prepared, ScoredRows
from tunelathe.data.side_rows import SideRows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.data.tokens import SEQUENCES, Sequence, SequenceWriter, TokenizedExamples, write_cases, write_sequences
from tunelathe.data.trained_answers import LABELS_FILE, reply_cap
from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.models.folder import CONFIG
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.progress import Progress
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.certificate import Certificate
from tunelathe.work.defaults import DEFAULTS_FILE
from tunelathe.work.kinds import Tokenize

_OUTPUTS = ("train", "eval", "columns", "origins", "labels", "report", "tokenizer", "defaults", "constraint")
_FIGURES = ("train_rows", "eval_rows", "validation_rows", "calibration_rows", "rejected_rows", "model_labelled")


def tokenize(work: Tokenize, inputs: Inputs, context: Context) -> Result:
    """Tokenize the input `rows` with the input `tokenizer`."""
    tokenizer = base_tokenizer(inputs["tokenizer"], work.objective, work.chat_template, work.added_tokens)
    outputs = {name: context.folder(name) for name in _OUTPUTS}
    rows = Preparation(StoredRows(inputs["rows"]), work.data, tokenizer)
    tokenizer.save(outputs["tokenizer"])
    report = rows.report
    block = work.data.max_length if work.objective == "pt" else None
    held_out = ScoredRows(None if block else tokenizer)
    side_rows = SideRows(work.calibration_rows, report.defaults.traffic)
    rewarded = ScoredRows(tokenizer)
    usual_prompts = FamiliarityFinder()
    with write_sequences(outputs["train"]) as train, write_sequences(outputs["eval"]) as scored:
        for done, row in enumerate(rows, 1):
            (scored if row.is_held_out else train).add(row.tokens.sequences)
            if row.is_held_out:
                held_out.add(row)
            elif work.objective == "sft":
                usual_prompts.add(row.example)
            elif work.objective == "grpo":
                _add_rewarded(rewarded, row)
            if work.validation:
                side_rows.add(row)
            if done % 1000 == 0:
                context.progress(Progress(done=done, unit="row"))
    _finish_scored(held_out, outputs["eval"], outputs["columns"], block)

    counts = {}
    if work.validation and not report.problems():
        taken = {"calibration": side_rows.take_calibration()} if work.calibration_rows else {}
        taken["validation"] = side_rows.take_validation(only_lone=work.objective == "classify")
        report.order = side_rows.order_without_them(report.order)
        for job, own in taken.items():
            outputs |= _write_side_rows(job, own, tokenizer, block, context)
            counts[f"{job}_rows"] = len(own)
            usual_prompts.remove(row.example for row in own)
    document: dict[str, Any] = report.as_json() | counts
    config = read_json(inputs["tokenizer"] / CONFIG)
    problems = report.problems()
    problems += model_length_problems(longest_sequence(document, work.data, work.objective), config)
    problems += vocabulary_problems(tokenizer, config, report.largest_id)
    problems += answer_problems(report.answers, work.metrics, work.limits_label_drop)
    if problems:
        raise InputError("\n".join(problems))

    order = report.order
    if order is not None or block:
        train, order = _rewrite(outputs["train"], order, block)
    if work.objective == "grpo":
        places = range(len(rewarded.cases)) if order is None else order.tolist()
        write_cases(outputs["train"], (rewarded.cases[place] for place in places))
        write_rows(outputs["train"], COLUMNS, (rewarded.columns[place] for place in places))
    report.save_origins(outputs["report"], order)
    write_rows(outputs["origins"], ORIGINS, held_out.origins)
    write_json(outputs["report"] / "report.json", document)
    write_json(outputs["labels"] / LABELS_FILE, report.trained_labels)
    write_json(outputs["defaults"] / DEFAULTS_FILE, document["defaults"])
    constraint = find_constraint(outputs["train"], tokenizer) if work.objective == "sft" else None
    write_json(outputs["constraint"] / CONSTRAINT_FILE, constraint.model_dump() if constraint else {})
    if familiarity := usual_prompts.familiarity:
        familiarity.save(outputs["constraint"])
    context.notices += document["notices"]
    metrics = {name: document[name] for name in _FIGURES if name in document}
    cap = work.reply_limit or reply_cap(min(report.longest_answer, work.data.max_length))
    metrics["defaults"] = document["defaults"] | {"max_new_tokens": cap}
    # Free text can be right in many words, so the probability of one wording would say little.
    if constraint or report.trained_labels or report.answers == "json":
        metrics["defaults"]["certificate"] = Certificate().model_dump()
    metrics |= {"constraint": constraint.summary} if constraint else {}
    metrics |= {"eval_rows_left_out": report.eval_rows_left_out, "stop_tokens": tokenizer.stops}
    return Result(outputs, metrics | {"tokens": train.tokens, "trained_tokens": train.trained_tokens})


def _add_rewarded(rewarded: ScoredRows, row: Prepared) -> None:
    """Keep a training row as a held-out one is kept, since its replies will be scored."""
    before = len(rewarded.cases)
    rewarded.add(row)
    if len(rewarded.cases) == before:
        raise InputError(f"{row.example.origin} has no prompt to sample replies to. Remove it.")


def _write_side_rows(
    job: str, rows: list[Prepared], tokenizer: ChatTokenizer, block: int | None, context: Context
) -> dict[str, Path]:
    folder, columns = context.folder(job), context.folder(f"{job}_columns")
    scored = ScoredRows(None if block else tokenizer)
    with write_sequences(folder) as writer:
        for row in rows:
            writer.add(row.tokens.sequences)
            scored.add(row)
    _finish_scored(scored, folder, columns, block)
    return {job: folder, f"{job}_columns": columns}


def _finish_scored(rows: ScoredRows, folder: Path, columns_folder: Path, block: int | None) -> None:
    """Put the cases beside the sequences in `folder`, and pack those if they are text."""
    write_cases(folder, rows.cases)
    write_rows(columns_folder, COLUMNS, rows.columns)
    if block:
        _rewrite(folder, None, block)


def _rewrite(folder: Path, order: np.ndarray | None, block: int | None) -> tuple[SequenceWriter, np.ndarray]:
    """Put the examples in their order, or pack them into blocks. Also returns the row that each new one starts in."""
    old = Path(tempfile.mkdtemp(dir=folder.parent))
    (folder / SEQUENCES).rename(old / SEQUENCES)
    examples = TokenizedExamples(old)
    rows = range(len(examples)) if order is None else order.tolist()
    numbered: Iterable[tuple[int, list[Sequence]]] = ((row, examples[row]) for row in rows)
    starts = []
    with write_sequences(folder) as writer:
        for row, example in _blocks(numbered, block) if block else numbered:
            writer.add(example)
            starts.append(row)
    return writer, np.array(starts, np.int64)


def _blocks(texts: Iterable[tuple[int, list[Sequence]]], size: int) -> Iterator[tuple[int, list[Sequence]]]:
    """Pack numbered texts into full blocks, and a last shorter one so that no text is lost."""
    tokens = itertools.chain.from_iterable(_tokens(row, example[0]) for row, example in texts)
    while block := list(itertools.islice(tokens, size)):
        rows, ids, trained = zip(*block, strict=True)
        if any(trained[1:]):
            yield rows[0], [Sequence(list(ids), [False, *trained[1:]])]


def _tokens(row: int, text: Sequence) -> Iterator[tuple[int, int, bool]]:
    first = text.trained[1:2] or [True]  # once something precedes it, a first token can be learnt
    return zip(itertools.repeat(row), text.input_ids, first + text.trained[1:])
