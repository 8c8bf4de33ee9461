"""The one way to ask a model, for scoring, `chat` and the Python API: render as training did, generate, and parse."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.engines.protocol import backend_of
from tunelathe.engines.session import Capacity, Session
from tunelathe.errors import InputError
from tunelathe.models.folder import TOKENIZER
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer, Tokenizer
from tunelathe.progress import OnProgress, Progress
from tunelathe.recipe.engines import AnyEngine
from tunelathe.work.base import Context

BATCH_SIZE = 8


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    """Empty for one that cannot be asked, which gets an empty reply."""
    tools: Sequence[Mapping[str, Any]] | None = None


class Chat:
    """A loaded model or engine, with its chat template."""

    def __init__(self, session: Session, tokenizer: Tokenizer) -> None:
        self.session, self.tokenizer, self.parser = session, tokenizer, ReplyParser.of(tokenizer)

    def prompt(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Prompt:
        """Render and tokenize a conversation. `options` are chat_template_kwargs."""
        turns, offered = [dict(each) for each in messages], [dict(each) for each in tools] if tools else None
        try:
            text = self.tokenizer.template.render(turns, prompt=True, tools=offered, options=options)
        except TemplateRefusal as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from None
        return Prompt(text, self.tokenizer.encode([text])[0], offered)

    def ask(self, prompt: Prompt, limit: int, on_growth: Callable[[str, str], None] | None = None) -> ParsedReply:
        """Stream one reply. `on_growth` gets its reasoning and its text as far as they are written, and then whole."""
        pieces: list[str] = []

        def keep(text: str) -> None:
            pieces.append(text)
            if on_growth:
                on_growth(*self.parser.so_far("".join(pieces), prompt.text))

        self.session.stream(prompt.ids, limit, keep)
        reply = self.parser.parse("".join(pieces), prompt.text, prompt.tools)
        if on_growth:
            on_growth(reply.reasoning, reply)
        return reply

    def ask_all(self, prompts: Sequence[Prompt], limit: int, progress: OnProgress) -> list[tuple[ParsedReply, bool]]:
        """Each prompt's reply, and whether the model ended it itself. Prompts of like length share a batch."""
        order = sorted((at for at, prompt in enumerate(prompts) if prompt.ids), key=lambda at: len(prompts[at].ids))
        written = [("", False)] * len(prompts)
        for start in range(0, len(order), BATCH_SIZE):
            progress(Progress(done=start, total=len(order), unit="row"))
            batch = order[start : start + BATCH_SIZE]
            for at, reply in zip(batch, self.session.generate([prompts[at].ids for at in batch], limit), strict=True):
                written[at] = self.tokenizer.decode(reply.token_ids), reply.stopped
        pairs = zip(prompts, written, strict=True)
        return [(self.parser.parse(text, prompt.text, prompt.tools), stopped) for prompt, (text, stopped) in pairs]


def open_session(
    engine: AnyEngine | None, folder: Path, tokenizer: Path, context: Context, capacity: Capacity
) -> AbstractContextManager[Session]:
    """Load a built engine, or without one a Hugging Face folder."""
    if engine:
        return backend_of(engine).open_session(engine, folder, context, capacity)
    from tunelathe.engines.torch_session import TorchSession

    return nullcontext(TorchSession(folder, ChatTokenizer(tokenizer)))


@contextmanager
def open_chat(
    engine: AnyEngine | None, folder: Path, tokenizer: Path, context: Context, capacity: Capacity
) -> Iterator[Chat]:
    with open_session(engine, folder, tokenizer, context, capacity) as session:
        yield Chat(session, ChatTokenizer(tokenizer) if (tokenizer / TOKENIZER).exists() else _own(session, tokenizer))


def _own(session: Session, settings: Path) -> Tokenizer:
    """The tokenizer inside an imported GGUF file, which has no other."""
    from tunelathe.engines.gguf.session import LlamaSession, ServerTokenizer

    assert isinstance(session, LlamaSession)
    return ServerTokenizer(session, settings)
