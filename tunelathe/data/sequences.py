"""Turns examples into the token sequences that an objective trains on, a batch at a time."""

import bisect
import itertools
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tunelathe.data.example import Example, Message, RowError
from tunelathe.data.render import Renderer, Turn
from tunelathe.data.tokens import Sequence
from tunelathe.errors import InputError
from tunelathe.models.tokenizer import ChatTokenizer, without_prefix
from tunelathe.recipe.data import Data

LONGEST_WORD = 1_000_000
"""In characters. A tokenizer takes about 150 bytes for each character of a word."""
_LONG_WORD = re.compile(rf"(?<!\S)\S{{{LONGEST_WORD + 1}}}|(?<!\s)\s{{{LONGEST_WORD + 1}}}")
_FEW_TURNS = 16
_ROWS_AT_ONCE = 512
_CHARACTERS_AT_ONCE = 2**21
_SAME_ANSWERS = "the chosen and the rejected answer have the same tokens within data.max_length"


class Tokens(NamedTuple):
    """One example's."""

    sequences: list[Sequence]
    is_cut: bool = False
    last: Turn | None = None
    """The last desirable turn, which is the one that is scored."""
    prompt: list[int] = []
    answer: list[int] = []


class _Encoded(NamedTuple):
    """One trained turn."""

    prompt: list[int]
    answer: list[int]
    trained: list[bool]
    """A flag for each token of the answer."""


