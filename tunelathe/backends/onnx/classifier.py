"""Builds a classifier's engine: one graph from token ids to each label's logit."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch

from tunelathe.backends.onnx.integers import quantize_graph
from tunelathe.backends.onnx.label_session import load_graph
from tunelathe.backends.onnx.names import GRAPH, WEIGHTS
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.errors import TunelatheError
from tunelathe.models.classifier import Encoder, load_encoder
from tunelathe.models.folder import copy_tokenizer
from tunelathe.progress import Progress
from tunelathe.recipe.engines import Onnx
from tunelathe.work.base import Context

_INPUTS = ["input_ids", "attention_mask"]
_OPSET = 18
_LONGEST_CHECKED = 300
"""Tokens, which is past the window of ModernBERT's local attention."""
_TOLERANCE = 0.01


class _AlikeInAnyBatch(Encoder):
    """The runtime sums a lone row in another order than one of several. So the last layers always get a spare row."""

    def from_states(self, states: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return super().from_states(*(torch.cat([each[:1], each]) for each in (states, attention_mask)))[1:]


def build_classifier(engine: Onnx, model: Path, target: Path, context: Context) -> None:
    tokenizer = LabelTokenizer(model)
    classifier = load_encoder(model, tokenizer.prompt_tokens, torch.device("cpu"), attn_implementation="eager")
    exported = context.folder("exported") / GRAPH
    context.progress(Progress("exporting"))
    traced = _AlikeInAnyBatch(classifier.transformer, classifier.pooling, list(classifier.layers)).eval()
    _export(traced, tokenizer.encode(["a b c d", "a"]), exported)
    _check(classifier, tokenizer.encode(["a", "one 2 three, " * (_LONGEST_CHECKED // 4), "b c d e f"]), exported)
    graph = ir.load(exported)
    if engine.quantization != "none":
        context.progress(Progress(f"quantizing to {engine.quantization}"))
        # The head is a Gemm, and so stays in floats. Rotating alone is as exact here as smoothing too.
        quantize_graph(graph.graph, products=True, ranges={})
        graph.opset_imports["com.microsoft"] = 1
    ir.save(graph, target / GRAPH, external_data=WEIGHTS)
    copy_tokenizer(model, target)


def _export(classifier: Encoder, rows: list[list[int]], path: Path) -> None:
    """Trace the model. torch's newer exporter would need another package."""
    axes = {name: {0: "rows", 1: "tokens"} for name in _INPUTS} | {"logits": {0: "rows"}}
    names = {"input_names": _INPUTS, "output_names": ["logits"], "dynamic_axes": axes}
    try:
        torch.onnx.export(classifier, classifier.padded(rows), str(path), dynamo=False, opset_version=_OPSET, **names)  # type: ignore[arg-type]
    except RuntimeError as error:
        reason = str(error).splitlines()[0]
        raise TunelatheError(f"This encoder cannot be exported to ONNX ({reason:.200}). Set `engines: []`.") from error


def _check(classifier: Encoder, rows: list[list[int]], path: Path) -> None:
    """A trace keeps only the path that its own rows took, so try it on rows of other lengths, padded and alone."""
    graph = load_graph(path)
    for batch in (rows, rows[:1]):
        inputs = {name: tensor.numpy() for name, tensor in zip(_INPUTS, classifier.padded(batch), strict=True)}
        difference = np.abs(graph.run(None, inputs)[0] - classifier.outputs(batch).numpy()).max()
        if not difference <= _TOLERANCE:
            raise TunelatheError(
                f"In ONNX, this encoder's logits differ from torch's by {difference:.2g}. Set `engines: []`."
            )
