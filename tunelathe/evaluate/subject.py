"""Opens what a step measures: an engine, or a Hugging Face folder."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from tunelathe.engines.protocol import backend_of
from tunelathe.engines.session import Demand, Session
from tunelathe.models.tokenizer import ChatTokenizer, Tokenizer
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


def tokenizer_for(session: Session, folder: Path) -> Tokenizer:
    if (folder / "tokenizer.json").exists():
        return ChatTokenizer(folder)
    from tunelathe.engines.gguf.session import LlamaSession, ServerTokenizer

    assert isinstance(session, LlamaSession)
    return ServerTokenizer(session, folder)