class Sequencer:
    """Tokenizes examples. With `packs` they will be packed into blocks, so none is too long."""

    def __init__(self, tokenizer: ChatTokenizer, data: Data, *, packs: bool) -> None:
        self._tokenizer = tokenizer
        self._data = data
        self._packs = packs
        self.renderer = Renderer(tokenizer.template, tokenizer.stops, tokenizer.control_tokens.values())
        vocabulary = tokenizer.backend.get_vocab()
        self._vocabulary = max(vocabulary.values()) + 1
        self._most_characters = max(data.max_length * max(map(len, vocabulary)), LONGEST_WORD)
        """More than any row within data.max_length can have."""
        end = tokenizer.backend.token_to_id(tokenizer.named_tokens.get("eos_token", ""))
        self._end = tokenizer.stop_ids[0] if end is None else end

    def tokenize(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Tokens | RowError]]:
        """Each example with its tokens, or with why it has none."""
        for batch in _batches(examples):
            yield from zip(batch, self._tokenize_batch(batch), strict=True)

    def _tokenize_batch(self, examples: list[Example]) -> Iterator[Tokens | RowError]:
        rendered: list[list[list[Turn]] | RowError] = []
        texts: list[str] = []
        for example in examples:
            try:
                sides = self._render(example)
            except RowError as error:
                rendered.append(error)
                continue
            rendered.append(sides)
            texts += [example.text] if example.text else []
            for turn in itertools.chain(*sides):
                texts += [turn.prompt, turn.prompt + turn.answer]
        encoded = iter(self._tokenizer.encode(texts))
        for example, turns in zip(examples, rendered, strict=True):
            try:
                yield turns if isinstance(turns, RowError) else self._tokens(example, turns, encoded)
            except RowError as error:
                yield error

    def _render(self, example: Example) -> list[list[Turn]]:
        """The trained turns of each answer: two for a preference, and none for text."""
        messages = example.messages
        if example.text:
            _refuse_long_word(example.text)
        if example.chosen and example.rejected:
            return [self._turns(example, messages + side, len(messages)) for side in (example.chosen, example.rejected)]
        if not messages:
            return []
        return [self._turns(example, messages, 0, example.label is not None or self._data.train_on == "last")]

    def _turns(self, example: Example, messages: list[Message], start: int, only_last: bool = False) -> list[Turn]:
        """Render a conversation's trained turns.

        Each turn renders all before it, so a row that is far too long is found by its last turn and then spared.
        """
        self.renderer.refuse_control_tokens(messages, example.tools, example.chat_template_kwargs)
        ends = [at for at, turn in enumerate(messages, 1) if turn["role"] == "assistant" and "weight" not in turn]
        ends = ends[-1:] if only_last else [end for end in ends if end > start]

        def turn(end: int) -> Turn:
            rendered = self.renderer.turn(messages[:end], example.tools, example.chat_template_kwargs)
            _refuse_long_word(rendered.prompt, rendered.answer)
            characters = len(rendered.prompt) + len(rendered.answer)
            if characters <= self._most_characters:
                return rendered
            self._refuse_long_row(example, f"{characters:,} characters", can_be_cut=True)
            most = self._most_characters
            return rendered._replace(prompt=rendered.prompt[:most], answer=rendered.answer[:most])

        def length(text: str) -> int:
            return len(self._tokenizer.encode([text])[0])

        if len(ends) > _FEW_TURNS:
            last = turn(ends[-1])
            tokens = length(last.prompt + last.answer)
            if tokens > self._data.max_length:
                self._refuse_long_row(example, f"{tokens} tokens", can_be_cut=True)
                fitting = bisect.bisect_left(ends, self._data.max_length, key=lambda end: length(turn(end).prompt))
                ends = ends[: fitting + 1]
        return list(map(turn, ends))

    def _refuse_long_row(self, example: Example, size: str, *, can_be_cut: bool) -> None:
        problem = f"{size}, and data.max_length is {self._data.max_length}"
        if self._data.too_long == "fail":
            raise InputError(f"{example.origin} has {problem}. Raise it, or set data.too_long.")
        if self._data.too_long == "drop" or not can_be_cut:
            raise RowError(problem)

    def _tokens(self, example: Example, sides: list[list[Turn]], encoded: Iterator[list[int]]) -> Tokens:
        if example.text:
            return self._text(next(encoded))
        if example.tokens:
            return self._given(example.tokens, example)
        everything = self._data.train_on == "all" and example.label is None and len(sides) == 1
        # All of the row's texts are taken before any can fail, so that the next row starts at its own.
        pairs = [[(turn, next(encoded), next(encoded)) for turn in side] for side in sides]
        split = [[self._split(turn, prompt, whole, everything) for turn, prompt, whole in side] for side in pairs]
        fitted = [self._fit(side, example) for side in split]
        if len(fitted) == 2 and fitted[0] == fitted[1]:
            raise RowError(_SAME_ANSWERS)
        if not all(any(True in turn.trained for turn in side) for side in fitted):
            raise RowError("no token within data.max_length is trained")
        sequences = _join(fitted[0], example.label is not False, everything)
        if len(fitted) == 2:
            sequences += _join(fitted[1], False, False)
        if example.label is False:
            return Tokens(sequences, fitted != split)
        last = fitted[0][-1]
        return Tokens(sequences, fitted != split, sides[0][len(fitted[0]) - 1], last.prompt, last.answer)

    def _text(self, ids: list[int]) -> Tokens:
        """A pre-training text, with one start token and one end token whether or not it spells them."""
        text = without_prefix(ids, self._tokenizer.start_ids)
        ending = [] if text[-1:] == [self._end] else [self._end]
        ids = self._tokenizer.start_ids + text + ending
        return Tokens([Sequence(ids, [False] + [True] * (len(ids) - 1))])

    def _split(self, turn: Turn, prompt: list[int], whole: list[int], everything: bool) -> _Encoded:
        answer = self._answer(turn, prompt, whole)
        if everything or not turn.untrained:
            return _Encoded(prompt, answer, [True] * len(answer))
        # A token that lies across a span's edge is left out, unless only its white space lies inside.
        text = turn.prompt + turn.answer
        spans = [(len(turn.prompt) + start, len(turn.prompt) + end) for start, end in turn.untrained]

        def is_trained(start: int, end: int) -> bool:
            return not any(
                first <= start <= end <= last or text[max(start, first) : min(end, last)].strip()
                for first, last in spans
                if start < last
            )

        offsets = self._tokenizer.backend.encode(text, add_special_tokens=False).offsets[-len(answer) :]
        trained = [is_trained(*offset) for offset in offsets]
        return _Encoded(prompt, answer, [False] * (len(answer) - len(trained)) + trained)

    def _answer(self, turn: Turn, prompt: list[int], whole: list[int]) -> list[int]:
        if prompt and whole[: len(prompt)] == prompt:
            return whole[len(prompt) :]
        # A token spans the boundary, but a served prompt is tokenized alone. A lead stops a space being put in front.
        wanted = self._tokenizer.decode(whole)
        for lead in ("", self._tokenizer.decode([self._end]), "\n", "0"):
            before, both = self._tokenizer.encode([lead, lead + turn.answer])
            answer = without_prefix(both, before)
            if prompt and self._tokenizer.decode(prompt + answer) == wanted:
                return answer
        raise RowError("the answer cannot be tokenized apart from its prompt")

    def _fit(self, turns: list[_Encoded], example: Example) -> list[_Encoded]:
        most = self._data.max_length
        length = max([len(prompt) + len(answer) for prompt, answer, _ in turns])
        if length <= most:
            return turns
        self._refuse_long_row(example, f"{length} tokens", can_be_cut=len(turns[0].prompt) < most)
        return [
            _Encoded(prompt, answer[: most - len(prompt)], trained[: most - len(prompt)])
            for prompt, answer, trained in itertools.takewhile(lambda turn: len(turn.prompt) < most, turns)
        ]

    def _given(self, given: list[Sequence], example: Example) -> Tokens:
        """The sequences of a row that came tokenized, cut to fit."""
        sequences = []
        for sequence in given:
            ids = sequence.input_ids
            if max(ids) >= self._vocabulary:
                raise RowError(f"the token id {max(ids)} is not in this model's vocabulary")
            most = len(ids) if self._packs else self._data.max_length
            if len(ids) > most:
                self._refuse_long_row(example, f"{len(ids)} tokens", can_be_cut=any(sequence.trained[:most]))
            sequences.append(Sequence(ids[:most], sequence.trained[:most], sequence.desirable))
        ids = sequences[0].input_ids
        if len(sequences) == 2 and ids == sequences[1].input_ids:
            raise RowError(_SAME_ANSWERS)
        start, end = sequences[0].trained_spans[-1]
        return Tokens(sequences, sequences != given, None, ids[:start], ids[start:end])


