"""The account of a data set: what was read, what was left out and why, and where each training example came from."""

import json
import operator
from array import array
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.answer_kinds import AnswerKind
from tunelathe.data.defaults_finder import DefaultsFinder
from tunelathe.data.example import Example, Rejection
from tunelathe.data.log_files import is_feedback
from tunelathe.data.seen import FEW_SYSTEM_PROMPTS, systems_are_questions
from tunelathe.data.sequences import Tokens
from tunelathe.data.stored_rows import StoredSource
from tunelathe.data.trained_answers import Labels
from tunelathe.files import write_json
from tunelathe.recipe.data import Data
from tunelathe.work.defaults import Defaults, Traffic

_LISTED = 20
_BINS = 10
_PLACE = operator.attrgetter("source", "line")
_SOURCE_KEYS = ("split", "files", "rows", "shapes", "unused_columns")
_SEEN = "a training row has its prompt"
_FLAGS = {
    "truncated": "rows were cut to {limit}",
    "control_tokens": "texts spell a control token, which is trained as that token",
    "thinking": (
        "rows hold reasoning, for which the chat template's thinking is switched on (unless all do, a request must "
        "switch it on too, with `chat --think` or `enable_thinking` in chat_template_kwargs)"
    ),
}


class Report:
    """Is told of each row that is used or left out, the held-out ones of `data.eval` first."""

    def __init__(self, sources: list[StoredSource], data: Data) -> None:
        self._sources = sources
        self._data = data
        self.objective = sources[-1].objective if sources else None
        self.notices = [notice for source in sources for notice in source.notices]
        self.order: np.ndarray | None = None
        """The training rows' numbers as mixed, unless that is simply each once."""
        self.training_rows = self.training_tokens = self.eval_rows = self.eval_rows_left_out = 0
        self._teaching_rows = 0
        self.eval_rows_lost = 0
        """Held-out prompts to which a teacher gave no usable answer."""
        self.answers: AnswerKind | None = None
        self.unfit_answers: list[str] = []
        """Why the answers cannot be learned by this kind of model."""
        self.cut_to = "data.max_length"
        self.trained_labels: Labels = {}
        self.largest_id = self.longest_answer = self._longest = 0
        self._first: dict[str, Any] | None = None
        self._used: Counter[str] = Counter()
        self._rejected: dict[str, list[Rejection]] = {"train": [], "eval": []}
        self._shared: dict[bool, DefaultsFinder] = defaultdict(DefaultsFinder)
        """By whether the rows come from a request log."""
        self._flagged: dict[str, dict[str, Any]] = {name: {"count": 0, "rows": []} for name in _FLAGS}
        self._overlap: list[Rejection] = []
        """Kept apart from the rejected rows, since a training row may have the same file and line."""
        self._different_eval_rows: set[int] = set()
        self._training_systems: set[int] = set()
        self._eval_systems: dict[int, list[str]] = defaultdict(list)
        """The held-out rows under each system prompt, by its hash."""
        self._labels: Counter[bool] = Counter()
        self._taught = {"train_rows": 0, "eval_rows": 0}
        self._files: dict[str, int] = {}
        self._origins = array("q")
        """Each training row's file, by its number in `_files`, and then its line."""
        self._lengths = array("q")
        self._hashes = array("q")

    @property
    def defaults(self) -> Defaults:
        """What the training rows share. Callers send what they like, so a log has a say only if it is all there is."""
        shared = (self._shared.get(False) or self._shared.get(True) or DefaultsFinder()).defaults
        logs = [Traffic(**source.traffic) for source in self._sources if source.traffic and source.split == "train"]
        return shared.model_copy(update={"traffic": logs[0]}) if logs else shared

    def reject(self, source: StoredSource, rejection: Rejection) -> None:
        self._rejected[source.split].append(rejection)

    def leave_unscored(self, example: Example) -> None:
        """Account for a held-out row whose prompt a training row has."""
        self._overlap.append(Rejection(example.source, example.line, _SEEN))

    def flag(self, name: str, example: Example) -> None:
        self._flagged[name]["count"] += 1
        if self._flagged[name]["count"] <= _LISTED:
            self._flagged[name]["rows"].append({"source": example.source, "line": example.line})

    def count(self, source: StoredSource, example: Example, tokens: Tokens) -> None:
        """Account for a row that is used."""
        is_held_out = example.job == "held_out"
        self._used[source.split] += 1
        for sequence in tokens.sequences:
            self._longest = max(self._longest, len(sequence.input_ids))
            self.largest_id = max(self.largest_id, *sequence.input_ids)
            for start, end in sequence.trained_spans if sequence.desirable else ():
                self.longest_answer = max(self.longest_answer, end - start)
        if tokens.is_cut:
            self.flag("truncated", example)
        if tokens.last and tokens.last.options != example.chat_template_kwargs:
            self.flag("thinking", example)
        if self._first is None or not (is_held_out or self.training_rows):  # a training row, if there is one
            self._first = example.as_json(tokens.sequences)
        self._taught["eval_rows" if is_held_out else "train_rows"] += example.is_taught
        system = hash(example.system or "")
        if is_held_out:
            self.eval_rows += 1
            if example.label is not False:  # an undesirable answer is nothing to score against
                # A reward model is scored on each pair, and any other on each prompt.
                asked = (example.prompt_hash, system, *example.prompts[1:])
                self._different_eval_rows.add(hash(repr(example) if self.objective == "rm" else asked))
            self._eval_systems[system].append(example.origin)
            return
        if len(self._training_systems) <= FEW_SYSTEM_PROMPTS:
            self._training_systems.add(system)
        self._count_training(example, tokens)

    def _count_training(self, example: Example, tokens: Tokens) -> None:
        self.training_rows += 1
        self._teaching_rows += example.only_teaches
        options = tokens.last.options if tokens.last else example.chat_template_kwargs
        self._shared[example.is_logged].add(example, options)
        if example.label is not None:
            self._labels[example.label] += 1
        self._origins.extend((self._files.setdefault(example.source, len(self._files)), example.line))
        lengths = [len(sequence.input_ids) for sequence in tokens.sequences]
        self.training_tokens += sum(lengths)
        self._lengths.append(max(lengths) if lengths else example.characters)
        content = [(tuple(each.input_ids), bytes(each.trained), each.desirable) for each in tokens.sequences]
        self._hashes.append(hash(tuple(content) or repr(example)))

    def problems(self) -> list[str]:
        """The findings that stop a run."""
        # A new request log has no rows yet, and a caller's unusable request is no fault of the recipe.
        sources = [source for source in self._sources if not all(map(is_feedback, source.files))]
        problems = [
            f"{', '.join(source.files[:3])} in data.{source.split} has no rows. Check that it is not empty."
            for source in sources
            if not source.rows
        ]
        for split, rejected in self._rejected.items():
            faults = [fault for fault in rejected if not fault.is_passed_over]
            rows = self._used[split] + len(faults)
            if len(faults) > self._data.max_rejected * rows:
                problems.append(
                    f"{len(faults)} of {rows} rows in data.{split} cannot be used. Repair them, or raise "
                    f"data.max_rejected from {self._data.max_rejected:g}." + "".join(f"\n  {f}" for f in faults[:5])
                )
            elif self._data.max_rejected < 1:
                problems += _lost_sources([source for source in sources if source.split == split], faults)
        if not (problems or self.training_rows):
            problems.append("No rows are left to train on. Add rows, or lower data.holdout.")
        if len(self._labels) == 1:
            label = str(next(iter(self._labels))).lower()
            problems.append(f"Every label is {label}, and KTO needs both kinds. Add rows with the other label.")
        return problems or list(self.unfit_answers)

    def as_json(self) -> dict[str, Any]:
        """The document that the tokenize step stores, and `tunelathe data` prints."""
        rejected = [fault for faults in self._rejected.values() for fault in sorted(faults, key=_PLACE)]
        sources = sorted(self._sources, key=lambda source: source.split == "eval")
        lost = {"eval_rows_lost": self.eval_rows_lost} if self.eval_rows_lost else {}
        return {
            "objective": self.objective,
            "sources": [{key: getattr(source, key) for key in _SOURCE_KEYS} for source in sources],
            "train_rows": self.training_rows if self.order is None else len(self.order),
            **({"teaching_rows": self._teaching_rows} if self._teaching_rows else {}),
            "eval_rows": self.eval_rows,
            "different_eval_rows": len(self._different_eval_rows),
            "eval_rows_unusable": self._unusable_eval_rows,
            "has_own_split": any(source.has_own_split for source in sources),
            "rejected_rows": len(rejected),
            "answers": self.answers,
            "labels": {"desirable": self._labels[True], "undesirable": self._labels[False]} if self._labels else None,
            "lengths": self._histogram(),
            "longest": self._longest or None,
            "defaults": self.defaults.model_dump(),
            **({"model_labelled": self._taught | lost} if any(self._taught.values()) else {}),
            "duplicates": self._duplicates(),
            "overlap": {"count": len(self._overlap), "rows": _listed(self._overlap)},
            **self._flagged,
            "example": self._first,
            "rejected": _listed(rejected),
            "notices": list(dict.fromkeys(self._all_notices(rejected))),
            "problems": self.problems(),
        }

    @property
    def _unusable_eval_rows(self) -> int:
        return self.eval_rows_left_out + self.eval_rows_lost

    def _all_notices(self, rejected: list[Rejection]) -> list[str]:
        notices = self.notices + self.defaults.notices
        if rejected:
            notices.append(f"{len(rejected)} rows were left out, the first at {rejected[0]}.")
        for name, flagged in self._flagged.items():
            for row in flagged["rows"][:1]:
                what = _FLAGS[name].format(limit=self.cut_to)
                notices.append(f"{flagged['count']} {what}, first {row['source']}, line {row['line']}.")
        if self._overlap and self.eval_rows:
            notices.append(
                f"{len(self._overlap):,} of {len(self._overlap) + self.eval_rows:,} held-out rows are not scored, "
                "since a training row has the same prompt, apart from case and spacing. The first is "
                f"{self._overlap[0].source}, line {self._overlap[0].line}, and `tunelathe data` lists them."
            )
        if self.training_rows and not self.eval_rows and (self._data.eval or self._data.holdout != 0):
            cause = why_none_is_scored(self._data, len(self._overlap), self._unusable_eval_rows)
            notices.append(f"No row was held out, so quality is not scored. {cause}")
        if self._training_systems and not systems_are_questions(len(self._training_systems), self.training_rows):
            odd = [row for key, rows in self._eval_systems.items() if key not in self._training_systems for row in rows]
            if odd:
                notices.append(
                    f"{len(odd)} held-out rows differ from every training row in their system prompt, or in having "
                    f"one, first {odd[0]}. They are scored under their own."
                )
        return notices

    def save_origins(self, folder: Path, rows: np.ndarray | None) -> None:
        """Write each example's file and line. `rows` gives each example's training row, when the two differ."""
        origins = np.array(self._origins, np.uint32).reshape(-1, 2)
        np.save(folder / "origins.npy", origins if rows is None else origins[rows])
        write_json(folder / "origins.json", list(self._files))

    def _histogram(self) -> dict[str, Any] | None:
        if not self._lengths:
            return None
        unit = "tokens" if self._first and "sequences" in self._first else "characters"
        lengths = np.array(self._lengths)
        least, most = int(lengths.min()), int(lengths.max())
        width = (most - least) // _BINS + 1
        counts = np.bincount((lengths - least) // width).tolist()
        bins = [{"from": least + i * width, "to": least + (i + 1) * width - 1, "rows": n} for i, n in enumerate(counts)]
        return {"unit": unit, "min": least, "median": int(np.median(lengths)), "max": most, "histogram": bins}

    def _duplicates(self) -> dict[str, Any]:
        again = np.ones(len(self._hashes), bool)
        again[np.unique(np.array(self._hashes), return_index=True)[1]] = False
        files, rows = list(self._files), np.flatnonzero(again)
        listed = [{"source": files[self._origins[2 * n]], "line": self._origins[2 * n + 1]} for n in rows[:_LISTED]]
        return {"count": len(rows), "rows": listed}


def why_none_is_scored(data: Data, seen: int, unusable: int) -> str:
    """The cause and the remedy, given how many held-out rows were also trained on, and how many could not be used."""
    if seen:
        remedy = "Give data.eval other rows, or remove it." if data.eval else "Remove the repeats, or set data.eval."
        return (
            f"All {seen:,} that could be scored have a prompt that a training row has too, apart from case and "
            f"spacing. {remedy}"
        )
    if unusable or data.eval:
        return "None of those that were set aside can be used. `tunelathe data` says why."
    wider = "" if data.holdout is None else "raise data.holdout, "
    return f"Too few rows start with different prompts. Add rows, {wider}or set data.eval."


def _listed(rejections: list[Rejection]) -> list[dict[str, Any]]:
    return [{"source": each.source, "line": each.line, "reason": each.reason} for each in rejections]


def _lost_sources(sources: list[StoredSource], faults: list[Rejection]) -> list[str]:
    """A problem for each source of which no row could be read, however small its share of the rows."""
    problems = []
    for source in sources:
        first = next((fault for fault in faults if fault.source in source.files), None)
        if first and source.rows and not (source.shapes or source.has_teacher):
            problems.append(
                f"No row of {first.source} in data.{source.split} can be used. "
                f"Repair it, or give it its own `columns`.\n  {first}"
            )
    return problems


def origin(report_folder: Path, example_number: int) -> str:
    """The file and line of a training example. For a pre-training block, those of the text that it starts in."""
    file, line = np.load(report_folder / "origins.npy", mmap_mode="r")[example_number]
    return f"{json.loads((report_folder / 'origins.json').read_bytes())[file]}, line {line}"
