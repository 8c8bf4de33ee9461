"""Picks the data among the files of a folder, a glob or an archive, and says what was passed over."""

import re
from pathlib import PurePosixPath

from tunelathe.data.log_files import AUDIT, is_requests
from tunelathe.data.own_split import SPLIT_WORDS
from tunelathe.download.archives import inner_name, is_bundle
from tunelathe.errors import InputError

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".xlsx", ".parquet", ".arrow", ".feather", ".txt")

_NOT_DATA = re.compile(
    r"(^|/)(\.|~\$|__MACOSX/)|(^|/)((readme|licen[cs]e|notice)[^/]*\.(txt|md)|cache-\w+\.arrow"
    r"|(dataset_infos?|dataset_dict|state)\.json)$",
    re.I,
)
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5})\.(?:arrow|parquet)")
_WORDS = [word for words in SPLIT_WORDS for word in words]
# `tickets_test.csv` and `test_set/a.csv`, but not `dev_ops.csv`.
_PLAINLY_HELD_OUT = re.compile(
    rf"(?<![a-z])({'|'.join(_WORDS[len(SPLIT_WORDS[0]) :])})([\W_\d]|set|data|split|rows|part|of)*(/|\.[^/]*$)", re.I
)


def choose_files(
    names: list[str], where: str, split: str | None, folder: str | None, notices: list[str], *, requests: bool = False
) -> list[str]:
    """`requests` says whether a request log's prompts are wanted, and not only its feedback."""
    names = [name for name in names if not name.endswith(AUDIT)]
    wanted = [name for name in names if not folder or PurePosixPath(name).is_relative_to(folder)]
    if not requests and any(map(is_requests, wanted)) and not (wanted := [n for n in wanted if not is_requests(n)]):
        return []  # a request log with no feedback yet
    visible = [name for name in wanted if not _NOT_DATA.search(name)]
    chosen = [name for name in visible if is_bundle(name) or _suffix(name) in SUFFIXES]
    chosen = [name for name in chosen if _suffix(name) != ".txt"] or chosen  # beside tables, .txt files are notes
    chosen = chosen or [name for name in visible if _suffix(name) == ".md"]
    if not chosen:
        place = f"{where} in '{folder}'" if folder else where
        raise InputError(f"{place} holds no data files. Their names end in {', '.join(SUFFIXES)}.")
    if skipped := sorted(set(wanted) - set(chosen)):
        notices.append(f"Skipped {len(skipped)} files in {where} that are not data: {', '.join(skipped[:5])}.")
    _refuse_stale_shards(chosen, where)
    return _in_split(chosen, where, split, notices)


def _refuse_stale_shards(names: list[str], where: str) -> None:
    """Refuse a folder that mixes two saves.

    `save_to_disk` leaves an earlier save's files in place when their number differs.
    """
    first_of: dict[str, re.Match[str]] = {}
    for shard in filter(None, map(_SHARD.fullmatch, names)):
        if (first := first_of.setdefault(shard[1], shard))[2] != shard[2]:
            raise InputError(f"{where} holds files of two saves, {first[0]} and {shard[0]}. Delete the older ones.")


def _in_split(names: list[str], where: str, split: str | None, notices: list[str]) -> list[str]:
    """The files of a split, by their names. As in `datasets`, files that name no split are the training split."""
    split = split and split.lower()
    named = {name: _splits_named(name, [*_WORDS, *filter(None, [split])]) for name in names}

    def called(*words: str) -> list[str]:
        return [name for name in names if named[name] & set(words)]

    if not split:
        held_out = called(*(word for words in SPLIT_WORDS[1:] for word in words))
        if held_out and called(*SPLIT_WORDS[0]):
            raise InputError(f"{where} holds training and test files. Say which to read, as in `split: train`.")
        plainly = [name for name in held_out if _PLAINLY_HELD_OUT.search(name)]
        if plainly and len(held_out) < len(names):
            raise InputError(
                f"{where} holds {plainly[0]} beside files that are named for no split. Say which to read, as in "
                "`split: train` for those others, or name the files themselves."
            )
        return names
    if chosen := called(split) or called(*next((words for words in SPLIT_WORDS if split in words), ())):
        return chosen
    # A bundle's split is chosen later, among its own files.
    if chosen := [name for name in names if not named[name] and (split == "train" or is_bundle(name))]:
        if plain := [name for name in chosen if not is_bundle(name)]:
            notices.append(f"No file in {where} is named for the split 'train', so all of {plain[0]} counts as it.")
        return chosen
    raise InputError(f"No file in {where} has the split '{split}' in its name. Check `split`, or name one file.")


def _splits_named(name: str, words: list[str]) -> set[str]:
    """The splits that a path names: by a folder called just that, else by its last part that has one as a word."""
    parts = name.lower().split("/")[::-1]
    if folder := next((part for part in parts[1:] if part in words), None):
        return {folder}
    for part in parts:
        # The long spellings are everyday words too, as in sales_training.csv, so they count only at the start.
        starts = {word: "^" if word.endswith(("ing", "uation")) else "(?<![a-z])" for word in words}
        if found := {word for word in words if re.search(rf"{starts[word]}{re.escape(word)}(?![a-z])", part)}:
            return found
    return set()


def _suffix(name: str) -> str:
    return PurePosixPath(inner_name(name)).suffix.lower()
