"""Rewrites the builder's graph: the embedding in 8 bits, and for `w8a8` every matrix product in integers."""

import json
import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime_genai as genai

from tunelathe.backends.onnx.graph import Nodes
from tunelathe.backends.onnx.integers import Array, quantize_graph, weight_products, weights_of
from tunelathe.backends.onnx.names import GRAPH, WEIGHTS
from tunelathe.hardware import compute_threads

_PROBED = "probed.onnx"


def quantize(built: Path, target: Path, calibration: Sequence[list[int]] | None) -> None:
    """Write the engine in `built` to `target`. With rows to calibrate on, its float products become w8a8."""
    ranges = {} if calibration is None else _input_ranges(built, calibration)
    model = ir.load(built / GRAPH)
    quantize_graph(model.graph, products=bool(ranges), ranges=ranges)
    shutil.copytree(built, target, ignore=shutil.ignore_patterns(GRAPH, WEIGHTS, _PROBED), dirs_exist_ok=True)
    ir.save(model, target / GRAPH, external_data=WEIGHTS)


def _input_ranges(built: Path, rows: Sequence[list[int]]) -> dict[str, Array]:
    """For each product's input, the most that each channel takes of its token's largest value."""
    model, names = ir.load(built / GRAPH), {}
    for value, products in weight_products(model.graph).items():
        add = Nodes(model.graph, products[0], f"{value.name}/range")
        sizes = add("Abs", value)
        largest = add("Max", add("ReduceMax", sizes, np.array([-1])), np.float32(1e-20))
        found = add("ReduceMax", add("Div", sizes, largest), np.array([0, 1]), keepdims=0)
        found.type, found.shape = ir.TensorType(ir.DataType.FLOAT), ir.Shape([weights_of(products[0]).shape[0]])
        model.graph.outputs.append(found)
        names[str(value.name)] = found.name
    ir.save(model, built / _PROBED)
    config = genai.Config(str(built))
    decoder = {"filename": _PROBED, "session_options": {"intra_op_num_threads": compute_threads()}}
    config.overlay(json.dumps({"model": {"decoder": decoder}}))
    runtime = genai.Model(config)
    ranges: dict[str, Array] = {}
    for row in rows:
        parameters = genai.GeneratorParams(runtime)
        parameters.set_search_options(max_length=len(row))
        generator = genai.Generator(runtime, parameters)
        generator.append_tokens(np.array(row, np.int32))
        ranges = {name: np.maximum(ranges.get(name, 0), generator.get_output(at)) for name, at in names.items()}
    return ranges
