"""`tunelathe data`: the rows as a run would read them, and what it would leave out."""

import contextlib
import itertools
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer
from rich import progress
from rich.text import Text

from tunelathe.cli import options
from tunelathe.cli.output import console, plain
from tunelathe.errors import InputError, suggestion
from tunelathe.files import temporary_folder
from tunelathe.progress import OnProgress

if TYPE_CHECKING:
    from tunelathe.models.tokenizer import ChatTokenizer

_LISTED = 20
_SHOWN_CHARACTERS = 1500


def data(
    target: Annotated[str, typer.Argument(metavar="RECIPE_OR_FILE", help="A recipe, or any source.")] = "recipe.yaml",
    tokens: Annotated[bool, typer.Option("--tokens", help="Tokenize too, with the model's own template.")] = False,
    objective: Annotated[str | None, typer.Option(metavar="O", help="pt, sft, rm, kto, dpo, grpo or classify.")] = None,
    model: Annotated[str | None, typer.Option("--model", metavar="MODEL", help="Tokenize for this model.")] = None,
    assignments: options.Set = None,
    site: options.Site = None,
    store: options.Store = None,
    as_json: options.Json = False,
) -> None:
    """Show the training rows as they are read, and what is rejected."""
    from tunelathe.planning.preview import preview, read_target
    from tunelathe.recipe.load import parse_assignments
    from tunelathe.recipe.train import Objective
    from tunelathe.site.model import load_site
    from tunelathe.work.base import Context

    if objective and objective not in get_args(Objective):
        raise InputError(f"There is no objective '{objective}'. {suggestion(objective, get_args(Objective))}")
    asked = read_target(target, parse_assignments(assignments or []), model)
    if tokens and not asked.model:
        raise InputError("--tokens needs a model. Give a recipe that names one, or add --model.")
    # A recipe's report is a run's, but its JSON lists tokens only if asked.
    if as_json and not tokens and model is None:
        asked = asked._replace(model=None)
    with temporary_folder() as scratch:
        with _download_bar() as bar, contextlib.redirect_stdout(sys.stderr):
            context = Context(scratch, bar, access=load_site(site).access())
            seen = preview(asked, objective, context, lambda: options.opened(store, site), keep_rows=as_json)  # type: ignore[arg-type]
        if as_json:
            sys.stdout.write('{\n  "rows": [')
            sys.stdout.writelines(f"{',' if index else ''}\n    {row}" for index, row in enumerate(seen.rows))
            print("\n  ]," + json.dumps(seen.report, indent=2).removeprefix("{"))
        else:
            _print_report(seen.report, seen.tokenizer)
    if seen.is_empty:
        if as_json:
            print("Error:", *seen.report["problems"], file=sys.stderr)
        raise typer.Exit(InputError.exit_code)


@contextmanager
def _download_bar() -> Iterator[OnProgress]:
    terminal = console(stderr=True)
    columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
    if not terminal.is_terminal:
        yield lambda _: None
        return
    with progress.Progress(*columns, console=terminal, transient=True) as bar:
        task = bar.add_task("Reading", total=None)
        yield lambda event: bar.update(task, completed=event.done, total=event.total or None, description=str(event))


def _print_report(report: dict[str, Any], tokenizer: "ChatTokenizer | None") -> None:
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
        is_sampled = report["objective"] == "grpo"
        what = "whose last reply is sampled" if is_sampled else f"with what is trained {how}"
        yield plain(f"\n{example['source']}, line {example['line']}, {what}", "bold")
        for spans in _example_spans(example, tokenizer):
            cut = [(_cut(text), on and not is_sampled) for text, on in spans]
            yield Text.assemble(*(plain(t if coloured or not on else f"[[{t}]]", "green" * on) for t, on in cut))
    if report["rejected"]:
        yield plain(f"\nRejected{' (--json lists all)' if report['rejected_rows'] > _LISTED else ''}", "bold")
        yield from (f"  {row['source']}, line {row['line']}: {row['reason']}" for row in report["rejected"][:_LISTED])
    if seen := report["overlap"]["rows"]:
        yield plain(f"\nHeld out, but not scored{' (--json lists all)' if len(seen) > _LISTED else ''}", "bold")
        yield from (f"  {row['source']}, line {row['line']}: {row['reason']}" for row in seen[:_LISTED])
    yield from (plain(f"Note: {notice}", "yellow") for notice in report["notices"])
    yield from (plain(f"A run would stop: {problem.splitlines()[0]}", "red") for problem in report["problems"])


def _cut(text: str) -> str:
    return text[:_SHOWN_CHARACTERS] + "..." * (len(text) > _SHOWN_CHARACTERS)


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
