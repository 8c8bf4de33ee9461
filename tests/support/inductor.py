"""Compiles our attention for a GPU that is not there: Dynamo, AOTAutograd, and Inductor's lowering to kernels.

Tensors on the meta device are traced, and then called CUDA's. It stops before Triton, so it shows that each kernel can
be chosen and filled in with our mask and soft cap, and not what that kernel computes.
"""

import ast
import contextlib
import functools
import types
from unittest import mock

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._guards import detect_fake_mode
from torch._inductor.debug import DebugContext
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.graph import GraphLowering
from torch._inductor.select_algorithm import NoValidChoicesError
from torch._inductor.virtualized import V
from torch._subclasses import FakeTensor
from torch.utils._pytree import tree_leaves, tree_map

from tunelathe.train.kernels import attention

CUDA = torch.device("cuda", 0)
SHARED_BYTES = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}
"""The most shared memory that one block of a kernel may take, by compute capability."""


def card(sm):
    """What torch would say of a GPU of this compute capability."""
    return types.SimpleNamespace(
        major=sm // 10, minor=sm % 10, multi_processor_count=132, shared_memory_per_block_optin=SHARED_BYTES[sm]
    )


@contextlib.contextmanager
def compiler(sm=90, decorator=lambda kernel: ""):
    """Yields what has been compiled: Dynamo's `graphs`, and the names and `sources` of Inductor's `kernels`.

    `decorator` gives the line above each kernel's function, since Inductor's own needs Triton and a driver.
    """
    gpu = card(sm)
    made = types.SimpleNamespace(graphs=[], kernels=[], sources=[])

    def load(source, *_, **__):
        ast.parse(source)
        made.sources.append(source)
        return types.SimpleNamespace(__file__="kernel.py", key=str(hash(source)))

    def choose(name, choices, *_, **__):
        if not choices:
            raise NoValidChoicesError(name)
        made.kernels.append(name)
        return choices[0].output_node(), choices[0]

    def lower(graph, inputs):
        mode = detect_fake_mode(inputs)
        with _on_cuda(graph, inputs), V.set_fake_mode(mode), V.set_debug_handler(DebugContext()):
            lowering = GraphLowering(graph, inputs, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering), V.set_extern_kernel_nodes([]):
                lowering.run(*inputs)
        return _shapes_only(graph)

    def backend(graph, inputs):
        made.graphs.append(graph)
        return aot_autograd(fw_compiler=lower, bw_compiler=lower, decompositions=select_decomp_table())(graph, inputs)

    patches = {
        "torch.compile": functools.partial(torch.compile, backend=backend),
        "torch.nn.attention.flex_attention._validate_device": lambda *_: None,
        "torch.cuda.get_device_capability": lambda *_: (gpu.major, gpu.minor),
        "torch.cuda.get_device_properties": lambda *_: gpu,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": lambda *_: gpu,
        "torch._inductor.select_algorithm.TritonTemplateKernel.jit_lines": decorator,
        "torch._inductor.select_algorithm.PyCodeCache": types.SimpleNamespace(load=load),
        "torch._inductor.kernel.flex.flex_attention.autotune_select_algorithm": choose,
        "torch._inductor.kernel.flex.flex_decoding.autotune_select_algorithm": choose,
    }
    with contextlib.ExitStack() as stack:
        for name, value in patches.items():
            stack.enter_context(mock.patch(name, value))
        for forget in (torch._dynamo.reset, attention._compiled.cache_clear):
            forget()
            stack.callback(forget)
        yield made


def _shapes_only(graph):
    """Runs a graph on fake tensors, which know the shapes that Flex gives."""

    def run(inputs):
        with torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True) as mode:
            outputs = graph(*(mode.from_tensor(each) if torch.is_tensor(each) else each for each in inputs))
        meta = lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device="meta")  # noqa: E731
        return [meta(each) if torch.is_tensor(each) else each for each in outputs]

    run._boxed_call = True
    return run


@contextlib.contextmanager
def _on_cuda(graph, inputs):
    nodes = [node for part in graph.modules() if hasattr(part, "graph") for node in part.graph.nodes]
    fakes = [each for each in tree_leaves([inputs, [n.meta.get("val") for n in nodes]]) if isinstance(each, FakeTensor)]

    def move(device):
        for fake in fakes:
            fake.fake_device = device
        for node in nodes:
            node.kwargs = tree_map(lambda value: device if isinstance(value, torch.device) else value, node.kwargs)

    move(CUDA)
    yield
    move(torch.device("meta"))
