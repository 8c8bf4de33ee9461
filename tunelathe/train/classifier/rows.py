"""A classifier's rows: each text's tokens, and the numbers of its labels."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.data.tokens import TokenizedExamples

_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])")


@dataclass
class LabelledRows:
    texts: list[np.ndarray]
    labels: list[list[int]]
    label_count: int

    @classmethod
    def stored(cls, folder: Path, tokenizer: LabelTokenizer) -> Self:
        rows = cls([], [], len(tokenizer.settings.labels))
        for sequence in TokenizedExamples(folder).sequences():
            text, numbers = tokenizer.split(sequence.input_ids)
            rows.texts.append(np.array(text, np.int32))
            rows.labels.append(numbers)
        return rows

    @classmethod
    def of_names(cls, tokenizer: LabelTokenizer) -> Self:
        """A row for each label, whose text is the label in words. With few rows, that teaches as much as another."""
        labels = tokenizer.settings.labels
        names = [_BETWEEN_WORDS.sub(" ", label).strip().lower() or label for label in labels]
        texts = [np.array(ids, np.int32) for ids in tokenizer.encode(names)]
        return cls(texts, [[number] for number in range(len(labels))], len(labels))

    def __len__(self) -> int:
        return len(self.texts)

    def __add__(self, other: Self) -> Self:
        return type(self)(self.texts + other.texts, self.labels + other.labels, self.label_count)

    def take(self, places: Sequence[int]) -> Self:
        return type(self)([self.texts[at] for at in places], [self.labels[at] for at in places], self.label_count)

    @property
    def ids(self) -> list[list[int]]:
        return [text.tolist() for text in self.texts]

    @property
    def targets(self) -> Tensor:
        """Whether each row has each label."""
        targets = torch.zeros(len(self), self.label_count, dtype=torch.bool)
        places = [at for at, numbers in enumerate(self.labels) for _ in numbers]
        targets[places, [number for numbers in self.labels for number in numbers]] = True
        return targets
