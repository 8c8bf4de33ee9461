"""A split's examples as one objective sees them, with what the reference model made of each."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from tunelathe.data.tokens import SEQUENCES, TokenizedExamples
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.train import Objective
from tunelathe.train.batching import TokenizedExample
from tunelathe.train.objectives import RULES, as_rewarded, mismatched


class Rows:
    def __init__(self, folder: Path, objective: Objective, tokenizer: ChatTokenizer, seed: int = 0) -> None:
        self._examples = TokenizedExamples(folder)
        self._ending = _ending(tokenizer) if RULES[objective].has_head else None
        self.reference = torch.full((len(self) if RULES[objective].needs_reference else 0, 3), torch.nan)
        """Log-probabilities of each example's good side, its bad side, and its mismatched pair."""
        # One seeded cycle: neighbours in a file often share their prompt, and would not be mismatched at all.
        cycle = np.random.default_rng(seed).permutation(len(self) if RULES[objective].needs_kl else 0)
        self._partners = np.roll(cycle, 1)[np.argsort(cycle)]

        with pa.memory_map(str(folder / SEQUENCES)) as file:
            lengths = pc.list_value_length(pa.ipc.open_file(file).read_all()["input_ids"])
            self.longest: int = (pc.max(lengths).as_py() or 0) * (2 if RULES[objective].paired else 1)
            """About the most tokens that one example brings to a micro-batch."""

    def __len__(self) -> int:
        return len(self._examples)

    def examples(self, numbers: list[int]) -> list[TokenizedExample]:
        examples = [self._examples[number] for number in numbers]
        return examples if self._ending is None else [as_rewarded(example, self._ending) for example in examples]

    def tokens(self, numbers: list[int]) -> int:
        return sum(len(sequence.input_ids) for number in numbers for sequence in self._examples[number])

    def mismatched(self, numbers: list[int], most_tokens: int) -> list[TokenizedExample]:
        return [mismatched(self._examples[n], self._examples[int(self._partners[n])], most_tokens) for n in numbers]


def _ending(tokenizer: ChatTokenizer) -> list[int]:
    """What the template writes after a turn's stop token, such as a newline.

    Whoever uses the reward model renders whole conversations, so its score has to be read after these tokens too.
    """
    turns = [{"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}]
    (ids,) = tokenizer.encode([tokenizer.template.render(turns, prompt=False).rpartition("Answer")[2]])
    stop = next((index for index, token in enumerate(ids) if token in tokenizer.stop_ids), len(ids))
    return ids[stop + 1 :]