def _batches(examples: Iterable[Example]) -> Iterator[list[Example]]:
    batch: list[Example] = []
    size = 0
    for example in examples:
        batch.append(example)
        size += example.characters * (len(example.messages) // 2 + 1)  # each turn renders those before it
        if len(batch) == _ROWS_AT_ONCE or size > _CHARACTERS_AT_ONCE:
            yield batch
            batch = []
            size = 0
    yield batch


def _refuse_long_word(*texts: str) -> None:
    for text in texts:
        if len(text) > LONGEST_WORD and _LONG_WORD.search(text):
            raise RowError(f"one word, or one run of white space, is over the limit of {LONGEST_WORD:,} characters")


def _join(turns: list[_Encoded], desirable: bool, everything: bool) -> list[Sequence]:
    """Join turns into one sequence while each extends the last, and begin another where the template rewrote one."""
    sequences: list[Sequence] = []
    for prompt, answer, flags in turns:
        before = sequences[-1].input_ids if sequences else []
        seen = [False]
        if before and prompt[: len(before)] == before:
            seen = sequences.pop().trained
        elif before and everything:  # what both share is trained once
            seen = [False] * max(1, len(os.path.commonprefix([before, prompt])))  # noqa: RUF071 - not paths
        rest = [everything] * (len(prompt) - len(seen))
        sequences.append(Sequence(prompt + answer, seen + rest + flags, desirable))
    return sequences
