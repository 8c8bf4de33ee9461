"""Writes the graphs that a session runs, on the same weights. They compute only the logits that are read.

The builder's graph computes them for every token, which is a fifth of a small model's work and most of a long prompt's
memory. That graph stays as it is, for those who load the engine themselves.
"""

from pathlib import Path

import onnx_ir as ir

from tunelathe.backends.onnx.graph import Nodes
from tunelathe.backends.onnx.names import GRAPH, READ, SLOTTED_GRAPH, TRIMMED_GRAPH
from tunelathe.backends.onnx.runtime import LANES, is_small
from tunelathe.backends.onnx.slots import add_slots, takes_slots

_SLOTS = 8
"""An idle slot costs a little in every shared pass, so further requests take passes of their own."""


def write_trimmed(folder: Path) -> None:
    model = ir.load(folder / GRAPH)
    has_slots = takes_slots(model.graph)
    _trim(model.graph)
    ir.save(model, folder / TRIMMED_GRAPH)
    if has_slots:
        add_slots(model.graph, _SLOTS // LANES if is_small(folder) else _SLOTS)
        ir.save(model, folder / SLOTTED_GRAPH)


def _trim(graph: ir.Graph) -> None:
    _, *caches = graph.outputs
    read = ir.val(READ, ir.DataType.INT64, ["read_count"])
    graph.inputs.append(read)
    # Nodes that feed no cache come after the last attention, and so treat each token alone.
    every_token = _nodes_behind(caches)
    for node in [node for node in graph if node not in every_token]:
        add = Nodes(graph, node, f"{node.name}/read")
        for index, value in enumerate(node.inputs):
            if value is not None and (source := value.producer()) in every_token and source.op_type != "Constant":
                node.replace_input_with(index, add("Gather", value, read, axis=1))
        for value in node.outputs:
            value.shape = None


def _nodes_behind(values: list[ir.Value]) -> set[ir.Node]:
    found, waiting = set[ir.Node](), list[ir.Value | None](values)
    while waiting:
        if (value := waiting.pop()) is not None and (node := value.producer()) is not None and node not in found:
            found.add(node)
            waiting += node.inputs
    return found
