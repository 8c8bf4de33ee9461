"""Picks the data among the files of a folder, a glob or an archive, and says what was passed over."""

import re
from pathlib import PurePosixPath

from tunelathe.download.archives import inner_name, is_bundle
from tunelathe.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".feather", ".txt")

_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/)|(^|/)((readme|licen[cs]e|notice)[^/]*\.txt|cache-\w+\.arrow"
    r"|(dataset_infos?|dataset_dict|state)\.json)$",
    re.I,
)


def choose_files(names: list[str], where: str, split: str | None, folder: str | None, notices: list[str]) -> list[str]:
    wanted = [name for name in names if not folder or PurePosixPath(name).is_relative_to(folder)]
    chosen = [name for name in wanted if not _NOT_DATA.search(name) and (is_bundle(name) or _suffix(name) in SUFFIXES)]
    chosen = [name for name in chosen if _suffix(name) != ".txt"] or chosen  # beside tables, .txt files are notes
    if not chosen:
        place = f"{where} in '{folder}'" if folder else where
        raise InputError(f"{place} holds no data files. Their names end in {', '.join(SUFFIXES)}.")
    if skipped := sorted(set(wanted) - set(chosen)):
        notices.append(f"Skipped {len(skipped)} files in {where} that are not data: {', '.join(skipped[:5])}.")
    has_splits = _in_split(chosen, "train") and _in_split(chosen, "(test|validation|val|dev|eval)")
    if split is None and has_splits:
        raise InputError(f"{where} holds training and test files. Say which to read, as in `split: train`.")
    if split and not (chosen := _in_split(chosen, re.escape(split))):
        raise InputError(f"No file in {where} has the split '{split}' in its name. Check `split`.")
    return chosen


def _in_split(names: list[str], split: str) -> list[str]:
    return [name for name in names if re.search(rf"(?<![a-z]){split}(?![a-z])", name, re.I)]


def _suffix(name: str) -> str:
    return PurePosixPath(inner_name(name)).suffix.lower()
