"""Turns examples into the token sequences that an objective trains on, a batch at a time."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from tunelathe.data.encode import Encoder
from tunelathe.data.example import Example, RowError
from tunelathe.data.render import Renderer, Turn
from tunelathe.data.tokens import Case, Packed
from tunelathe.errors import InputError
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.data import Data

ID_BYTES = 4


class Tokens(NamedTuple):
    sequences: list[Packed]
    last: Turn | None = None
    """The last desirable turn, which is the one that is scored."""
    prompt: bytes = b""
    answer: bytes = b""
    is_cut: bool = False


def unpack_ids(ids: bytes) -> list[int]:
    return array("i", ids).tolist()


class Sequencer:
    def __init__(self, tokenizer: ChatTokenizer, data: Data, *, packs: bool) -> None:
        self._tokenizer, self._data, self._packs = tokenizer, data, packs
        self.renderer = Renderer(tokenizer)
        self._encoder = Encoder(tokenizer)
        self._vocabulary = max(tokenizer.backend.get_vocab().values()) + 1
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
            return Case(source, tokens.last.prompt, prompt, answer, reply["content"], messages, example.tools, calls)
        if len(prompt) < 2:
            return None
        reference = self._tokenizer.decode([token for token in answer if token not in self._tokenizer.stop_ids])
        return Case(source, self._tokenizer.decode(prompt), prompt, answer, reference)

    def _render(self, example: Example) -> list[list[Turn]]:
        """The trained turns of each answer: two for a preference, and none for text."""
        messages, tools = example.messages, example.tools
        if example.chosen and example.rejected:
            return [self.renderer.turns(messages + s, tools, len(messages)) for s in (example.chosen, example.rejected)]
        start = 0
        if example.label is not None or (messages and self._data.train_on == "last"):
            start = max(i for i, turn in enumerate(messages) if turn["role"] == "assistant" and "weight" not in turn)
        return [self.renderer.turns(messages, tools, start)] if messages else []

    def _tokens(self, example: Example, sides: list[list[Turn]], encoded: Iterator[bytes]) -> Tokens:
        if example.text:
            ids = self._start + next(encoded).removeprefix(self._start).removesuffix(self._end) + self._end
            return Tokens([Packed(ids, b"\0" + b"\1" * (len(ids) // ID_BYTES - 1))])
        if example.tokens:
            return self._given(example)
        pairs = [[(turn, next(encoded), next(encoded)) for turn in side] for side in sides]
        split = [[(prompt, self._answer(turn, prompt, whole)) for turn, prompt, whole in side] for side in pairs]
        fitted = [self._fit(side, example) for side in split]
        if len(fitted) == 2 and fitted[0] == fitted[1]:
            raise RowError("the chosen and the rejected answer have the same tokens within data.max_length")
        everything = self._data.train_on == "all" and example.label is None and len(sides) == 1
        sequences = _join(fitted[0], example.label is not False, everything)
        if len(fitted) == 2:
            sequences += _join(fitted[1], False, False)
        if example.label is False:
            return Tokens(sequences, is_cut=fitted != split)
        last = len(fitted[0]) - 1
        return Tokens(sequences, sides[0][last], *fitted[0][last], fitted != split)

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

    def _fit(self, turns: list[tuple[bytes, bytes]], example: Example) -> list[tuple[bytes, bytes]]:
        most = self._data.max_length * ID_BYTES
        length = max([len(prompt) + len(answer) for prompt, answer in turns])
        if length <= most:
            return turns
        problem = f"{length // ID_BYTES} tokens, and data.max_length is {self._data.max_length}"
        if self._data.too_long == "fail":
            raise InputError(f"{example.source}, line {example.line} has {problem}. Raise it, or set data.too_long.")
        if self._data.too_long == "drop" or len(turns[0][0]) >= most:
            raise RowError(problem)
        count = next((index for index, (prompt, _) in enumerate(turns) if len(prompt) >= most), len(turns))
        return [(prompt, answer[: most - len(prompt)]) for prompt, answer in turns[:count]]

    def _given(self, example: Example) -> Tokens:
        sequences, is_cut = [], False
        for sequence in example.tokens or []:
            if (highest := max(sequence.input_ids)) >= self._vocabulary:
                raise RowError(f"the token id {highest} is not in this model's vocabulary")
            ids, trained, desirable = Packed.of(sequence)
            first = trained.index(1) * ID_BYTES
            kept = ids if self._packs else b"".join(self._fit([(ids[:first], ids[first:])], example)[0])
            is_cut |= kept != ids
            sequences.append(Packed(kept, trained[: len(kept) // ID_BYTES], desirable))
        if len(sequences) == 2 and sequences[0].ids == sequences[1].ids:
            raise RowError("the chosen and the rejected answer have the same tokens within data.max_length")
        ids, trained, _ = sequences[0]
        end = trained.rindex(1) + 1
        start = trained.rindex(0, 0, end) + 1
        return Tokens(sequences, None, ids[: start * ID_BYTES], ids[start * ID_BYTES : end * ID_BYTES], is_cut)


def _join(turns: list[tuple[bytes, bytes]], desirable: bool, everything: bool) -> list[Packed]:
    """One sequence while each turn extends the last; a new one wherever the template rewrote what came before."""
    sequences: list[Packed] = []
    for prompt, answer in turns:
        seen = b"\0"
        if sequences and prompt.startswith(sequences[-1].ids):
            seen = sequences.pop().trained
        elif sequences and everything:  # what both share is trained once
            pairs = enumerate(zip(sequences[-1].ids, prompt, strict=False))
            seen = bytes(max(1, next((at for at, (old, new) in pairs if old != new), len(prompt)) // ID_BYTES))
        trained = seen.ljust(len(prompt) // ID_BYTES, b"\1" if everything else b"\0")
        sequences.append(Packed(prompt + answer, trained + b"\1" * (len(answer) // ID_BYTES), desirable))
    return sequences
