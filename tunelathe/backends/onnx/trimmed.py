"""Writes a second graph on an engine's weights, which computes logits only for the last tokens of a pass.

The builder's graph computes them for every token, which is a fifth of a small model's work and most of a long prompt's
memory. That graph stays as it is, for those who load the engine themselves.
"""

from pathlib import Path

import numpy as np
import onnx_ir as ir

from tunelathe.backends.onnx.graph import GRAPH, Nodes
from tunelathe.backends.onnx.session import FIRST_READ, LAST_LOGITS, TRIMMED_GRAPH

_TO_THE_END = np.array([np.iinfo(np.int64).max]), np.array([1])  # Slice's end, and the axis of the tokens


def write_trimmed(folder: Path) -> None:
    model = ir.load(folder / GRAPH)
    graph, (logits, *caches) = model.graph, model.graph.outputs
    assert logits.shape is not None
    batch, _, vocabulary = logits.shape
    graph.inputs.append(first := ir.val(FIRST_READ, ir.DataType.INT64, [1]))
    # Nodes that feed no cache come after the last attention, and so treat each token alone.
    every_token = _nodes_behind(caches)
    for node in [node for node in graph if node not in every_token]:
        add = Nodes(graph, node, f"{node.name}/read")
        for index, value in enumerate(node.inputs):
            if value is not None and (source := value.producer()) in every_token and source.op_type != "Constant":
                node.replace_input_with(index, add("Slice", value, first, *_TO_THE_END))
        for value in node.outputs:
            value.shape = None
    # The runtime takes logits for every token or, where the shape says so, for the last alone.
    row = ir.val(LAST_LOGITS, logits.dtype, ir.Shape([batch, 1, vocabulary]))
    graph.append(last := ir.node("Identity", [logits], outputs=[row]))
    last.replace_input_with(0, Nodes(graph, last, LAST_LOGITS)("Slice", logits, np.array([-1]), *_TO_THE_END))
    graph.outputs.append(row)
    ir.save(model, folder / TRIMMED_GRAPH)


def _nodes_behind(values: list[ir.Value]) -> set[ir.Node]:
    found, waiting = set[ir.Node](), list[ir.Value | None](values)
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in found:
            found.add(node)
            waiting += node.inputs
    return found
