"""The steps that make an engine from the merged model."""

from pathlib import Path

from tunelathe.engines.protocol import Converts, backend_of
from tunelathe.files import files_under
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.engines import Build, Convert


def convert(work: Convert, inputs: Inputs, context: Context) -> Result:
    backend, folder = backend_of(work.engine), context.folder("checkpoint")
    backend.check_toolchain(work.toolchain, context.machine)
    assert isinstance(backend, Converts)
    metrics = backend.convert(work.engine, inputs, folder, context)
    return Result({"checkpoint": folder}, metrics | {"bytes": _size(folder)})


def build(work: Build, inputs: Inputs, context: Context) -> Result:
    backend, folder = backend_of(work.engine), context.folder("engine")
    backend.check_toolchain(work.toolchain, context.machine)
    backend.build(work.engine, inputs, folder, context)
    return Result({"engine": folder}, {"bytes": _size(folder)})


def _size(folder: Path) -> int:
    return sum(path.stat().st_size for path in files_under(folder).values())
