"""A classifier's engine, run by ONNX Runtime."""

from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from tunelathe.backends.onnx.graph import GRAPH
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.hardware import compute_threads
from tunelathe.inference.label_session import LabelSession

_TOKENS_AT_ONCE = 256
"""More would push a batch out of the processor's cache."""
_ONLY_ERRORS = 3


def load_graph(path: Path) -> onnxruntime.InferenceSession:
    """Each call computes on its caller's thread. Cores are used better by a row each than by sharing one."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = _ONLY_ERRORS
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxLabelSession(LabelSession):
    """Only rows of one length share a batch, and each token is quantized alone. So no row changes another's reply."""

    batching = "continuous"

    def __init__(self, folder: Path, at_once: int | None) -> None:
        super().__init__(LabelTokenizer(folder))
        self._graph = load_graph(folder / GRAPH)
        self.slots = at_once or compute_threads()

    def logits(self, prompts: list[list[int]]) -> np.ndarray:
        if len(prompts) == 1:
            return self._run(prompts)
        batches = list(_equally_long(prompts))
        with ThreadPoolExecutor(compute_threads()) as pool:
            found = list(pool.map(lambda batch: self._run([prompts[at] for at in batch]), batches))
        return np.concatenate(found)[np.concatenate(batches).argsort()]

    def _run(self, prompts: list[list[int]]) -> np.ndarray:
        ids = np.array(prompts, np.int64)
        logits: np.ndarray = self._graph.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
        return logits


def _equally_long(prompts: list[list[int]]) -> Iterator[list[int]]:
    """The prompts' places, in batches."""
    by_length = defaultdict(list)
    for at, prompt in enumerate(prompts):
        by_length[len(prompt)].append(at)
    for length, places in by_length.items():
        size = max(1, _TOKENS_AT_ONCE // length)
        yield from (places[start : start + size] for start in range(0, len(places), size))
