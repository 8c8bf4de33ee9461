"""Measures the two limits on an 8-bit engine: how fast memory gives its weights, and how fast they are multiplied."""

import time

import numpy as np
import onnx_ir as ir
import onnxruntime

from tunelathe.backends.onnx.options import PROVIDERS, session_options
from tunelathe.backends.onnx.shortcuts import PREFIX_FILE
from tunelathe.files import read_json
from tunelathe.hardware import compute_threads

SIDE = 2048
PRODUCTS = ("MatMulIntegerToFloat", "MatMulNBits")


def products_per_second(tokens, columns):
    """The best rate of the runtime's integer product. One token on a matrix beyond the caches gives bytes a second."""
    weights = ir.val("weights", const_value=ir.tensor(np.ones((SIDE, columns), np.int8), name="weights"))
    given = ir.val("given", ir.DataType.UINT8, [tokens, SIDE])
    node = ir.node("MatMulInteger", [given, weights], outputs=[ir.val("result", ir.DataType.INT32)])
    graph = ir.Graph([given], node.outputs, nodes=[node], initializers=[weights], opset_imports={"": 21}, name="limit")
    model = ir.to_proto(ir.Model(graph, ir_version=10)).SerializeToString()
    session = onnxruntime.InferenceSession(model, session_options(compute_threads()), PROVIDERS)
    seconds = []
    for _ in range(30):
        began = time.perf_counter()
        session.run(None, {"given": np.ones((tokens, SIDE), np.uint8)})
        seconds.append(time.perf_counter() - began)
    return tokens * SIDE * columns / min(seconds)


class Limits:
    def __init__(self, engine):
        graph = ir.load(engine / "model.onnx").graph
        *layers, self._head = [node.inputs[1].const_value.size for node in graph if node.op_type in PRODUCTS]
        self._layers = sum(layers)
        self._prefix = len(read_json(engine / PREFIX_FILE)["ids"])
        self._bandwidth = products_per_second(1, 65536)
        self._rate = products_per_second(256, SIDE)
        print(
            f"       memory gives {self._bandwidth / 1e9:.1f} GB/s, and int8 products run at {self._rate / 1e9:.0f} G/s"
        )

    def describe(self, prompt, written, clients):
        """The least time for a request's products, and for reading the weights once for each token that it writes."""
        products = (prompt - self._prefix + written - 1) * self._layers + written * self._head
        one_pass = 1000 * (self._layers + self._head) / self._bandwidth
        reading = f"a pass reads for {one_pass:.1f} ms, so {written * one_pass / clients:.1f} with no drafts"
        return f"its products take at least {1000 * products / self._rate:.1f} ms; {reading}"
