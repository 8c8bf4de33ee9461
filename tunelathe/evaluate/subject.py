"""Opens what a step measures: an engine, or a Hugging Face folder."""

from contextlib import AbstractContextManager, nullcontext

from tunelathe.engines.protocol import backend_of
from tunelathe.engines.session import Demand, Session
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.work.base import Context, Inputs
from tunelathe.work.benchmark import Fidelity, Quality, Speed


def open_subject(
    work: Quality | Fidelity | Speed, inputs: Inputs, context: Context, demand: Demand
) -> AbstractContextManager[Session]:
    if work.engine is None:
        from tunelathe.engines.torch_session import TorchSession

        return nullcontext(TorchSession(inputs["weights"], ChatTokenizer(inputs["tokenizer"])))
    backend = backend_of(work.engine)
    backend.check_toolchain(work.toolchain, context.machine)
    return backend.open_session(work.engine, inputs["engine"], context, demand)
