"""Reads, shapes, splits and tokenizes rows as a stream. `tunelathe data` and the tokenize step both go through here."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from tunelathe.data.example import Example, Rejection, RowError
from tunelathe.data.feedback import is_feedback
from tunelathe.data.mix import draw_rows, is_held_out, prompt_hashes, training_order
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.data.reading import Reading, Readings
from tunelathe.data.report import Report
from tunelathe.data.sequences import Sequencer, Tokens
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data
from tunelathe.recipe.train import Objective

_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**21


class Prepared(NamedTuple):
    split: str
    source: int
    example: Example
    tokens: Tokens | None
    is_eval: bool


def prepare(
    files: Path,
    data: Data,
    objective: Objective | None,
    tokenizer: ChatTokenizer | None,
    take: Callable[[Prepared, Sequencer | None], None],
    limit: int | None = None,
    taught: Mapping[str, Path] | None = None,
) -> Report:
    """Hand each usable row to `take`, eval sources first.

    `files` comes from `gather`, `limit` caps each source, and `taught` has the teachers' answers by `source_name`.
    """
    report = Report(data, objective)
    sequencer = Sequencer(tokenizer, data, packs=objective == "pt") if tokenizer else None
    if tokenizer and tokenizer.has_plain_template and objective != "pt":
        report.notices.append("The model has no chat template, so it gets a plain one, which ships with it.")
    readings = Readings(files, data, objective, limit, taught)
    sizes = []
    sources = []
    for split in ("eval", "train"):
        for number in range(len(data.sources(split))):
            reading = readings.open(split, number, report.objective, report.notices)
            examples = _examples(reading, report, sequencer)
            if split == "eval":
                examples = _as_served(examples, readings)
            before = report.training_rows
            for example, tokens, is_eval in _counted(examples, split, report, sequencer):
                take(Prepared(split, number, example, tokens, is_eval), sequencer)
            if split == "train":
                sizes.append(report.training_rows - before)
                sources.append(reading.source)
    report.order = training_order(sizes, sources, data)
    return report


def _counted(
    examples: Iterator[Example], split: str, report: Report, sequencer: Sequencer | None
) -> Iterator[tuple[Example, Tokens | None, bool]]:
    """Tokenize and count the examples. Each that is usable comes with its tokens, and whether it is held out."""
    for batch in _batches(examples):
        results = sequencer.tokenize(batch) if sequencer else [None] * len(batch)
        for example, tokens in zip(batch, results, strict=True):
            first, whole = prompt_hashes(example)
            is_eval = split == "eval" or is_held_out(example, first, report.data)
            if isinstance(tokens, RowError):
                report.eval_rows_left_out += is_eval
                report.reject(split, tokens.at(example.source, example.line))
                continue
            if sequencer and example.text and sequencer.renderer.spelt_control_token(example.text):
                report.flag("control_tokens", example)
            report.count(example, tokens, is_eval, whole)
            yield example, tokens, is_eval


def _as_served(examples: Iterator[Example], readings: Readings) -> Iterator[Example]:
    """Give a held-out row with no system prompt the one that all training rows share, as `serve` would."""
    for example in examples:
        if example.messages and example.system is None and readings.shared_system is not None:
            example.messages.insert(0, {"role": "system", "content": readings.shared_system})
        yield example


def _examples(reading: Reading, report: Report, sequencer: Sequencer | None) -> Iterator[Example]:
    """A source's usable rows. The report gets the others, and the account of the source."""
    split = reading.split
    drawn = _draw(reading, report.data, sequencer) if reading.source.samples else None
    shaper = reading.new_shaper()
    rows = 0
    for rows, example in enumerate(reading.rows(shaper, report.notices), 1):
        if drawn is not None and rows - 1 not in drawn:
            continue
        if isinstance(example, Example) and example.is_unanswered:
            report.eval_rows_lost += split == "eval" or is_held_out(example, prompt_hashes(example)[0], report.data)
            continue
        report.tried[split] += 1
        if isinstance(example, Rejection):
            report.reject(split, example)
        else:
            yield example
    report.objective = shaper.objective
    keys = [f"'{key}' ({name}, line {line})" for key, (name, line) in shaper.unread_keys.items()]
    if keys:
        report.notices.append(f"Inside turns, these are not understood and have no effect: {', '.join(keys)}.")
    names = [name.removesuffix(SAVED_SUFFIX) for name in reading.paths]
    if not rows and all(map(is_feedback, names)):
        report.notices.append(f"A request log in data.{split} holds no corrected or approved reply yet.")
    split_column = reading.own_split and reading.own_split.column
    unused = [name for name in shaper.unused_columns if name != split_column]
    report.add_source(split, names, rows, list(shaper.shapes), unused)
    if rows and not (shaper.shapes or reading.source.teacher):
        report.add_shapeless(split, names)


def _draw(reading: Reading, data: Data, sequencer: Sequencer | None) -> set[int]:
    """Row numbers, drawn until `samples` are usable. Looking first costs less than tokenizing every row."""

    def rows() -> Iterator[Example | Rejection]:
        return reading.rows(reading.new_shaper(), [])

    def is_passed_over(row: Example | Rejection) -> bool:
        if isinstance(row, Rejection) or row.is_unanswered:
            return True
        return reading.split == "train" and is_held_out(row, prompt_hashes(row)[0], data)

    wanted = reading.source.samples or 0
    tested: set[int] = set()
    passed_over = list(map(is_passed_over, rows()))
    for attempt in itertools.count():
        drawn = draw_rows(passed_over, wanted, data.seed)
        if sequencer is None or drawn <= tested or len(drawn) == len(passed_over):
            break
        ahead = {n for n in draw_rows(passed_over, wanted * 2**attempt, data.seed) if n not in tested}
        tested |= ahead
        numbers = sorted(number for number in ahead if not passed_over[number])
        examples = (row for n, row in enumerate(rows()) if n in ahead and not passed_over[n] and type(row) is Example)
        results = (tokens for batch in _batches(examples) for tokens in sequencer.tokenize(batch))
        for number, tokens in zip(numbers, results, strict=True):
            passed_over[number] = isinstance(tokens, RowError)
    return drawn


def _batches(examples: Iterator[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        size += example.characters * (len(example.messages) // 2 + 1)  # each turn renders those before it
        if len(batch) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch
