"""Turns each of a classifier's rows into the tokens of its text and of its labels."""

import itertools
from collections.abc import Iterable, Iterator

from tunelathe.data.example import Example, Message, RowError
from tunelathe.data.label_survey import Survey
from tunelathe.data.label_tokenizer import EncodedText, LabelTokenizer
from tunelathe.data.render import Turn
from tunelathe.data.sequences import Tokens
from tunelathe.data.tags import labels_in, tags_answer, tags_in
from tunelathe.data.tokens import Sequence
from tunelathe.data.trained_answers import label_in
from tunelathe.errors import InputError
from tunelathe.recipe.data import Data

_ROWS_AT_ONCE = 512


class LabelSequencer:
    """Tokenizes examples for a classifier. A text that is too long is cut, as it will be when it is served."""

    def __init__(self, tokenizer: LabelTokenizer, data: Data, survey: Survey) -> None:
        tokenizer.teach(survey.settings(min(tokenizer.settings.max_length, data.max_length)))
        self._tokenizer = tokenizer
        self._data = data
        self._respellings = survey.respellings

    def tokenize(self, examples: Iterable[Example]) -> Iterator[tuple[Example, Tokens | RowError]]:
        """Each example with its tokens, or with why it has none."""
        waiting = iter(examples)
        while batch := list(itertools.islice(waiting, _ROWS_AT_ONCE)):
            texts = [self._tokenizer.text_of(example.before_answer) for example in batch]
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
        answer = self._respelt(answer)
        ids = self._tokenizer.answer_ids(self._numbers(answer, example)) + self._tokenizer.stop_ids
        sequence = Sequence(encoded.ids + ids, [False] * len(encoded.ids) + [True] * len(ids))
        turn = Turn(text, answer["content"], [*example.before_answer, answer], example.chat_template_kwargs)
        return Tokens([sequence], encoded.is_cut, turn, encoded.ids, ids)

    def _respelt(self, answer: Message) -> Message:
        labels = labels_in(label_in(answer["content"]))
        if self._respellings.keys().isdisjoint(labels):
            return answer
        usual = [self._respellings.get(label, label) for label in labels]
        return answer | {"content": tags_answer(usual) if self._tokenizer.settings.are_tags else usual[0]}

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
