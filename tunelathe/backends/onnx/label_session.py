"""A classifier's engine, run by ONNX Runtime."""

import threading
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.hardware import compute_threads
from tunelathe.inference.label_session import LabelSession

GRAPH = "model.onnx"  # not taken from graph.py, whose imports only a build has
_TOKENS_AT_ONCE = 1024
_FEWEST_SHARED_TOKENS = 32
"""A shorter row takes less time than handing its parts to other cores."""
_ONLY_ERRORS = 3


def load_graph(path: Path, threads: int = 1) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")  # the cores are needed between calls
    options.log_severity_level = _ONLY_ERRORS
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxLabelSession(LabelSession):
    """Only rows of one length share a batch, and each token is quantized alone. So no row changes another's reply.

    Cores are used best by a call each. Only a long row that is asked about by itself is spread over them all.
    """

    batching = "continuous"

    def __init__(self, folder: Path, at_once: int | None) -> None:
        super().__init__(LabelTokenizer(folder))
        self._threads = compute_threads()
        self._on_one_core = load_graph(folder / GRAPH)
        self._on_all_cores = load_graph(folder / GRAPH, self._threads) if self._threads > 1 else self._on_one_core
        self._callers: set[int] = set()
        self.slots = at_once or self._threads

    def logits(self, prompts: list[list[int]]) -> np.ndarray:
        if len(prompts) == 1:
            return self._of_one_row(prompts[0])
        batches = sorted(_equally_long(prompts), key=lambda batch: -len(batch) * len(prompts[batch[0]]))
        with ThreadPoolExecutor(self._threads) as pool:
            found = list(pool.map(lambda batch: _run(self._on_one_core, [prompts[at] for at in batch]), batches))
        return np.concatenate(found)[np.concatenate(batches).argsort()]

    def _of_one_row(self, prompt: list[int]) -> np.ndarray:
        self._callers.add(threading.get_ident())
        try:
            is_spread = len(self._callers) == 1 and len(prompt) >= _FEWEST_SHARED_TOKENS
            return _run(self._on_all_cores if is_spread else self._on_one_core, [prompt])
        finally:
            self._callers.remove(threading.get_ident())


def _run(graph: onnxruntime.InferenceSession, prompts: list[list[int]]) -> np.ndarray:
    ids = np.array(prompts, np.int64)
    logits: np.ndarray = graph.run(None, {"input_ids": ids, "attention_mask": np.ones_like(ids)})[0]
    return logits


def _equally_long(prompts: list[list[int]]) -> Iterator[list[int]]:
    """The prompts' places, in batches."""
    by_length = defaultdict(list)
    for at, prompt in enumerate(prompts):
        by_length[len(prompt)].append(at)
    for length, places in by_length.items():
        size = max(1, _TOKENS_AT_ONCE // length)
        yield from (places[start : start + size] for start in range(0, len(places), size))
