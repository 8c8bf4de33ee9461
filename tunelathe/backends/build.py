"""The steps that make an engine from the merged model."""

from pathlib import Path

from tunelathe.backends.protocol import Converts, backend_of
from tunelathe.files import size_of
from tunelathe.models.text_model import text_model_folder
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Asking, Build, Convert, Fidelity, Speed


def convert(work: Convert, inputs: Inputs, context: Context) -> Result:
    backend, folder = backend_of(work.engine), context.folder("checkpoint")
    backend.check_toolchain(work.toolchain, context.machine)
    assert isinstance(backend, Converts)
    metrics = backend.convert(work.engine, _with_text_model(inputs, context), folder, context)
    return Result({"checkpoint": folder}, metrics | {"bytes": size_of(folder)})


def build(work: Build, inputs: Inputs, context: Context) -> Result:
    backend, folder = backend_of(work.engine), context.folder("engine")
    backend.check_toolchain(work.toolchain, context.machine)
    backend.build(work.engine, _with_text_model(inputs, context), folder, context)
    return Result({"engine": folder}, {"bytes": size_of(folder)})


def model_folder(work: Asking | Fidelity | Speed, inputs: Inputs, context: Context) -> Path:
    """The input that a step measures: its engine, which must suit this machine, or else the weights."""
    if work.engine is None:
        return inputs["weights"]
    backend_of(work.engine).check_toolchain(work.toolchain, context.machine)
    return inputs["engine"]


def _with_text_model(inputs: Inputs, context: Context) -> Inputs:
    return {**inputs, "model": text_model_folder(inputs["model"], context.scratch / "text-model")}
