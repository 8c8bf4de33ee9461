"""Rewrites a graph's matrix products and embedding in 8-bit integers."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx_ir as ir

from tunelathe.backends.onnx.graph import Nodes

# Without VNNI a processor adds two products in 16 bits, which 2 * 255 * 63 just fits. Larger weights would saturate.
_LARGEST_WEIGHT = 63
_LARGEST = 127
_SMOOTHING = 0.6  # SmoothQuant's alpha: how much of an input channel's range moves into its weights
_ROTATED_TOGETHER = 32
_LEAST_SHARE = 1e-3  # a channel that calibration never saw at work may still be, later

Array = np.ndarray[Any, Any]


def quantize_graph(graph: ir.Graph, *, products: bool, ranges: Mapping[str, Array]) -> None:
    """Quantize the embedding, and the `products` if asked. Inputs whose channels' `ranges` are known are smoothed."""
    for value, nodes in weight_products(graph).items() if products else ():
        _quantize_products(graph, value, nodes, ranges.get(str(value.name)))
    for node in list(graph):
        if node.op_type == "Gather" and _is_matrix(node.inputs[0]) and node.inputs[1].is_graph_input():  # type: ignore[union-attr]
            _quantize_embedding(graph, node)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]


def _is_matrix(value: Any) -> bool:
    tensor = value.const_value
    return tensor is not None and len(tensor.shape) == 2 and tensor.dtype == ir.DataType.FLOAT


def weight_products(graph: ir.Graph) -> dict[ir.Value, list[ir.Node]]:
    """The products with a weight matrix, by their input. Those that share one share its quantization."""
    found: dict[Any, list[ir.Node]] = {}
    for node in graph:
        if node.op_type == "MatMul" and _is_matrix(node.inputs[1]):
            found.setdefault(node.inputs[0], []).append(node)
    return found


def _smoothing(products: list[ir.Node], ranges: Array) -> Array:
    """What each of an input's channels is divided by, and its weights multiplied by."""
    weight_ranges = np.max([np.abs(weights_of(node)).max(1) for node in products], 0)
    sides = [np.maximum(each / (each.max() or 1), _LEAST_SHARE) for each in (np.nan_to_num(ranges), weight_ranges)]
    return np.asarray(sides[0] ** _SMOOTHING / sides[1] ** (1 - _SMOOTHING), np.float32)


def _quantize_products(graph: ir.Graph, value: ir.Value, products: list[ir.Node], ranges: Array | None) -> None:
    """Each token gets a scale of its own, so no reply depends on what it is computed beside."""
    add = Nodes(graph, products[0], f"{value.name}/w8a8")
    smoothing = np.ones(len(weights_of(products[0])), np.float32)
    if ranges is not None:
        smoothing = _smoothing(products, ranges)
        value = add("Mul", value, 1 / smoothing)
    rotation = _hadamard(math.gcd(len(smoothing), _ROTATED_TOGETHER))
    groups = add("Reshape", value, np.array([0, 0, -1, len(rotation)]))
    smoothed = add("Reshape", add("MatMul", groups, rotation), np.array([0, 0, -1]))
    # A row of zeros gives NaN, which becomes some integer and is multiplied by 0 again.
    largest = add("ReduceMax", add("Abs", smoothed), np.array([-1]))
    step, zero = add.constant(np.float32(1 / _LARGEST)), add.constant(np.uint8(128))
    integers = add("QuantizeLinear", add("Div", smoothed, largest), step, zero)
    for node in products:
        weights, scales = _rounded(
            functools.partial(_smoothed, _tensor(node.inputs[1]), smoothing, rotation), 0, _LARGEST_WEIGHT
        )
        own = Nodes(graph, node, f"{node.name}/w8a8")
        product = own("MatMulIntegerToFloat", integers, weights, step, scales[0], zero, domain="com.microsoft")
        own.replace(own("Mul", product, largest))


def _quantize_embedding(graph: ir.Graph, node: ir.Node) -> None:
    add, ids = Nodes(graph, node, f"{node.name}/int8"), node.inputs[1]
    table, scales = _rounded(_tensor(node.inputs[0]).numpy, 1, _LARGEST)
    add.replace(add("Mul", add("Cast", add("Gather", table, ids), to=ir.DataType.FLOAT), add("Gather", scales, ids)))


def _rounded(matrix: Callable[[], Array], axis: int, largest: int) -> tuple[ir.LazyTensor, Array]:
    """A matrix as integers, which are made only as they are saved, and their scales."""
    scales = np.maximum(np.abs(floats := matrix()).max(axis, keepdims=True), np.float32(1e-20)) / largest

    def integers() -> ir.TensorProtocol:
        return ir.tensor(np.rint(matrix() / scales).astype(np.int8))

    return ir.LazyTensor(integers, ir.DataType.INT8, ir.Shape(floats.shape)), scales


def _smoothed(tensor: Any, smoothing: Array, rotation: Array) -> Array:
    """Weights that undo what is done to their input."""
    groups = (tensor.numpy() * smoothing[:, None]).reshape(-1, len(rotation), tensor.shape[1])
    return (rotation @ groups).reshape(len(smoothing), -1)  # type: ignore[no-any-return]


def _hadamard(size: int) -> Array:
    """A rotation that is its own inverse, and spreads an outlier evenly over `size` channels."""
    signs = (-1.0) ** np.bitwise_count(np.arange(size)[:, None] & np.arange(size))
    return np.asarray(signs / math.sqrt(size), np.float32)


def _tensor(value: Any) -> Any:
    return value.const_value


def weights_of(product: ir.Node) -> Array:
    return _tensor(product.inputs[1]).numpy()  # type: ignore[no-any-return]
