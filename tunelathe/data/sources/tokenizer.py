"""Gets a model's tokenizer without its weights, for looking at data outside a run."""

from collections.abc import Sequence
from pathlib import Path

from tunelathe.errors import InputError
from tunelathe.models.folder import CONFIG, TOKENIZER, TOKENIZER_SOURCES
from tunelathe.models.source import ModelFiles
from tunelathe.models.tokenizer import ChatTokenizer


def fetch_tokenizer(files: ModelFiles, folder: Path, template: str | None, added: Sequence[str]) -> ChatTokenizer:
    if TOKENIZER not in files:
        raise InputError(f"The model has no {TOKENIZER}. Save its tokenizer there with transformers' save_pretrained.")
    for name in {CONFIG, *TOKENIZER_SOURCES}.intersection(files):
        files[name].copy_to(folder / name)
    return ChatTokenizer(folder, template, added_tokens=added)
