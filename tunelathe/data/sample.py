"""Tokenizes the first rows of each source, to find before a run what its split and tokenize steps would refuse."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from tunelathe.data.prepare import Preparation, ScoredRows
from tunelathe.data.report import Report
from tunelathe.data.split import split_rows
from tunelathe.data.stored_rows import StoredRows
from tunelathe.errors import InputError
from tunelathe.files import temporary_folder
from tunelathe.models.folder import CONFIG, TOKENIZER, TOKENIZER_SOURCES
from tunelathe.models.source import ModelFiles
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.model import Recipe
from tunelathe.work.base import Context
from tunelathe.work.kinds import Split

SAMPLE_ROWS = 2000


class Sample(NamedTuple):
    report: Report
    held_out: ScoredRows
    is_whole: bool


def take_sample(
    files: Path, recipe: Recipe, tokenizer: ChatTokenizer | None, limit: int | None = SAMPLE_ROWS
) -> Sample:
    """`files` comes from `gather`. No teacher is asked."""
    held_out = ScoredRows(tokenizer)
    with temporary_folder() as scratch:
        work = Split(data=recipe.data, objective=recipe.train.objective)
        stored = StoredRows(split_rows(work, {"files": files}, Context(scratch), limit).outputs["rows"])
        rows = Preparation(stored, recipe.data, tokenizer)
        for row in rows:
            if row.is_held_out and not row.example.is_taught:  # whose answer is only a placeholder yet
                held_out.add(row)
    is_whole = all(source.rows != limit for source in stored.sources)
    if rows.report.problems() and not is_whole:  # the first rows may be the only bad ones
        return take_sample(files, recipe, tokenizer, None)
    return Sample(rows.report, held_out, is_whole)


def fetch_tokenizer(files: ModelFiles, folder: Path, template: str | None, added: Sequence[str]) -> ChatTokenizer:
    if TOKENIZER not in files:
        raise InputError(f"The model has no {TOKENIZER}. Save its tokenizer there with transformers' save_pretrained.")
    for name in {CONFIG, *TOKENIZER_SOURCES}.intersection(files):
        files[name].copy_to(folder / name)
    return ChatTokenizer(folder, template, added_tokens=added)
