"""Lays the data report out for a terminal."""

import itertools
import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from rich import progress
from rich.text import Text

from tunelathe.cli.output import console, plain
from tunelathe.progress import OnProgress

if TYPE_CHECKING:
    from tunelathe.models.tokenizer import ChatTokenizer

_LISTED = 20
_SHOWN_CHARACTERS = 1500


@contextmanager
def download_bar() -> Iterator[OnProgress]:
    terminal = console(stderr=True)
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    if not terminal.is_terminal:
        yield lambda _: None
        return
    with progress.Progress(*columns, console=terminal, transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda event: bar.update(task, completed=event.done, total=event.total or None, description=str(event))


def print_report(report: dict[str, Any], tokenizer: "ChatTokenizer | None") -> None:
    terminal = console()
    for line in _lines(report, tokenizer, coloured=terminal.color_system is not None):
        terminal.print(line if isinstance(line, Text) else plain(line), soft_wrap=True)


def _lines(report: dict[str, Any], tokenizer: "ChatTokenizer | None", coloured: bool) -> Iterator[str | Text]:
    for source in report["sources"]:
        files = ", ".join(source["files"][:3]) + (", ..." if len(source["files"]) > 3 else "")
        unused = f"; columns not used: {', '.join(source['unused_columns'])}" if source["unused_columns"] else ""
        shape = " and ".join(source["shapes"]) or "unknown"
        yield f"{source['split']}: {files}: {source['rows']:,} rows, shape {shape}{unused}"
    yield (
        f"{report['train_rows']:,} for training ({report['objective'] or 'no objective fits'}), "
        f"{report['eval_rows']:,} for scoring, {report['rejected_rows']:,} rejected"
    )
    if labels := report["labels"]:
        yield f"Labels: {labels['desirable']:,} desirable, {labels['undesirable']:,} undesirable"
    places = "; ".join(f"{row['source']}, line {row['line']}" for row in report["duplicates"]["rows"][:3])
    yield f"Duplicates: {report['duplicates']['count']:,}" + (f" (first {places})" if places else "")
    if lengths := report["lengths"]:
        yield plain(f"\nLength in {lengths['unit']}: median {lengths['median']:,}, most {lengths['max']:,}", "bold")
        most = max(part["rows"] for part in lengths["histogram"])
        for part in lengths["histogram"]:
            yield f"{part['from']:>8,} - {part['to']:<8,}{'#' * -(-30 * part['rows'] // most):<31}{part['rows']:,}"
    if example := report["example"]:
        how = "green" if coloured else "in [[ ]]"
        yield plain(f"\n{example['source']}, line {example['line']}, with what is trained {how}", "bold")
        for spans in _example_spans(example, tokenizer):
            cut = [(text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS), on) for text, on in spans]
            yield Text.assemble(*(plain(t if coloured or not on else f"[[{t}]]", "green" * on) for t, on in cut))
    if report["rejected"]:
        yield plain(f"\nRejected{' (--json lists all)' if report['rejected_rows'] > _LISTED else ''}", "bold")
        yield from (f"  {row['source']}, line {row['line']}: {row['reason']}" for row in report["rejected"][:_LISTED])
    yield from (plain(f"Note: {notice}", "yellow") for notice in report["notices"])
    yield from (plain(f"A run would stop: {problem.splitlines()[0]}", "red") for problem in report["problems"])


def _example_spans(example: dict[str, Any], tokenizer: "ChatTokenizer | None") -> Iterator[list[tuple[str, bool]]]:
    decode = tokenizer.decode if tokenizer else str
    for sequence in example.get("sequences", []):
        runs = itertools.groupby(zip(sequence["input_ids"], sequence["trained"], strict=True), lambda pair: pair[1])
        yield [(decode([token for token, _ in run]), bool(trained)) for trained, run in runs]
    if "sequences" in example:
        return
    if "text" in example:
        yield [(example["text"], True)]
    for part in ("messages", "chosen", "rejected"):
        for turn in example.get(part, []):
            said = turn["content"] + "".join(json.dumps(call["function"]) for call in turn.get("tool_calls", []))
            trained = turn["role"] == "assistant" and "weight" not in turn
            yield [(f"{turn['role'] if part == 'messages' else part}: ", False), (said, trained)]
