"""Turns examples into the token sequences that an objective trains on, a batch at a time."""

import bisect
import itertools
import re
from array import array
from collections.abc import Iterator
from typing import NamedTuple

from tunelathe.data.encode import Encoder
from tunelathe.data.example import Example, Message, RowError
from tunelathe.data.render import Renderer, Turn
from tunelathe.data.tokens import Case, Packed
from tunelathe.errors import InputError
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data

ID_BYTES = 4
LONGEST_WORD = 1_000_000
"""In characters. A tokenizer takes about 150 bytes for each character of a word."""
_LONG_WORD = re.compile(rf"(?<!\S)\S{{{LONGEST_WORD + 1}}}|(?<!\s)\s{{{LONGEST_WORD + 1}}}")
_FEW_TURNS = 16


class Tokens(NamedTuple):
    sequences: list[Packed]
    last: Turn | None = None
    """The last desirable turn, which is the one that is scored."""
    prompt: bytes = b""
    answer: bytes = b""
    is_cut: bool = False


class _Encoded(NamedTuple):
    """One trained turn."""

    prompt: bytes
    answer: bytes
    trained: bytes
    """A flag for each token of the answer."""


def unpack_ids(ids: bytes) -> list[int]:
    return array("i", ids).tolist()


class Sequencer:
    def __init__(self, tokenizer: ChatTokenizer, data: Data, *, packs: bool) -> None:
        self._tokenizer, self._data, self._packs = tokenizer, data, packs
        self.renderer = Renderer(tokenizer.template, tokenizer.stops, tokenizer.control_tokens.values())
        self._encoder = Encoder(tokenizer)
        vocabulary = tokenizer.backend.get_vocab()
        self._vocabulary = max(vocabulary.values()) + 1
        self._most_characters = max(data.max_length * max(map(len, vocabulary)), LONGEST_WORD)
        """More than any row within data.max_length can have."""
        end = tokenizer.backend.token_to_id(tokenizer.named_tokens.get("eos_token", ""))
        self._end = array("i", [tokenizer.stop_ids[0] if end is None else end]).tobytes()
        self._start = array("i", tokenizer.start_ids).tobytes()

    def tokenize(self, examples: list[Example]) -> Iterator[Tokens | RowError]:
        rendered: list[list[list[Turn]] | RowError] = []
        texts: list[str] = []
        for example in examples:
            try:
                rendered.append(sides := self._render(example))
            except RowError as error:
                rendered.append(error)
                continue
            texts += [text for side in sides for turn in side for text in (turn.prompt, turn.prompt + turn.answer)]
            texts += [example.text] if example.text else []
        encoded = iter(self._encoder.encode(texts))
        for example, turns in zip(examples, rendered, strict=True):
            try:
                yield turns if isinstance(turns, RowError) else self._tokens(example, turns, encoded)
            except RowError as error:
                yield error

    def case(self, source: int, example: Example, tokens: Tokens) -> Case | None:
        prompt, answer = unpack_ids(tokens.prompt), unpack_ids(tokens.answer)
        if tokens.last:
            *messages, reply = tokens.last.messages
            calls = [call["function"] for call in reply.get("tool_calls", ())]
            asked = (messages, example.tools, calls, tokens.last.options)
            return Case(source, tokens.last.prompt, prompt, answer, reply["content"], *asked)
        if len(prompt) < 2:
            return None
        reference = self._tokenizer.decode([token for token in answer if token not in self._tokenizer.stop_ids])
        return Case(source, self._tokenizer.decode(prompt), prompt, answer, reference)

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
            if (characters := len(rendered.prompt) + len(rendered.answer)) <= self._most_characters:
                return rendered
            self._refuse_long_row(example, f"{characters:,} characters", can_be_cut=True)
            return rendered._replace(
                prompt=rendered.prompt[: self._most_characters], answer=rendered.answer[: self._most_characters]
            )

        def length(text: str) -> int:
            return len(self._encoder.encode([text])[0]) // ID_BYTES

        if len(ends) > _FEW_TURNS:
            last = turn(ends[-1])
            if (tokens := length(last.prompt + last.answer)) > self._data.max_length:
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

    def _tokens(self, example: Example, sides: list[list[Turn]], encoded: Iterator[bytes]) -> Tokens:
        if example.text:
            ids = self._start + next(encoded).removeprefix(self._start).removesuffix(self._end) + self._end
            return Tokens([Packed(ids, b"\0" + b"\1" * (len(ids) // ID_BYTES - 1))])
        if example.tokens:
            return self._given(example)
        everything = self._data.train_on == "all" and example.label is None and len(sides) == 1
        pairs = [[(turn, next(encoded), next(encoded)) for turn in side] for side in sides]
        split = [[self._split(turn, prompt, whole, everything) for turn, prompt, whole in side] for side in pairs]
        fitted = [self._fit(side, example) for side in split]
        if len(fitted) == 2 and fitted[0] == fitted[1]:
            raise RowError("the chosen and the rejected answer have the same tokens within data.max_length")
        if not all(any(1 in turn.trained for turn in side) for side in fitted):
            raise RowError("no token within data.max_length is trained")
        sequences = _join(fitted[0], example.label is not False, everything)
        if len(fitted) == 2:
            sequences += _join(fitted[1], False, False)
        if example.label is False:
            return Tokens(sequences, is_cut=fitted != split)
        last = fitted[0][-1]
        return Tokens(sequences, sides[0][len(fitted[0]) - 1], last.prompt, last.answer, fitted != split)

    def _split(self, turn: Turn, prompt: bytes, whole: bytes, everything: bool) -> _Encoded:
        answer = self._answer(turn, prompt, whole)
        count = len(answer) // ID_BYTES
        if everything or not turn.untrained:
            return _Encoded(prompt, answer, b"\1" * count)
        # A token that lies across a span's edge is left out, unless only its white space lies inside.
        text, before = turn.prompt + turn.answer, len(turn.prompt)
        spans = [(before + start, before + end) for start, end in turn.untrained]

        def is_trained(start: int, end: int) -> bool:
            return not any(
                first <= start <= end <= last or text[max(start, first) : min(end, last)].strip()
                for first, last in spans
                if start < last
            )

        offsets = self._tokenizer.backend.encode(text, add_special_tokens=False).offsets[-count:]
        return _Encoded(prompt, answer, bytes(is_trained(*offset) for offset in offsets).rjust(count, b"\0"))

    def _answer(self, turn: Turn, prompt: bytes, whole: bytes) -> bytes:
        if prompt and whole.startswith(prompt):
            return whole[len(prompt) :]
        # A token spans the boundary, but a served prompt is tokenized alone. A lead stops a space being put in front.
        wanted = self._tokenizer.decode(unpack_ids(whole))
        for lead in ("", self._tokenizer.decode(unpack_ids(self._end)), "\n", "0"):
            before, both = self._encoder.encode([lead, lead + turn.answer])
            answer = both.removeprefix(before)
            if prompt and self._tokenizer.decode(unpack_ids(prompt + answer)) == wanted:
                return answer
        raise RowError("the answer cannot be tokenized apart from its prompt")

    def _fit(self, turns: list[_Encoded], example: Example) -> list[_Encoded]:
        most = self._data.max_length * ID_BYTES
        length = max([len(prompt) + len(answer) for prompt, answer, _ in turns])
        if length <= most:
            return turns
        self._refuse_long_row(example, f"{length // ID_BYTES} tokens", can_be_cut=len(turns[0].prompt) < most)
        return [
            _Encoded(prompt, answer[: most - len(prompt)], trained[: (most - len(prompt)) // ID_BYTES])
            for prompt, answer, trained in itertools.takewhile(lambda turn: len(turn.prompt) < most, turns)
        ]

    def _given(self, example: Example) -> Tokens:
        sequences, is_cut = [], False
        for sequence in example.tokens or []:
            if (highest := max(sequence.input_ids)) >= self._vocabulary:
                raise RowError(f"the token id {highest} is not in this model's vocabulary")
            ids, trained, desirable = Packed.of(sequence)
            first = trained.index(1) * ID_BYTES
            turn = _Encoded(ids[:first], ids[first:], b"")
            kept = ids if self._packs else b"".join(self._fit([turn], example)[0])
            is_cut |= kept != ids
            sequences.append(Packed(kept, trained[: len(kept) // ID_BYTES], desirable))
        if len(sequences) == 2 and sequences[0].ids == sequences[1].ids:
            raise RowError("the chosen and the rejected answer have the same tokens within data.max_length")
        ids, trained, _ = sequences[0]
        end = trained.rindex(1) + 1
        start = trained.rindex(0, 0, end) + 1
        return Tokens(sequences, None, ids[: start * ID_BYTES], ids[start * ID_BYTES : end * ID_BYTES], is_cut)


def _refuse_long_word(*texts: str) -> None:
    for text in texts:
        if len(text) > LONGEST_WORD and _LONG_WORD.search(text):
            raise RowError(f"one word, or one run of white space, is over the limit of {LONGEST_WORD:,} characters")


def _join(turns: list[_Encoded], desirable: bool, everything: bool) -> list[Packed]:
    """Join turns into one sequence while each extends the last, and begin another where the template rewrote one."""
    sequences: list[Packed] = []
    for prompt, answer, flags in turns:
        seen = b"\0"
        if sequences and prompt.startswith(sequences[-1].ids):
            seen = sequences.pop().trained
        elif sequences and everything:  # what both share is trained once
            pairs = enumerate(zip(sequences[-1].ids, prompt, strict=False))
            seen = bytes(max(1, next((at for at, (old, new) in pairs if old != new), len(prompt)) // ID_BYTES))
        trained = seen.ljust(len(prompt) // ID_BYTES, b"\1" if everything else b"\0")
        sequences.append(Packed(prompt + answer, trained + flags, desirable))
    return sequences
