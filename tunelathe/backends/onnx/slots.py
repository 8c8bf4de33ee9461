"""Gives a graph several slots, so that one pass over the weights serves several replies.

A pass lays the replies' tokens end to end, which suits every operator but attention. So each slot gets an attention
node and a cache of its own, and sees nothing of the others. The nodes of all slots but the first lie in a branch,
which a lone request skips.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from tunelathe.backends.onnx.graph import Nodes
from tunelathe.backends.onnx.names import ENDS, IS_SHARED, KEPT, LENGTHS, STARTS, slot_name

_ATTENTION = "GroupQueryAttention"
_PROJECTIONS, _CACHES, _LENGTHS = slice(0, 3), slice(3, 5), slice(5, 7)  # among its inputs


def takes_slots(graph: ir.Graph) -> bool:
    """Whether attention is all that depends on a token's place. A recurrent state or a second table of RoPE does."""
    caches = {value for node in graph if node.op_type == _ATTENTION for value in node.inputs[_CACHES]}
    others = {value.name for value in graph.inputs if value not in caches}
    return others == {"input_ids", "attention_mask"} and all(node.op_type != "If" for node in graph)


@dataclass(frozen=True)
class _Slot:
    """The values that tell a slot's attention what to do."""

    number: int
    span: Sequence[ir.Value]
    """The last arguments of the Slice that gives its tokens."""
    lengths: Sequence[ir.Value]


def add_slots(graph: ir.Graph, count: int) -> None:
    starts = _new_input(graph, STARTS, ir.DataType.INT64, [count])
    ends = _new_input(graph, ENDS, ir.DataType.INT64, [count])
    lengths = _new_input(graph, LENGTHS, ir.DataType.INT32, [count])
    kept = _new_input(graph, KEPT, ir.DataType.INT64, ["kept_count"])
    is_shared = _new_input(graph, IS_SHARED, ir.DataType.BOOL, [])
    add = Nodes(graph, graph[0], "slots")
    token_axis = add.constant(np.array([1]))
    slots = []
    for number in range(count):
        start, end, length = (add("Gather", each, np.array([number])) for each in (starts, ends, lengths))
        last_place = add("Sub", length, np.int32(1))
        slots.append(_Slot(number, [start, end, token_axis], [last_place, add("Squeeze", length)]))
    for node in [node for node in graph if node.op_type == _ATTENTION]:
        _share(graph, node, slots, kept, is_shared)


def _share(graph: ir.Graph, attention: ir.Node, slots: list[_Slot], kept: ir.Value, is_shared: ir.Value) -> None:
    """Put an attention node for each slot in place of the builder's."""
    first = _attend(attention, slots[0], attention.inputs[_CACHES])
    alone = first[-1].outputs[0]
    busy: list[ir.Node] = []
    results = [alone]
    pasts: list[ir.Value] = []
    presents: list[ir.Value] = []
    for slot in slots[1:]:
        caches = [_slot_input(graph, past, slot.number) for past in attention.inputs[_CACHES]]
        busy += _attend(attention, slot, caches)
        results.append(busy[-1].outputs[0])
        pasts += caches
        presents += busy[-1].outputs[1:3]
    busy.append(ir.node("Concat", results, {"axis": 1}))
    busy.append(ir.node("Gather", [busy[-1].outputs[0], kept], {"axis": 1}))
    idle = [ir.node("Identity", [value]) for value in (alone, *pasts)]  # in place, so no cache is copied
    branches = {
        "then_branch": _branch(f"{attention.name}/busy", busy, [busy[-1].outputs[0], *presents]),
        "else_branch": _branch(f"{attention.name}/idle", idle, [node.outputs[0] for node in idle]),
    }
    choice = ir.node("If", [is_shared], branches, num_outputs=len(idle))
    _name([*first, choice], f"{attention.name}/slots")
    graph.insert_before(attention, [*first, choice])

    result, *own_presents = attention.outputs[:3]
    names = [slot_name(str(value.name), slot.number) for slot in slots for value in own_presents]
    result.replace_all_uses_with(choice.outputs[0])
    for value in own_presents:
        graph.outputs.remove(value)
    graph.remove(attention, safe=True)
    for name, value in zip(names, [*first[-1].outputs[1:3], *choice.outputs[1:]], strict=True):
        value.name = name
        value.type = result.type
        graph.outputs.append(value)


def _attend(attention: ir.Node, slot: _Slot, caches: Sequence[ir.Value | None]) -> list[ir.Node]:
    """The nodes that attend to one slot's tokens. The last is a copy of the builder's."""
    slices = {value: ir.node("Slice", [value, *slot.span]) for value in attention.inputs[_PROJECTIONS] if value}
    inputs = list(attention.inputs)
    inputs[_PROJECTIONS] = [value and slices[value].outputs[0] for value in inputs[_PROJECTIONS]]
    inputs[_CACHES] = caches
    inputs[_LENGTHS] = slot.lengths
    return [*slices.values(), ir.Node(attention.domain, _ATTENTION, inputs, attention.attributes, num_outputs=3)]


def _branch(name: str, nodes: list[ir.Node], outputs: list[ir.Value]) -> ir.Graph:
    _name(nodes, name)
    return ir.Graph([], outputs, nodes=nodes, name=name)


def _name(nodes: list[ir.Node], start: str) -> None:
    for number, node in enumerate(nodes):
        node.name = f"{start}/{number}"
        for index, value in enumerate(node.outputs):
            value.name = f"{node.name}/{index}"


def _slot_input(graph: ir.Graph, past: ir.Value | None, slot: int) -> ir.Value:
    assert past is not None
    assert past.dtype is not None
    assert past.shape is not None
    batch, heads, _, size = past.shape
    return _new_input(graph, slot_name(str(past.name), slot), past.dtype, [batch, heads, f"room_{slot}", size])


def _new_input(graph: ir.Graph, name: str, kind: ir.DataType, shape: Sequence[int | str | ir.SymbolicDim]) -> ir.Value:
    value = ir.val(name, kind, ir.Shape(shape))
    graph.inputs.append(value)
    return value
