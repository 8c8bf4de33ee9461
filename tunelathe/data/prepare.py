"""Reads, shapes, splits and tokenizes rows as a stream. `tunelathe data` and the tokenize step both go through here."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tunelathe.data.example import Example, Rejection, RowError
from tunelathe.data.feedback import is_feedback, is_requests, logged_rows
from tunelathe.data.fetch import fetched_source
from tunelathe.data.lookalikes import ROWS_LOOKED_AT, reconsidered, text_column
from tunelathe.data.mix import draw_rows, is_held_out, prompt_hashes, training_order
from tunelathe.data.readers import File, read_rows
from tunelathe.data.readers.json_rows import SAVED_SUFFIX
from tunelathe.data.report import Report
from tunelathe.data.sequences import Sequencer, Tokens
from tunelathe.data.shapes import Shaper
from tunelathe.data.taught import UNANSWERED, TaughtAnswers, TaughtShaper, read_answers
from tunelathe.errors import InputError
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data, Source, source_name
from tunelathe.recipe.train import Objective

_MOST_UNUSABLE_IN_A_ROW = 100_000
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
    sizes, sources = [], []
    for split in ("eval", "train"):
        for number, written in enumerate(data.sources(split)):
            source, paths = fetched_source(files, split, number, written)
            if limit:
                source = source.model_copy(update={"max_samples": min(limit, source.max_samples or limit)})
            source, before = source if source.teacher else _reconsidered(paths, source, report), report.training_rows
            answers = read_answers(taught[source_name(split, number)]) if source.teacher and taught else None
            shaper = functools.partial(_shaper, source, report, answers)
            for batch in _batches(_examples(paths, source, split, report, sequencer, shaper)):
                results = sequencer.tokenize(batch) if sequencer else [None] * len(batch)
                for example, tokens in zip(batch, results, strict=True):
                    first, whole = prompt_hashes(example)
                    is_eval = split == "eval" or is_held_out(first, data)
                    if isinstance(tokens, RowError):
                        report.eval_rows_left_out += is_eval
                        report.reject(split, Rejection(example.source, example.line, str(tokens)))
                        continue
                    if sequencer and example.text and sequencer.renderer.spelt_control_token(example.text):
                        report.flag("control_tokens", example)
                    report.count(example, tokens, is_eval, whole)
                    take(Prepared(split, number, example, tokens, is_eval), sequencer)
            if split == "train":
                sizes.append(report.training_rows - before)
                sources.append(source)
    report.order = training_order(sizes, sources, data)
    return report


def _shaper(source: Source, report: Report, answers: TaughtAnswers | None) -> Shaper:
    return TaughtShaper(source, answers) if source.teacher else Shaper(source, report.objective)


def _examples(
    paths: dict[str, Path],
    source: Source,
    split: str,
    report: Report,
    sequencer: Sequencer | None,
    new_shaper: Callable[[], Shaper],
) -> Iterator[Example]:
    drawn = _draw(paths, source, split, report, sequencer, new_shaper) if source.samples else None
    shaper, rows = new_shaper(), 0
    for rows, example in enumerate(shaped_rows(paths, source, shaper, report.notices), 1):
        if drawn is not None and rows - 1 not in drawn:
            continue
        if isinstance(example, Rejection) and example.reason == UNANSWERED:
            continue
        report.tried[split] += 1
        if isinstance(example, Rejection):
            report.reject(split, example)
        else:
            yield example
    report.objective = shaper.objective
    if keys := [f"'{key}' ({name}, line {line})" for key, (name, line) in shaper.unread_keys.items()]:
        report.notices.append(f"Inside turns, these are not understood and have no effect: {', '.join(keys)}.")
    names = [name.removesuffix(SAVED_SUFFIX) for name in paths]
    if not rows and all(map(is_feedback, names)):
        report.notices.append(f"A request log in data.{split} holds no corrected or approved reply yet.")
    report.add_source(split, names, rows, list(shaper.shapes), list(shaper.unused_columns))


def _draw(
    paths: dict[str, Path],
    source: Source,
    split: str,
    report: Report,
    sequencer: Sequencer | None,
    new_shaper: Callable[[], Shaper],
) -> set[int]:
    """Row numbers, drawn until `source.samples` are usable. Looking first costs less than tokenizing every row."""

    def rows() -> Iterator[Example | Rejection]:
        return shaped_rows(paths, source, new_shaper(), [])

    wanted, data, tested = source.samples or 0, report.data, set[int]()
    passed_over = [
        isinstance(row, Rejection) or (split == "train" and is_held_out(prompt_hashes(row)[0], data)) for row in rows()
    ]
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


def shaped_rows(
    paths: dict[str, Path], source: Source, shaper: Shaper, notices: list[str]
) -> Iterator[Example | Rejection]:
    rows = (shaper.examples(row, name, line) for name, line, row in source_rows(paths, source, notices))
    unusable = 0
    for row in itertools.islice(itertools.chain.from_iterable(rows), source.max_samples):
        unusable = unusable + 1 if type(row) is Rejection else 0
        if unusable > _MOST_UNUSABLE_IN_A_ROW:
            raise InputError(f"Over {_MOST_UNUSABLE_IN_A_ROW:,} rows in a row cannot be used, such as {row}.")
        yield row


def source_rows(
    paths: dict[str, Path], source: Source, notices: list[str]
) -> Generator[tuple[str, int, Any], None, None]:
    logged = {name: path for name, path in paths.items() if is_feedback(name) or (source.teacher and is_requests(name))}
    yield from logged_rows(logged, source, notices)
    for name, path in paths.items():
        if name in logged:
            continue
        if is_requests(name):
            raise InputError(f"{name} holds replies that nobody has approved. Name the log's folder instead.")
        shown = name.removesuffix(SAVED_SUFFIX)
        with path.open("rb") as stream:
            for line, row in read_rows(stream, File(name, source, notices)):
                yield shown, line, row


def _reconsidered(paths: dict[str, Path], source: Source, report: Report) -> Source:
    with contextlib.closing(source_rows(paths, source, [])) as rows:
        name, _, first = next(rows, ("", 0, None))
        if not (text := text_column(first, source)):
            return source
        more = (
            row for _, _, row in itertools.islice(rows, min(ROWS_LOOKED_AT, source.max_samples or ROWS_LOOKED_AT) - 1)
        )
        top = [row | {text: ""} for row in itertools.chain([first], more) if isinstance(row, dict)]  # texts may be long
    return reconsidered(source, text, top, name, report.objective, report.notices)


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
