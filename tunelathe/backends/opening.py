"""Opens a model to be asked: an engine through its backend, a Hugging Face folder in torch, or an endpoint."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from tunelathe.backends.build import model_folder
from tunelathe.backends.protocol import backend_of
from tunelathe.data.constraint import read_constraint
from tunelathe.data.familiarity import read_familiarity
from tunelathe.data.label_tokenizer import LabelTokenizer, open_tokenizer
from tunelathe.errors import InputError
from tunelathe.files import files_under, read_json
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.chat_model import ChatModel
from tunelathe.inference.pool import SessionPool
from tunelathe.inference.session import BATCH_SIZE, Capacity, Session
from tunelathe.inference.teacher import TeacherChatModel
from tunelathe.models.encoder_folder import is_classifier, is_encoder
from tunelathe.models.folder import CONFIG, TOKENIZER
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.engines import AnyEngine
from tunelathe.work.base import Context, Inputs
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Asking


def torch_session(folder: Path, tokenizer: Path) -> Session:
    if is_classifier(folder):
        from tunelathe.inference.torch_label_session import TorchLabelSession

        return TorchLabelSession(folder, LabelTokenizer(tokenizer))
    if is_encoder(read_json(folder / CONFIG), files_under(folder)):
        raise InputError("That model is an encoder, which gives no replies until it is trained as a classifier.")
    from tunelathe.inference.torch_session import TorchSession

    return TorchSession(folder, ChatTokenizer(tokenizer))


@contextmanager
def open_session(
    engine: AnyEngine | None, folder: Path, tokenizer: Path, context: Context, capacity: Capacity
) -> Iterator[Session]:
    """Load a built engine, or without one a Hugging Face folder."""
    with ExitStack() as stack:

        def load() -> Session:
            if engine:
                return stack.enter_context(backend_of(engine).open_session(engine, folder, context, capacity))
            return torch_session(folder, tokenizer)

        session = load()
        slots = capacity.at_once or 1
        if capacity.served_as and session.batching == "none" and slots > 1:
            session = SessionPool([session, *(load() for _ in range(slots - 1))])
        yield session


@contextmanager
def open_chat(
    engine: AnyEngine | None, folder: Path, tokenizer: Path, context: Context, capacity: Capacity
) -> Iterator[LocalChatModel]:
    with open_session(engine, folder, tokenizer, context, capacity) as session:
        if (tokenizer / TOKENIZER).exists():
            yield LocalChatModel(session, open_tokenizer(tokenizer))
        else:  # an imported GGUF file, whose only tokenizer is inside it
            from tunelathe.backends.gguf.server_tokenizer import ServerTokenizer

            yield LocalChatModel(session, ServerTokenizer(session, folder, tokenizer))


@contextmanager
def open_chat_model(work: Asking, inputs: Inputs, context: Context, tokens: int) -> Iterator[ChatModel]:
    """Open what a step asks. `tokens` is the most that a question and its reply take, without the defaults."""
    opening: AbstractContextManager[ChatModel]
    if work.endpoint:
        from tunelathe.inference.endpoint import open_endpoint

        opening = open_endpoint(work.endpoint, work, context.answers)
    else:
        capacity = Capacity(BATCH_SIZE, tokens + (len(json.dumps(work.defaults)) if work.defaults else 0))
        opening = open_chat(work.engine, model_folder(work, inputs, context), inputs["tokenizer"], context, capacity)
    with opening as chat_model:
        chat_model.defaults = Defaults.model_validate(work.defaults or {})
        if isinstance(chat_model, LocalChatModel) and "constraint" in inputs:
            chat_model.constraint = read_constraint(inputs["constraint"])
            chat_model.familiarity = read_familiarity(inputs["constraint"])
        yield TeacherChatModel(chat_model, work.teaching, context.answers) if work.teaching else chat_model
