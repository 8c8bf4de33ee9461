"""The step that builds an engine from the merged model."""

from tunelathe.engines.protocol import backend_of
from tunelathe.files import files_under
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.engines import Build


def build(work: Build, inputs: Inputs, context: Context) -> Result:
    folder = context.folder("engine")
    backend_of(work.engine).build(work.engine, inputs, folder, context)
    return Result({"engine": folder}, {"bytes": sum(path.stat().st_size for path in files_under(folder).values())})
