"""Tokenizes the first rows of each source, to find before a run what its tokenize step would refuse."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.prepare import Prepared, prepare
from tunelathe.data.sequences import Sequencer
from tunelathe.data.tokens import Case
from tunelathe.errors import InputError
from tunelathe.models.folder import CONFIG, TOKENIZER, TOKENIZER_SOURCES
from tunelathe.models.source import ModelFiles
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.model import Recipe

SAMPLE_ROWS = 2000


@dataclass
class Sample:
    report: dict[str, Any]
    largest_id: int = 0
    tokens: int = 0
    is_whole: bool = True
    cases: list[Case] = field(default_factory=list)
    origins: list[str] = field(default_factory=list)
    """The file and line of each case."""


def take_sample(
    files: Path, recipe: Recipe, tokenizer: ChatTokenizer | None, limit: int | None = SAMPLE_ROWS
) -> Sample:
    sample = Sample({})

    def take(row: Prepared, sequencer: Sequencer | None) -> None:
        is_scored = row.is_eval and not row.example.is_taught  # whose answer is only a placeholder yet
        if is_scored and row.tokens and sequencer and (case := sequencer.case(row.source, row.example, row.tokens)):
            sample.cases.append(case)
            sample.origins.append(row.example.origin)
        for sequence in row.tokens.sequences if row.tokens else ():
            sample.largest_id = int(np.frombuffer(sequence.ids, np.int32).max(initial=sample.largest_id))
            sample.tokens += 0 if row.is_eval else len(sequence.trained)

    sample.report = prepare(files, recipe.data, recipe.train.objective, tokenizer, take, limit).as_json()
    sample.is_whole = all(source["rows"] != limit for source in sample.report["sources"])
    if sample.report["problems"] and not sample.is_whole:  # the first rows may be the only bad ones
        return take_sample(files, recipe, tokenizer, None)
    return sample


def fetch_tokenizer(files: ModelFiles, folder: Path, template: str | None, added: Sequence[str]) -> ChatTokenizer:
    if TOKENIZER not in files:
        raise InputError(f"The model has no {TOKENIZER}. Save its tokenizer there with transformers' save_pretrained.")
    for name in {CONFIG, *TOKENIZER_SOURCES}.intersection(files):
        files[name].copy_to(folder / name)
    return ChatTokenizer(folder, template, added_tokens=added)
