"""A classifier's weights, run by torch."""

from pathlib import Path

import numpy as np

from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.inference.label_session import LabelSession
from tunelathe.models.classifier import load_encoder
from tunelathe.models.load import best_device


class TorchLabelSession(LabelSession):
    batching = "none"

    def __init__(self, folder: Path, tokenizer: LabelTokenizer) -> None:
        super().__init__(tokenizer)
        self._model = load_encoder(folder, tokenizer.prompt_tokens, best_device())

    def logits(self, prompts: list[list[int]]) -> np.ndarray:
        return self._model.outputs(prompts).numpy()
