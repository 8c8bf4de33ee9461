"""Finds a classifier's labels in the training rows, and turns each row into its text's tokens and its labels'."""

import itertools
from collections.abc import Iterable, Iterator

from tunelathe.data.answer_kinds import WHAT_LABELS_ARE
from tunelathe.data.example import Example, Message, RowError
from tunelathe.data.label_tokenizer import ClassifierSettings, EncodedText, LabelTokenizer
from tunelathe.data.render import Turn
from tunelathe.data.sequences import Tokens
from tunelathe.data.tags import tags_in
from tunelathe.data.taught import PLACEHOLDER
from tunelathe.data.tokens import Sequence
from tunelathe.data.trained_answers import LabelFinder, label_in
from tunelathe.errors import InputError
from tunelathe.models.usual import CHAT_MODEL
from tunelathe.recipe.data import Data

_ROWS_AT_ONCE = 512


class Survey:
    """What some training rows show of the classifier that they would make."""

    def __init__(self, examples: Iterable[Example]) -> None:
        self.finder = LabelFinder()
        self.awaits_teacher = False
        self._systems: dict[bool, set[str | None]] = {False: set(), True: set()}
        self._has_history = {False: False, True: False}
        """Both by whether the rows come from a request log."""
        for example in examples:
            self._add(example)

    def _add(self, example: Example) -> None:
        answer = example.answer
        if example.is_taught and answer and answer["content"] == PLACEHOLDER:
            self.awaits_teacher = True
        elif not self.finder.is_ruled_out:
            self.finder.add(label_in(answer["content"]) if answer else "", example.prompt_hash)
        systems = self._systems[example.is_logged]
        if len(systems) < 2:
            systems.add(example.system)
        self._has_history[example.is_logged] |= sum(turn["role"] != "system" for turn in _prompt_of(example)) > 1

    def settings(self, max_length: int) -> ClassifierSettings:
        """Callers send what they like, so a log has a say in what is read only if it is all there is."""
        is_logged = not self._systems[False]
        return ClassifierSettings(
            labels=[] if self.awaits_teacher else list(self.finder.labels),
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
            f"To learn other answers, set `model` to a chat model, such as {CHAT_MODEL}."
        ]


class LabelSequencer:
    """Tokenizes examples for a classifier. A text that is too long is cut, as it will be when it is served."""

    def __init__(self, tokenizer: LabelTokenizer, data: Data, survey: Survey) -> None:
        tokenizer.teach(survey.settings(min(tokenizer.settings.max_length, data.max_length)))
        self._tokenizer = tokenizer
        self._data = data

    def tokenize(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Tokens | RowError]]:
        """Each example with its tokens, or with why it has none."""
        waiting = iter(examples)
        while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
            texts = [self._tokenizer.text_of(_prompt_of(example)) for example in batch]
            for example, text, encoded in zip(batch, texts, self._tokenizer.encode_to_fit(texts), strict=True):
                try:
                    yield example, self._tokens(example, text, encoded)
                except RowError as error:
                    yield example, error

    def _tokens(self, example: Example, text: str, encoded: EncodedText) -> Tokens:
        answer = example.answer
        if answer is None:
            raise RowError("a classifier takes a text and its label, and not token ids")
        if encoded.is_cut and self._data.too_long == "fail":
            most = self._tokenizer.settings.max_length
            raise InputError(f"{example.origin} has more than the {most:,} tokens that are read. Remove data.too_long.")
        ids = self._tokenizer.answer_ids(self._numbers(answer, example)) + self._tokenizer.stop_ids
        sequence = Sequence(encoded.ids + ids, [False] * len(encoded.ids) + [True] * len(ids))
        turn = Turn(text, answer["content"], [*_prompt_of(example), answer], example.chat_template_kwargs)
        return Tokens([sequence], encoded.is_cut, turn, encoded.ids, ids)

    def _numbers(self, answer: Message, example: Example) -> list[int]:
        """The numbers of an answer's labels. A held-out row with another answer stays, and counts as wrong."""
        known = self._tokenizer.numbers
        are_tags = self._tokenizer.settings.are_tags
        text = label_in(answer["content"])
        labels = tags_in(text) if are_tags else [text]
        is_known = labels is not None and all(label in known for label in labels)
        if known and example.job == "training" and not is_known:
            raise RowError(f"its answer is not {'a list of tags' if are_tags else 'a label'}, as the others are")
        return sorted({known[label] for label in labels or () if label in known})


def _prompt_of(example: Example) -> list[Message]:
    """The turns before the last answer that it teaches."""
    answer = example.answer
    return list(itertools.takewhile(lambda turn: turn is not answer, example.messages))
