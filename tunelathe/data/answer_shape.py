"""Finds the constraint that the training answers keep: their labels, or their JSON's keys, types and closed sets.

It errs towards freedom, since a reply that the constraint rules out can never be right.
"""

import itertools
import json
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tunelathe.data.constraint import Constraint, literal
from tunelathe.data.trained_answers import LONGEST_LABEL, MOST_LABELS, stored_answers
from tunelathe.models.template import THINK_END
from tunelathe.models.tokenizer import ChatTokenizer

Naming = Callable[[Counter[str]], list[str]]
"""Of the labels, values or keys that one place has held, with their counts, those that the grammar names."""

FEWEST_ANSWERS = 20
_RARE = 0.01
"""The share of answers that may be strays, and of values that may come only once, in a set that is still closed."""
_MOSTLY = 0.8
_MOST_STRAYS = 100
_COMPARED_QUESTIONS = 2000
_MOST_KEYS = 200
_DEEPEST = 8
_ANY_JSON = r"""
ws ::= [ \t\n]{0,24}
string ::= "\"" ([^"\\\x00-\x1f] | "\\" (["\\/bfnrt] | "u" [0-9a-fA-F]{4}))* "\""
number ::= "-"? ("0" | [1-9] [0-9]*) ("." [0-9]+)? ([eE] [-+]? [0-9]+)?
boolean ::= "true" | "false"
null ::= "null"
value ::= object | array | string | number | boolean | null
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)* ws)? "}"
array ::= "[" ws (value ("," ws value)* ws)? "]"
"""
_SCALARS = {bool: "boolean", int: "number", float: "number", type(None): "null"}


class _Texts:
    """The texts that one place has held."""

    def __init__(self) -> None:
        self.counts = Counter[str]()
        self._has_too_many = False
        self._last_two: list[str] = []
        self._compared = 0
        self._copied = 0

    def add(self, text: str, question: str | None) -> None:
        self._has_too_many |= len(text) > LONGEST_LABEL or len(self.counts) > MOST_LABELS
        if self._has_too_many:
            return
        self.counts[text] += 1
        others = [each for each in self._last_two if each != text]
        self._last_two = [text, *others[:1]]
        if question is not None:
            self._compared += 1
            # A question that lists the choices spells the others too.
            self._copied += text.casefold() in question and not any(each.casefold() in question for each in others)

    @property
    def is_closed(self) -> bool:
        """Whether a new text is unlikely: few came only once, and they are not copied from their questions."""
        total = self.counts.total()
        lone = sum(count == 1 for count in self.counts.values())
        is_copied = self._copied > _MOSTLY * self._compared
        return total >= FEWEST_ANSWERS and lone <= _RARE * total and not (is_copied or self._has_too_many)


class _Shape:
    """What one place in the answers' JSON has held."""

    def __init__(self, depth: int = 0) -> None:
        self._depth = depth
        self._scalars: set[str] = set()
        self._texts: _Texts | None = None
        self._has_lists = False
        self._items: _Shape | None = None
        self.members: dict[str, _Shape] = {}
        self._key_lists = Counter[tuple[str, ...]]()
        self._is_free = depth >= _DEEPEST

    def add(self, value: Any, question: str | None) -> None:
        if self._is_free:
            return
        if isinstance(value, str):
            self._texts = self._texts or _Texts()
            self._texts.add(value, question)
        elif isinstance(value, list):
            self._has_lists = True
            for item in value:
                self._items = self._items or _Shape(self._depth + 1)
                self._items.add(item, question)
        elif isinstance(value, dict):
            self._key_lists[tuple(value)] += 1
            for key, item in value.items():
                if key not in self.members:
                    self.members[key] = _Shape(self._depth + 1)
                self.members[key].add(item, question)
            self._is_free = len(self.members) > _MOST_KEYS
        else:
            self._scalars.add(_SCALARS[type(value)])

    def rule(self, rules: "_Rules") -> str:
        """The name of its rule in the grammar."""
        if self._is_free:
            return "value"
        choices = sorted(self._scalars)
        if self._texts:
            rules.closed_sets += self._texts.is_closed
            choices += map(_spellings, rules.naming(self._texts.counts)) if self._texts.is_closed else ["string"]
        if self._has_lists:
            item = self._items.rule(rules) if self._items else "value"
            choices.append(f'"[" ws ({item} ("," ws {item})* ws)? "]"')
        if self._key_lists:
            choices.append(self._object(rules) if self._has_closed_keys else "object")
        return rules.named(" | ".join(choices))

    @property
    def _key_counts(self) -> Counter[str]:
        counts = Counter[str]()
        for keys, count in self._key_lists.items():
            counts.update(dict.fromkeys(keys, count))
        return counts

    @property
    def _has_closed_keys(self) -> bool:
        total = self._key_lists.total()
        lone = sum(count == 1 for count in self._key_counts.values())
        return bool(self.members) and total >= FEWEST_ANSWERS and lone <= 2 * _RARE * total

    def _object(self, rules: "_Rules") -> str:
        named = set(rules.naming(self._key_counts))
        shapes = {key: shape for key, shape in self.members.items() if key in named}
        pairs = {key: rules.named(f'{_spellings(key)} ":" ws {each.rule(rules)}') for key, each in shapes.items()}
        rules.keys += len(pairs)
        longest = max(self._key_lists, key=len)
        if not all(_is_in_order(keys, longest) for keys in self._key_lists):
            pair = rules.named(" | ".join(pairs.values()))
            members = f'{pair} ("," ws {pair}){{0,{len(self.members) - 1}}} ws'
            return f'"{{" ws ({members}){"?" if () in self._key_lists else ""} "}}"'
        counts, total = self._key_counts, self._key_lists.total()
        first = rest = rules.named('ws "}"')
        # What may follow, before any key has been written and after one has.
        for key in filter(named.__contains__, reversed(longest)):
            is_optional = counts[key] < total
            first = rules.named(f"{pairs[key]} {rest}" + (f" | {first}" if is_optional else ""))
            rest = rules.named(f'("," ws {pairs[key]}){"?" if is_optional else ""} {rest}')
        return f'"{{" ws {first}'


