"""Explains how one model differs from an earlier one, for `compare` and the report alike. It holds rows' text."""

import json
from collections.abc import Sequence
from typing import Self

from pydantic import BaseModel

from tunelathe.metrics.prediction import Pair, Prediction, distinct_pairs, have_tags
from tunelathe.metrics.shifts import Shift, field_shifts, label_shifts
from tunelathe.registry.learned import LearnedRows
from tunelathe.registry.row_changes import DataRow, RowChanges
from tunelathe.report.differences import WIDTH, DifferingPart, differing_parts
from tunelathe.report.table import Table, metric_heading, percent


class ScoredReply(BaseModel):
    reply: str
    scores: dict[str, float | None]


class ChangedRow(BaseModel):
    """A row that two models score differently on."""

    number: int
    """Its place among the scored rows, from 1."""
    file: str | None
    line: int | None
    id: str | int | None
    question: str
    reference: str
    before: ScoredReply
    after: ScoredReply
    gain: float
    """By the explanation's metric. It is 0 where only another metric changed."""
    differences: list[DifferingPart]
    """Empty where given answers were scored, and no reply was written."""


class Explanation(BaseModel):
    data: RowChanges | None
    """None unless runs made both models."""
    metric: str
    """What better and worse go by."""
    compared_rows: int
    learned_rows: int
    """Those that were left out, since one of the models was trained on them."""
    better_rows: int
    worse_rows: int
    has_tags: bool
    """Whether the labels are tags, which go by F1 and not by recall."""
    labels: list[Shift]
    """Those that rose or fell, the largest fall first. So are the fields."""
    fields: list[Shift]
    rows: list[ChangedRow]
    """The worse ones first, and then the better ones, each with the largest change first."""

    @classmethod
    def of(
        cls,
        ours: Sequence[Prediction],
        theirs: Sequence[Prediction],
        *,
        learned: LearnedRows,
        metric: str,
        has_labels: bool,
        data: RowChanges | None,
        width: int = WIDTH,
    ) -> Self:
        """Ours are the later model's predictions. As in the gate, a repeated row counts once.

        `width` is how many characters of a differing part are kept.
        """
        pairs = distinct_pairs(ours, theirs, learned)
        numbers = {id(row): number for number, row in enumerate(ours, 1)}
        rows = [_changed(pair, metric, numbers[id(pair[0])], width) for pair in pairs if _scores_differ(pair)]
        rows.sort(key=lambda row: (row.gain == 0, row.gain > 0, -abs(row.gain)))
        return cls(
            data=data,
            metric=metric,
            compared_rows=len(pairs),
            learned_rows=len(distinct_pairs(ours, theirs)) - len(pairs),
            better_rows=sum(row.gain > 0 for row in rows),
            worse_rows=sum(row.gain < 0 for row in rows),
            has_tags=have_tags(pairs),
            labels=[shift for shift in label_shifts(pairs) if shift.change] if has_labels else [],
            fields=[shift for shift in field_shifts(pairs) if shift.change],
            rows=rows,
        )

    def rows_sentences(self) -> list[str]:
        """Which rows were compared, and how many of them got better and worse."""
        if self.learned_rows and not self.compared_rows:
            return [f"No row is left to compare on: one model or both were trained on all {self.learned_rows:,}."]
        sentences = [
            f"Of {counted(self.compared_rows)}, {self.better_rows:,} got better and {self.worse_rows:,} got worse "
            f"by {metric_heading(self.metric)}."
        ]
        if self.learned_rows:
            sentences.append(f"That leaves out {counted(self.learned_rows)} that one model or both were trained on.")
        return sentences

    def shift_tables(self, most: int) -> list[tuple[str, Table]]:
        """A sentence and a table for the labels and for the fields, where some rose or fell."""
        labels = ("tag", "F1", self.labels) if self.has_tags else ("label", "recall", self.labels)
        kinds = (labels, ("field", "F1", self.fields))
        return [_shift_table(kind, measure, shifts, most) for kind, measure, shifts in kinds if shifts]


def data_sentence(changes: RowChanges) -> str:
    if not (changes.added or changes.removed or changes.relabelled):
        return "No row of the data was added, removed or relabelled."
    return f"Rows of the data: {changes.added:,} added, {changes.removed:,} removed, {changes.relabelled:,} relabelled."


def where(row: Prediction | ChangedRow | DataRow) -> str:
    """A row's file, line and id. It is empty where an earlier release scored the row."""
    place = [f"{row.file}, line {row.line}"] if row.file else []
    return ", ".join(place if row.id is None else [*place, f"id {row.id}"])


def counted(rows: int) -> str:
    return "1 row" if rows == 1 else f"{rows:,} rows"


def _scores_differ(pair: Pair) -> bool:
    ours, theirs = pair
    return any(score != theirs.scores[name] for name, score in ours.scores.items() if name in theirs.scores)


def _changed(pair: Pair, metric: str, number: int, width: int) -> ChangedRow:
    ours, theirs = pair
    new = ours.scores.get(metric)
    old = theirs.scores.get(metric)
    return ChangedRow(
        number=number,
        **ours.model_dump(include={"file", "line", "id", "question", "reference"}),
        before=ScoredReply(reply=theirs.reply, scores=theirs.scores),
        after=ScoredReply(reply=ours.reply, scores=ours.scores),
        gain=0 if new is None or old is None else new - old,
        differences=_differences(ours, theirs, width),
    )


def _differences(ours: Prediction, theirs: Prediction, width: int) -> list[DifferingPart]:
    if not (ours.compared and theirs.compared):
        return []
    answer = ours.compared.answer
    if ours.tool_calls and not answer:
        answer = json.dumps(ours.model_dump()["tool_calls"], ensure_ascii=False)
    if ours.compared.reply == theirs.compared.reply:  # then it is their tool calls that differ
        return differing_parts(theirs.reply, ours.reply, answer, width)
    return differing_parts(theirs.compared.reply, ours.compared.reply, answer, width)


def _shift_table(kind: str, measure: str, shifts: list[Shift], most: int) -> tuple[str, Table]:
    """If there are too many, it has those beyond chance, and then those that changed on the most rows."""
    falls = sum(shift.change < 0 for shift in shifts)
    sure = sum(shift.is_beyond_chance for shift in shifts)
    sentence = f"{kind.capitalize()}s, by {measure}: {falls:,} fell and {len(shifts) - falls:,} rose, "
    sentence += f"{sure or 'none'} by more than chance."
    if len(shifts) > most:
        sentence += f" These {most} changed most."
    ranked = sorted(shifts, key=lambda shift: (not shift.is_beyond_chance, -abs(shift.change) * shift.rows))
    table = [[kind, "before", "after", "points", "rows", ""]]
    for shift in sorted(ranked[:most], key=lambda shift: shift.change):
        figures = [percent(shift.before), percent(shift.after), f"{100 * shift.change:+.1f}", f"{shift.rows:,}"]
        table.append([shift.name, *figures, "beyond chance" if shift.is_beyond_chance else ""])
    return sentence, table
