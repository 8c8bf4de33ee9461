"""What a version's answers are like: how long one can be, and which labels there are, if they are labels."""

import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from tunelathe.data.sequences import ID_BYTES
from tunelathe.data.tokens import SEQUENCES

LABELS_FILE = "labels.json"
"""In the tokenize step's report, which stays in the store."""
MOST_LABELS = 10_000
LONGEST_LABEL = 80

_TRAINED_SPAN = re.compile(b"\1+")


def reply_cap(longest_answer: int) -> int:
    """Where to cut a reply off, in tokens. It is never less than what scoring allows for the same answers."""
    return 2 * longest_answer + 16


def longest_answer(trained: bytes) -> int:
    """The most tokens that are trained in a row, given a flag for each token."""
    return max(map(len, _TRAINED_SPAN.findall(trained)), default=0)


def stored_answers(folder: Path) -> Iterator[bytes]:
    """The packed token ids of each desirable answer in a folder of tokenized rows."""
    with pa.memory_map(str(folder / SEQUENCES)) as file:
        batches = pa.ipc.open_file(file)
        for number in range(batches.num_record_batches):
            batch = batches.get_batch(number)
            batch = batch.filter(batch["desirable"])
            ids = batch["input_ids"].flatten().to_numpy().tobytes()
            trained = batch["trained"].flatten().to_numpy(zero_copy_only=False).tobytes()
            for span in _TRAINED_SPAN.finditer(trained):  # a row's first token is never trained, so none joins two
                yield ids[span.start() * ID_BYTES : span.end() * ID_BYTES]


class LabelFinder:
    """Tells from the training answers, one at a time, whether they are labels.

    They are if all are short lines other than JSON, and if they come twice each on average.
    """

    def __init__(self) -> None:
        self.is_ruled_out = False
        self._counts: Counter[str] = Counter()

    def add(self, answer: str) -> None:
        if self.is_ruled_out:
            return
        label = answer.strip()
        self._counts[label] += 1
        self.is_ruled_out = not could_be_label(label) or len(self._counts) > MOST_LABELS

    @property
    def labels(self) -> list[str]:
        """In order, or empty if the answers are not labels."""
        if self.is_ruled_out or not 2 <= len(self._counts) <= self._counts.total() / 2:
            return []
        return sorted(self._counts)


def could_be_label(text: str) -> bool:
    is_json = text.startswith(("{", '["', "[{", "[]"))
    return 0 < len(text) <= LONGEST_LABEL and "\n" not in text and not is_json
