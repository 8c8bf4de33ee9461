"""Compiles training's attention kernels to cubins for each kind of card, and checks their shared memory.

`make test-cubins` runs it, with Triton, which brings its own assembler and needs no GPU. It shows that a kernel can be
launched, and not what it computes or how fast.
"""

import argparse
import functools
import runpy
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import triton
from torch._inductor.codegen.triton_utils import config_of, signature_to_meta
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from tests.support.heads import HEADS, attend, tree_of
from tests.support.inductor import SHARED_BYTES, compiler

MODELS = ["Llama 3 8B", "Qwen3 8B", "Gemma 2 9B", "Gemma 3 1B"]
_THREADS_PER_WARP = 32
_TENSOR_COLUMNS = 512
"""The tensor memory of sm_100, which Triton also checks before a launch."""


@dataclass(frozen=True)
class Launch:
    """What Inductor tells Triton of a kernel, besides its source."""

    types: tuple[tuple[str, str], ...]
    warps: int
    stages: int
    alignments: dict = field(hash=False)


def training_kernels(model, window, sm):
    """The source and the launch of one layer's forward and backward kernels, as training asks for them on a card."""
    launches = []

    def decorator(kernel):
        names, _, arguments, _ = kernel.args.python_argdefs()
        types = signature_to_meta(arguments, size_dtype=kernel.index_dtype, argdefs=names, is_template=True)
        launches.append(Launch(tuple(types.items()), kernel.num_warps, kernel.num_stages, config_of(arguments)))
        return "@triton.jit"

    with compiler(sm, decorator) as made:
        attend(tree_of(1, 40, 300, 700), model, window=window).sum().backward()
    assert made.kernels == ["flex_attention", "flex_attention_backward"]
    return dict(zip(("forward", "backward"), zip(made.sources, launches, strict=True), strict=True))


@functools.cache
def needs_of(source, launch, stages, sm):
    """Compile a kernel, and give what Triton says that it needs. Many layers have the very same one."""
    with tempfile.NamedTemporaryFile(suffix=".py") as file:  # Triton reads a function's text from its file
        Path(file.name).write_text(source)
        defined = runpy.run_path(file.name).values()
        function = next(each for each in defined if isinstance(each, triton.JITFunction))  # its helpers follow it
        compiled = triton.compile(
            ASTSource(function, dict(launch.types), attrs=launch.alignments),
            target=GPUTarget("cuda", sm, _THREADS_PER_WARP),
            options={"num_warps": launch.warps, "num_stages": stages},
        )
    assert compiled.asm["cubin"]
    return compiled.metadata


def is_within(needs, sm):
    return needs.shared <= SHARED_BYTES[sm] and (needs.tmem_size or 0) <= _TENSOR_COLUMNS


def fits(what, source, launch, sm):
    """Print what a kernel takes, and say whether the card can launch it."""
    needs = needs_of(source, launch, launch.stages, sm)
    notes = ""
    if not is_within(needs, sm) and launch.stages > 1:  # Inductor then tries once more, without pipelining
        notes += f", with one stage ({launch.stages} take {needs.shared:,})"
        needs = needs_of(source, launch, 1, sm)
    if needs.tmem_size:
        notes += f", and {needs.tmem_size} of {_TENSOR_COLUMNS} columns of tensor memory"
    verdict = "fits" if is_within(needs, sm) else "TOO LARGE"
    print(f"sm_{sm}, {what}: {needs.shared:,} of {SHARED_BYTES[sm]:,} bytes{notes}: {verdict}", flush=True)
    return is_within(needs, sm)


def windows_of(model):
    """The window of each kind of layer. Gemma has layers that see everything among those that slide."""
    _, _, _, window, _ = HEADS[model]
    return {"full": None} | ({"sliding": window} if window else {})


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sm", type=int, nargs="+", choices=SHARED_BYTES, default=list(SHARED_BYTES))
    parser.add_argument("--model", nargs="+", choices=HEADS, default=MODELS)
    arguments = parser.parse_args()
    verdicts = []
    for sm in arguments.sm:
        for model in arguments.model:
            for layer, window in windows_of(model).items():
                for side, (source, launch) in training_kernels(model, window, sm).items():
                    verdicts.append(fits(f"{model}, {layer} layers, {side}", source, launch, sm))
    print(f"{sum(verdicts)} of {len(verdicts)} kernels fit. {needs_of.cache_info().currsize} were compiled.")
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
