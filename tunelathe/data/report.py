"""The account of a data set: what was read, what was left out and why, and where each training example came from."""

import dataclasses
import json
import operator
from array import array
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from tunelathe.data.defaults import Defaults, DefaultsFinder
from tunelathe.data.example import Example, PassedOver, Rejection
from tunelathe.data.feedback import is_feedback
from tunelathe.data.sequences import Tokens, unpack_ids
from tunelathe.files import write_json
from tunelathe.recipe.data import Data
from tunelathe.recipe.train import Objective

_LISTED = 20
_BINS = 10
_FEW_SYSTEM_PROMPTS = 50
_CONTENT = operator.attrgetter(
    "messages", "tools", "chosen", "rejected", "label", "text", "tokens", "chat_template_kwargs"
)
_FLAGS = {
    "overlap": "training rows have a prompt that is also in the eval rows",
    "truncated": "rows were cut to data.max_length",
    "control_tokens": "texts spell a control token, which is trained as that token",
    "thinking": (
        "rows hold reasoning, for which the chat template's thinking is switched on (unless all do, a request must "
        "switch it on too, with `chat --think` or `enable_thinking` in chat_template_kwargs)"
    ),
}


class Report:
    def __init__(self, data: Data, objective: Objective | None) -> None:
        self.data, self.objective = data, objective
        self.notices: list[str] = []
        self.order: np.ndarray | None = None
        """The training rows' numbers as mixed, unless that is simply each once."""
        self.training_rows = self.eval_rows = self.eval_rows_left_out = self.longest = 0
        self.eval_rows_lost = 0
        """Held-out prompts to which a teacher gave no usable answer."""
        self.tried: Counter[str] = Counter()
        """Rows of each split that were wanted, which is fewer than were read where a sample is drawn."""
        self.first: tuple[Example, Tokens | None] | None = None
        self._shared: dict[bool, DefaultsFinder] = {}
        """By whether the rows come from a request log."""
        self._shapeless: list[tuple[str, list[str]]] = []
        self._sources: list[dict[str, Any]] = []
        self._rejected: dict[str, list[Rejection]] = {"train": [], "eval": []}
        self._flagged: dict[str, dict[str, Any]] = {name: {"count": 0, "rows": []} for name in _FLAGS}
        self._eval_prompts: set[int] = set()
        self._training_systems: set[int] = set()
        self._eval_systems: dict[int, list[str]] = {}
        """The held-out rows under each system prompt, by its hash."""
        self._labels: Counter[bool] = Counter()
        self._taught: Counter[str] = Counter()
        self._files: dict[str, int] = {}
        self._origins, self._lengths, self._hashes = array("q"), array("q"), array("q")

    def add_source(self, split: str, files: list[str], rows: int, shapes: list[str], unused: list[str]) -> None:
        self._sources.append({"split": split, "files": files, "rows": rows, "shapes": shapes, "unused_columns": unused})

    def add_shapeless(self, split: str, files: list[str]) -> None:
        """Note a source none of whose rows could be read."""
        self._shapeless.append((split, files))

    @property
    def defaults(self) -> Defaults:
        """What the training rows share. Callers send what they like, so a log has a say only if it is all there is."""
        return (self._shared.get(False) or self._shared.get(True) or DefaultsFinder()).defaults

    def reject(self, split: str, rejection: Rejection) -> None:
        self._rejected[split].append(rejection)

    def flag(self, name: str, example: Example) -> None:
        self._flagged[name]["count"] += 1
        if self._flagged[name]["count"] <= _LISTED:
            self._flagged[name]["rows"].append({"source": example.source, "line": example.line})

    def count(self, example: Example, tokens: Tokens | None, is_eval: bool, prompt_hash: int) -> None:
        length = max([len(sequence.trained) for sequence in tokens.sequences]) if tokens else 0
        self.longest = max(self.longest, length)
        if tokens and tokens.is_cut:
            self.flag("truncated", example)
        if tokens and tokens.last and tokens.last.options != example.chat_template_kwargs:
            self.flag("thinking", example)
        system = hash(example.system or "")
        if self.first is None or not (is_eval or self.training_rows):  # a training row, if there is one
            self.first = example, tokens
        if example.is_taught:
            self._taught["eval_rows" if is_eval else "train_rows"] += 1
        if is_eval:
            self.eval_rows += 1
            self._eval_prompts.add(prompt_hash)
            self._eval_systems.setdefault(system, []).append(example.origin)
            return
        if example.is_logged not in self._shared:
            self._shared[example.is_logged] = DefaultsFinder()
        self._shared[example.is_logged].add(
            example, tokens.last.options if tokens and tokens.last else example.chat_template_kwargs
        )
        if len(self._training_systems) <= _FEW_SYSTEM_PROMPTS:
            self._training_systems.add(system)
        if prompt_hash in self._eval_prompts:
            self.flag("overlap", example)
        if example.label is not None:
            self._labels[example.label] += 1
        self.training_rows += 1
        self._origins.extend((self._files.setdefault(example.source, len(self._files)), example.line))
        if tokens:
            self._lengths.append(length)
            self._hashes.append(hash(tuple(tokens.sequences)))
        else:
            self._lengths.append(len(example.tokens[0].input_ids) if example.tokens else example.characters)
            self._hashes.append(hash(repr(_CONTENT(example))))

    def problems(self) -> list[str]:
        """The findings that stop a run."""
        problems = [
            f"{', '.join(source['files'][:3])} in data.{source['split']} has no rows. Check that it is not empty."
            for source in self._sources
            if not (source["rows"] or all(map(is_feedback, source["files"])))  # a new request log has none yet
        ]
        for split, rejected in self._rejected.items():
            faults = [fault for fault in rejected if not isinstance(fault, PassedOver)]
            rows = self.tried[split] - (len(rejected) - len(faults))
            if len(faults) > self.data.max_rejected * rows:
                problems.append(
                    f"{len(faults)} of {rows} rows in data.{split} cannot be used. Repair them, or raise "
                    f"data.max_rejected from {self.data.max_rejected:g}." + "".join(f"\n  {f}" for f in faults[:5])
                )
            elif self.data.max_rejected < 1:
                problems += self._lost_sources(split, faults)
        if not (problems or self.training_rows):
            problems.append("No rows are left to train on. Add rows, or lower data.holdout.")
        if len(self._labels) == 1:
            label = str(next(iter(self._labels))).lower()
            problems.append(f"Every label is {label}, and KTO needs both kinds. Add rows with the other label.")
        return problems

    def _lost_sources(self, split: str, faults: list[Rejection]) -> list[str]:
        """A problem for each source that is lost whole, however small its share of the rows."""
        lost = [files for each, files in self._shapeless if each == split and not all(map(is_feedback, files))]
        firsts = [next((fault for fault in faults if fault.source in files), None) for files in lost]
        return [
            f"No row of {fault.source} in data.{split} can be used. Repair it, or give it its own `columns`.\n  {fault}"
            for fault in firsts
            if fault
        ]

    def as_json(self) -> dict[str, Any]:
        rejected = [fault for faults in self._rejected.values() for fault in _in_file_order(faults)]
        lost = {"eval_rows_lost": self.eval_rows_lost} if self.eval_rows_lost else {}
        notices = self.notices + self.defaults.notices
        if rejected:
            notices.append(f"{len(rejected)} rows were left out, the first at {rejected[0]}.")
        for name, flagged in self._flagged.items():
            if rows := flagged["rows"]:
                notices.append(f"{flagged['count']} {_FLAGS[name]}, first {rows[0]['source']}, line {rows[0]['line']}.")
        if self.training_rows and not self.eval_rows and self.data.holdout:
            notices.append(
                "No row was held out, so quality is not scored: too few rows start with different prompts. "
                "Raise data.holdout, or set data.eval."
            )
        # Where most rows have a system prompt of their own, it is a part of the question.
        if 0 < len(self._training_systems) <= min(_FEW_SYSTEM_PROMPTS, max(1, self.training_rows // 2)):
            odd = [row for key, rows in self._eval_systems.items() if key not in self._training_systems for row in rows]
            if odd:
                notices.append(
                    f"{len(odd)} held-out rows differ from every training row in their system prompt, or in having "
                    f"one, first {odd[0]}. They are scored under their own."
                )
        example, tokens = self.first or (None, None)
        return {
            "objective": self.objective,
            "sources": sorted(self._sources, key=lambda source: source["split"] == "eval"),
            "train_rows": self.training_rows if self.order is None else len(self.order),
            "eval_rows": self.eval_rows,
            "rejected_rows": len(rejected),
            "labels": {"desirable": self._labels[True], "undesirable": self._labels[False]} if self._labels else None,
            "lengths": self._histogram("tokens" if tokens or (example and example.tokens) else "characters"),
            "longest": self.longest or None,
            "defaults": self.defaults.model_dump(),
            **(
                {"model_labelled": {key: self._taught[key] for key in ("train_rows", "eval_rows")} | lost}
                if self._taught
                else {}
            ),
            "duplicates": self._duplicates(),
            **self._flagged,
            "example": row_json(example, tokens) if example else None,
            "rejected": [dataclasses.asdict(fault) for fault in rejected],
            "notices": list(dict.fromkeys(notices)),
            "problems": self.problems(),
        }

    def save_origins(self, folder: Path, rows: np.ndarray | None) -> None:
        """Write each example's file and line. `rows` gives each example's training row, when the two differ."""
        origins = np.array(self._origins, np.uint32).reshape(-1, 2)
        np.save(folder / "origins.npy", origins if rows is None else origins[rows])
        write_json(folder / "origins.json", list(self._files))

    def _histogram(self, unit: str) -> dict[str, Any] | None:
        if not self._lengths:
            return None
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


def row_json(example: Example, tokens: Tokens | None) -> dict[str, Any]:
    sequences = [(unpack_ids(s.ids), list(s.trained), s.desirable) for s in tokens.sequences] if tokens else []
    sequences = sequences or [(s.input_ids, list(map(int, s.trained)), s.desirable) for s in example.tokens or []]
    listed = [dict(zip(("input_ids", "trained", "desirable"), values, strict=True)) for values in sequences]
    return example.as_json() | ({"sequences": listed} if listed else {})


def origin(report_folder: Path, example_number: int) -> str:
    """The file and line of a training example. For a pre-training block, those of the text that it starts in."""
    file, line = np.load(report_folder / "origins.npy", mmap_mode="r")[example_number]
    return f"{json.loads((report_folder / 'origins.json').read_bytes())[file]}, line {line}"


def _in_file_order(faults: list[Rejection]) -> list[Rejection]:
    return sorted(faults, key=lambda fault: (fault.source, fault.line))