class _Rules:
    """A grammar as it is written, with what its summary counts."""

    def __init__(self, naming: Naming) -> None:
        self.naming = naming
        self.keys = 0
        self.closed_sets = 0
        self._names: dict[str, str] = {}

    def named(self, body: str) -> str:
        return self._names.setdefault(body, f"r{len(self._names)}")

    def __iter__(self) -> Iterator[str]:
        return (f"{name} ::= {body}\n" for body, name in self._names.items())


class ConstraintFinder:
    """Narrows the constraint down, one training answer at a time."""

    def __init__(self, naming: Naming = sorted) -> None:
        self._naming = naming
        self._answers = 0
        self._lines = _Texts()
        self._json = _Shape()
        self._json_answers = 0

    @property
    def is_ruled_out(self) -> bool:
        """Whether no further answers could give a constraint."""
        strays = self._answers - max(self._json_answers, self._lines.counts.total())
        return strays > _MOST_STRAYS

    def add(self, answer: str | None, question: str | None) -> None:
        """`answer` is None for one that is more than text. `question` may be left out once many have been given."""
        self._answers += 1
        if answer is None:
            return
        answer = answer.strip()
        question = question and question.casefold()
        if (value := _container_in(answer)) is not None:
            self._json_answers += 1
            self._json.add(value, question)
        elif 0 < len(answer) <= LONGEST_LABEL and "\n" not in answer:
            self._lines.add(answer, question)

    @property
    def constraint(self) -> Constraint | None:
        enough = max(FEWEST_ANSWERS, self._answers - max(1, _RARE * self._answers))
        if self._lines.counts.total() >= enough and self._lines.is_closed and len(self._lines.counts) > 1:
            labels = self._naming(self._lines.counts)
            return _constraint(" | ".join(map(literal, labels)), "", f"one of {len(labels):,} labels")
        if self._json_answers < enough:
            return None
        rules = _Rules(self._naming)
        root = self._json.rule(rules)
        summary = f"JSON of the trained shape (keys: {rules.keys:,}; closed sets of values: {rules.closed_sets:,})"
        return _constraint(root, "".join(itertools.chain(rules, _ANY_JSON)), summary)


def find_constraint(rows: Path, tokenizer: ChatTokenizer, naming: Naming = sorted) -> Constraint | None:
    """That of a folder of tokenized rows, whose answers are read as the model will write them."""
    finder = ConstraintFinder(naming)
    for number, (prompt, answer) in enumerate(stored_answers(rows)):
        ids = list(itertools.takewhile(lambda token: token not in tokenizer.stop_ids, answer))
        text = tokenizer.decode(ids)
        is_plain = len(ids) < len(answer) and tokenizer.control_tokens.keys().isdisjoint(ids) and THINK_END not in text
        finder.add(text if is_plain else None, tokenizer.decode(prompt) if number < _COMPARED_QUESTIONS else None)
        if finder.is_ruled_out:
            return None
    return finder.constraint


def _constraint(body: str, rules: str, summary: str) -> Constraint:
    """A template may put a space or a new line around an answer."""
    return Constraint(grammar=f"root ::= [ \\n]{{0,2}} ({body}) [ \\n]{{0,2}}\n{rules}", summary=summary)


def _container_in(answer: str) -> Any:
    try:
        return json.loads(answer) if answer.startswith(("{", "[")) else None
    except (ValueError, RecursionError):
        return None


def _spellings(text: str) -> str:
    spelt = dict.fromkeys(json.dumps(text, ensure_ascii=is_escaped) for is_escaped in (False, True))
    return f"({' | '.join(map(literal, spelt))})"


def _is_in_order(keys: tuple[str, ...], order: tuple[str, ...]) -> bool:
    left = iter(order)
    return all(key in left for key in keys)
