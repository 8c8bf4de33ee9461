"""The step that reads a source for `evaluate` and `predict`, a row at a time and with no model's tokenizer."""

import itertools
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.column_names import is_path, matches, with_paths
from tunelathe.data.example import Example, Rejection, RowError
from tunelathe.data.fetch import fetched_source
from tunelathe.data.lookalikes import settle_columns
from tunelathe.data.origins import ORIGINS, origin_of
from tunelathe.data.own_split import find_own_split
from tunelathe.data.predictions import COLUMNS, line_of
from tunelathe.data.rows import looking_at, shaped_rows, source_rows
from tunelathe.data.shapes import Shaper
from tunelathe.data.tokens import CASES, Case
from tunelathe.data.unanswered import PromptShaper
from tunelathe.data.values import shown_json
from tunelathe.errors import InputError
from tunelathe.models.template import THINK, THINK_END, reasoning_of
from tunelathe.progress import Progress
from tunelathe.recipe.base import as_list
from tunelathe.recipe.data import Source
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import ReadRows

_MOST_LEFT_OUT = 0.05
_SHOWN_FAULTS = 5

Row = tuple[Example, Case] | Rejection


def read_questions(work: ReadRows, inputs: Inputs, context: Context) -> Result:
    """Rows that cannot be used are left out if they are to be scored. Otherwise they keep their place, with no case."""
    source, paths = source_of(work, inputs["files"])
    outputs = {name: context.folder(name) for name in ("eval", "columns", "origins")}
    shaper = PromptShaper(source) if work.may_lack_answers else Shaper(source, None)
    read = (_answered if work.with_answers else _asked)(paths, source, shaper, context)
    faults: list[Rejection] = []
    rows = left_out = passed_over = 0
    with (
        (outputs["eval"] / CASES).open("wb") as cases,
        (outputs["columns"] / COLUMNS).open("wb") as columns,
        (outputs["origins"] / ORIGINS).open("wb") as origins,
    ):
        for rows, row in enumerate(read, 1):
            if isinstance(row, Rejection):
                faults = [*faults, row][:_SHOWN_FAULTS]
                left_out += 1
                passed_over += row.is_passed_over
                cases.write(b"" if work.with_answers else line_of(None))
            else:
                example, case = row
                cases.write(line_of({name: getattr(case, name) for name in Case.__slots__}))
                if work.with_answers:  # `predict` reads the file again
                    shown = shown_json(example.columns)
                    columns.write(line_of(shown))
                    origins.write(line_of(origin_of(example.source, example.line, shown)))
            if rows % 1000 == 0:
                context.progress(Progress(done=rows, unit="row"))
    if not rows:
        raise InputError(f"{work.source.source} has no rows. Check that it is not empty.")
    has_too_many_faults = left_out - passed_over > _MOST_LEFT_OUT * (rows - passed_over)
    if left_out == rows or (work.with_answers and has_too_many_faults):
        raise InputError(
            f"{left_out:,} of {rows:,} rows cannot be used. Repair them, or name their columns, as in "
            f"--set data.columns.prompt=text{' --set data.columns.response=label' if work.with_answers else ''}."
            + "".join(f"\n  {fault}" for fault in faults)
        )
    if left_out:
        outcome = "were left out" if work.with_answers else "get no reply"
        context.notices.append(f"{left_out:,} of {rows:,} rows {outcome}, the first at {faults[0]}.")
    return Result(outputs, {"rows": rows, "rejected_rows": left_out})


def source_of(work: ReadRows, files: Path) -> tuple[Source, dict[str, Path]]:
    """How the step reads its source, and that source's files."""
    source, paths = fetched_source(files, "train", 0, work.source)
    source = _with_trained_columns(source, paths, work)
    needs_answers = work.with_answers and not work.may_lack_answers
    return settle_columns(paths, source, "sft", [], with_answers=needs_answers, has_default=True), paths


def _with_trained_columns(source: Source, paths: dict[str, Path], work: ReadRows) -> Source:
    """The source with the model's own columns, if it has them. Nothing could show that their positions fit it."""
    columns = work.trained_columns
    if not columns or columns.positions or source.columns.says("messages", "prompt", "response", "tags"):
        return source
    trained = source.model_copy(update={"columns": columns.model_copy(update=source.columns.given)})
    with looking_at(paths, trained) as rows:
        first: dict[str, Any] = next((row for *_, row in itertools.islice(rows, 100) if isinstance(row, dict)), {})
    wanted = [
        columns.messages,
        columns.prompt,
        *as_list((columns.tags or columns.response) if work.with_answers else None),
    ]
    needed = [str(name) for name in wanted if name]
    first = with_paths(first, filter(is_path, needed))
    return trained if all(matches(first, name) for name in needed) else source


def _asked(paths: dict[str, Path], source: Source, shaper: Shaper, context: Context) -> Iterator[Row]:
    for name, line, row in itertools.islice(source_rows(paths, source, context.notices), source.max_samples):
        try:
            example = shaper.question(row, name, line)
            yield example, _case(example, example.messages, {"content": ""})
        except RowError as error:
            yield error.at(name, line)


def _answered(paths: dict[str, Path], source: Source, shaper: Shaper, context: Context) -> Iterator[Row]:
    own = find_own_split(paths, source)
    examples = shaped_rows(paths, source, shaper, context.notices)
    for example in own.apply(examples, takes_training=False, takes_held_out=True) if own else examples:
        if isinstance(example, Rejection):
            yield example
        elif not example.messages:
            yield Rejection(example.source, example.line, "it has no prompt with an answer")
        elif example.label is not False:  # an undesirable answer is nothing to score against
            turns = example.messages + (example.chosen or [])
            last = max(at for at, turn in enumerate(turns) if turn["role"] == "assistant" and "weight" not in turn)
            yield example, _case(example, turns[:last], turns[last])


def _case(example: Example, messages: list[dict[str, Any]], answer: dict[str, Any]) -> Case:
    reasoning, tools, options = reasoning_of(answer), example.tools, example.chat_template_kwargs
    reference = f"{THINK}{reasoning}{THINK_END}{answer['content']}" if reasoning else answer["content"]
    calls = [call["function"] for call in answer.get("tool_calls", ())]
    prompt = json.dumps([messages, tools, options], ensure_ascii=False)  # it only tells one prompt from another
    return Case(0, prompt, [], [], reference, messages, tools, calls, options)
