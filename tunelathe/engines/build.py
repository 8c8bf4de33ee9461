"""The steps that make an engine from the merged model."""

from tunelathe.engines.protocol import Converts, backend_of
from tunelathe.files import size_of
from tunelathe.models.text_model import text_model_folder
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.engines import Build, Convert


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


def _with_text_model(inputs: Inputs, context: Context) -> Inputs:
    return {**inputs, "model": text_model_folder(inputs["model"], context.scratch / "text-model")}
