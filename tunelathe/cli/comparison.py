"""Prints what `compare` found, for people."""

import json
from collections.abc import Iterator, Sequence

from tunelathe.cli.output import print_lines, print_notices, print_table
from tunelathe.registry.row_changes import DataRow, RowChanges
from tunelathe.report.differences import differing_parts, differing_stretch, shortened
from tunelathe.report.explanation import ChangedRow, counted, data_sentence, where
from tunelathe.report.table import difference_rows
from tunelathe.runs.comparison import FILE_VERSIONS, Comparison

_DATA_ROWS = 3
_SHIFTS = 12
_ROWS_OF_EACH_KIND = 5
_FIELDS_OF_A_ROW = 5


def print_comparison(result: Comparison, notices: list[str]) -> None:
    print_notices(notices)
    print_lines("", f"Before: {result.before}", f"After:  {result.after}", "")
    _print_settings(result)
    if result.data:
        print_lines("", data_sentence(result.data), *_data_lines(result.data))
    if result.compared_rows:
        print_lines("")
        print_table(difference_rows(result.quality))
    print_lines("", " ".join(result.rows_sentences()))
    if not result.compared_rows:
        print_lines("Give rows that are new to both with --data.")
    for sentence, table in result.shift_tables(_SHIFTS):
        print_lines("", sentence)
        print_table([[shortened(cell) for cell in row] for row in table])
    _print_rows("Worse", [row for row in result.rows if row.gain < 0])
    _print_rows("Better", [row for row in result.rows if row.gain > 0])
    _print_rows("Changed only by another metric", [row for row in result.rows if row.gain == 0])


def _print_settings(result: Comparison) -> None:
    # The rows that changed say more than their files' hashes.
    changes = [each for each in result.changes if not (result.data and each.key.startswith(FILE_VERSIONS))]
    if not changes:
        print_lines("Their settings are the same.")
        return
    rows = [["changed", "before", "after"]]
    for change in changes:
        part = differing_stretch(_as_text(change.before), _as_text(change.after))
        rows.append([change.key, part.before, part.after])
    print_table(rows)


def _as_text(value: object) -> str:
    if value is None:
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _data_lines(changes: RowChanges) -> Iterator[str]:
    yield from _listed("Added", changes.added, changes.first_added)
    yield from _listed("Removed (with their old lines)", changes.removed, changes.first_removed)
    if changes.relabelled:
        yield _heading("Relabelled", changes.relabelled)
    for row in changes.first_relabelled[:_DATA_ROWS]:
        yield f"    {where(row)}: {shortened(row.question)}"
        yield f"      {_move(row.old_answer, row.answer)}"
    if repeated := [each for each in changes.relabellings[:_DATA_ROWS] if each.rows > 1]:
        yield "  The commonest relabellings:"
        yield from (f"    {_move(each.before, each.after)}, on {counted(each.rows)}" for each in repeated)


def _listed(title: str, count: int, rows: Sequence[DataRow]) -> Iterator[str]:
    if count:
        yield _heading(title, count)
    for row in rows[:_DATA_ROWS]:
        answer = f" ({shortened(row.answer)})" if row.answer else ""
        yield f"    {where(row)}: {shortened(row.question)}{answer}"


def _heading(title: str, count: int) -> str:
    return f"  {title}, the first {_DATA_ROWS}:" if count > _DATA_ROWS else f"  {title}:"


def _move(before: str, after: str) -> str:
    moves = [part.move for part in differing_parts(before, after)]
    return "; ".join(moves[:_FIELDS_OF_A_ROW]) + ("; …" if moves[_FIELDS_OF_A_ROW:] else "")


def _print_rows(title: str, rows: list[ChangedRow]) -> None:
    if not rows:
        return
    rest = f" These are the first {_ROWS_OF_EACH_KIND}, and --json has them all." if rows[_ROWS_OF_EACH_KIND:] else ""
    print_lines("", f"{title}: {counted(len(rows))}.{rest}")
    for row in rows[:_ROWS_OF_EACH_KIND]:
        print_lines("", *_row_lines(row))


def _row_lines(row: ChangedRow) -> Iterator[str]:
    yield f"  {where(row) or f'Row {row.number:,}'}"
    yield f"    question: {shortened(row.question)}"
    for part in row.differences[:_FIELDS_OF_A_ROW]:
        if part.field:
            yield f"    {part.move} (answer: {part.answer})"
        else:
            if part.answer:
                yield f"    answer:   {part.answer}"
            yield f"    before:   {part.before}"
            yield f"    after:    {part.after}"
    if more := row.differences[_FIELDS_OF_A_ROW:]:
        yield f"    More fields that differ: {len(more):,}."
