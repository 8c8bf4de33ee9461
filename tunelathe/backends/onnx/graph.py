"""Edits the builder's graph."""

from typing import Any

import numpy as np
import onnx_ir as ir


class Nodes:
    """Adds nodes before a given one. Inputs that are no values of the graph become initializers."""

    def __init__(self, graph: ir.Graph, before: ir.Node, name: str) -> None:
        self._graph, self._before, self._name, self._count = graph, before, name, 0

    def __call__(self, operator: str, *inputs: Any, domain: str = "", **attributes: Any) -> ir.Value:
        values = [each if isinstance(each, ir.Value) else self.constant(each) for each in inputs]
        node = ir.node(operator, values, attributes, domain=domain, name=self._next_name(operator))
        node.outputs[0].name = f"{node.name}/output"
        self._graph.insert_before(self._before, node)
        return node.outputs[0]

    def constant(self, array: Any) -> ir.Value:
        tensor = array if isinstance(array, ir.LazyTensor) else ir.tensor(np.asarray(array))
        value = ir.val(self._next_name("constant"), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        self._graph.register_initializer(value)
        return value

    def replace(self, result: ir.Value) -> None:
        """Put a value in place of the given node's output."""
        (old,) = self._before.outputs
        old.replace_all_uses_with(result, replace_graph_outputs=True)
        self._graph.remove(self._before, safe=True)
        result.name, result.type, result.shape = old.name, old.type, old.shape

    def _next_name(self, kind: str) -> str:
        self._count += 1
        return f"{self._name}/{kind}_{self._count}"
