"""Finds in the training rows which labels a classifier has, and what it must read of a conversation."""

from collections import Counter
from collections.abc import Iterable

from tunelathe.data.answer_kinds import WHAT_LABELS_ARE
from tunelathe.data.example import Example
from tunelathe.data.label_tokenizer import ClassifierSettings
from tunelathe.data.seen import folded
from tunelathe.data.tags import labels_in
from tunelathe.data.taught import PLACEHOLDER
from tunelathe.data.trained_answers import LabelFinder, label_in
from tunelathe.models.usual import CHAT_MODEL

_MOST_SHARE_OF_A_SLIP = 0.25
_MOST_NAMED = 5


class Survey:
    """What some training rows show of the classifier that they would make."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self.finder = LabelFinder()
        self.awaits_teacher = False
        self._systems: dict[bool, set[str | None]] = {False: set(), True: set()}
        self._has_history = {False: False, True: False}
        """Both by whether the rows come from a request log."""
        self._rows = Counter[str]()
        self._first_places: dict[str, str] = {}
        """Both by label."""
        for example in examples:
            self._add(example)
        self.respellings = self._respellings()
        """For each rare spelling of a label, the usual one."""

    def _add(self, example: Example) -> None:
        answer = example.answer
        if example.is_taught and answer and answer["content"] == PLACEHOLDER:
            self.awaits_teacher = True
        elif not self.finder.is_ruled_out:
            text = label_in(answer["content"]) if answer else ""
            self.finder.add(text, example.prompt_hash)
            for label in labels_in(text):
                self._rows[label] += 1
                self._first_places.setdefault(label, example.origin)
        systems = self._systems[example.is_logged]
        if len(systems) < 2:
            systems.add(example.system)
        self._has_history[example.is_logged] |= sum(turn["role"] != "system" for turn in example.before_answer) > 1

    def _respellings(self) -> dict[str, str]:
        """A slip of case or spacing would otherwise become a label of its own, and take requests from the real one."""
        usual: dict[str, str] = {}
        found = {}
        for label in sorted(self.finder.labels, key=lambda label: -self._rows[label]):
            first = usual.setdefault(folded(label), label)
            if self._rows[label] <= _MOST_SHARE_OF_A_SLIP * self._rows[first]:
                found[label] = first
        return found

    @property
    def labels(self) -> list[str]:
        return [] if self.awaits_teacher else [each for each in self.finder.labels if each not in self.respellings]

    @property
    def notices(self) -> list[str]:
        notices = []
        for slip, usual in list(self.respellings.items())[:_MOST_NAMED]:
            notices.append(f"The label {slip!r} is taken for {usual!r}, first at {self._first_places[slip]}.")
        spellings = Counter(map(folded, self.labels))
        if twins := [label for label in self.labels if spellings[folded(label)] > 1]:
            named = ", ".join(map(repr, twins[: 2 * _MOST_NAMED]))
            notices.append(f"These labels differ only in case or spacing, and are learned apart: {named}.")
        lone = [label for label in self.labels if self._rows[label] == 1]
        if 0 < len(lone) < len(self.labels) / 2:
            notices.append(
                f"Of the labels, {len(lone):,} {'has' if len(lone) == 1 else 'have'} a single training row, such as "
                f"{lone[0]!r} at {self._first_places[lone[0]]}. Each can be a reply, and is listed in exports."
            )
        return notices

    def settings(self, max_length: int) -> ClassifierSettings:
        """Callers send what they like, so a log has a say in what is read only if it is all there is."""
        is_logged = not self._systems[False]
        return ClassifierSettings(
            labels=self.labels,
            are_tags=self.finder.are_tags,
            max_length=max_length,
            reads_history=self._has_history[is_logged],
            reads_system=len(self._systems[is_logged] - {None}) > 1,
        )

    @property
    def problems(self) -> list[str]:
        if self.finder.labels or self.awaits_teacher or not any(self._systems.values()):
            return []
        return [
            f"A classifier learns labels or tags, and these answers are neither. {WHAT_LABELS_ARE} "
            f"If they are labels, add rows. If not, set `model` to a chat model, such as {CHAT_MODEL}."
        ]
