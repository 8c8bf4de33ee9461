"""The one way to ask a model, for scoring, `chat`, `serve` and Python: render as training did, generate, and parse."""

import functools
import re
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunelathe.data.defaults import Defaults, Turns
from tunelathe.data.render import Renderer
from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.engines.asker import Answered, Question
from tunelathe.engines.protocol import backend_of
from tunelathe.engines.session import GREEDY, Capacity, Ending, Sampling, Session
from tunelathe.errors import InputError
from tunelathe.models.folder import TOKENIZER
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer, Tokenizer
from tunelathe.progress import OnProgress, Progress
from tunelathe.recipe.engines import AnyEngine
from tunelathe.work.base import Context

_SEAM = secrets.token_hex(16)


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    """Empty for one that cannot be asked, which gets an empty reply."""
    tools: Sequence[Mapping[str, Any]] | None = None


class _StopText(Exception):
    """A reply has reached one of the caller's stop strings."""


class Chat:
    """A loaded model or engine, with its chat template."""

    def __init__(self, session: Session, tokenizer: Tokenizer) -> None:
        self.session, self.tokenizer, self.parser = session, tokenizer, ReplyParser.of(tokenizer)
        self.renderer = Renderer(tokenizer.template, tokenizer.stops, tokenizer.control_tokens.values())
        self.defaults = Defaults()

    def prompt(self, messages: Turns, tools: Turns | None = None, options: Mapping[str, Any] | None = None) -> Prompt:
        """Render and tokenize a conversation, with the defaults. `options` are chat_template_kwargs.

        Where a user or a tool spells a control token, it is tokenized in two pieces, so that it stays text.
        """
        messages, tools, options = self.defaults.fill(messages, tools, options)
        turns, offered = list(map(self._with_seams, messages)), [dict(each) for each in tools] if tools else None
        try:
            pieces = self.tokenizer.template.render(turns, prompt=True, tools=offered, options=options).split(_SEAM)
        except TemplateRefusal as error:
            raise InputError(f"The model's chat template refuses this conversation: {error}") from None
        return Prompt("".join(pieces), [token for ids in self.tokenizer.encode(pieces) for token in ids], offered)

    def ask(self, prompt: Prompt, limit: int, on_growth: Callable[[str, str], None] | None = None) -> ParsedReply:
        """Stream one reply. `on_growth` gets its reasoning and its text as far as they are written, and then whole."""

        def show(text: str) -> None:
            if on_growth:
                on_growth(*self.parser.so_far(text, prompt.text))

        reply = self.parser.parse(self.write(prompt.ids, limit, show)[0], prompt.text, prompt.tools)
        if on_growth:
            on_growth(reply.reasoning, reply)
        return reply

    def write(
        self,
        prompt: list[int],
        limit: int,
        on_growth: Callable[[str], None],
        sampling: Sampling = GREEDY,
        stops: Sequence[str] = (),
        *,
        continues: bool = False,
    ) -> tuple[str, Ending]:
        """Generate text, up to the first of `stops`. It is a turn of its own, unless it `continues` the prompt's text.

        At each step `on_growth` gets the text so far, less any end that may become a stop.
        """
        written, count, lead = "", 0, "" if continues else self._dropped_lead
        any_stop, longest = re.compile("|".join(map(re.escape, stops))), max(map(len, stops), default=0)

        def keep(piece: str, tokens: int) -> None:
            nonlocal written, count, lead
            if piece:
                piece, lead = piece.removeprefix(lead), ""
            start, written, count = max(0, len(written) - longest), written + piece, tokens
            if stops and (found := any_stop.search(written, start)):
                written = written[: found.start()]
                raise _StopText
            ends = range(max(0, len(written) - longest), len(written))
            on_growth(written[: next((at for at in ends if any(s.startswith(written[at:]) for s in stops)), None)])

        try:
            ending = self.session.stream(prompt, limit, keep, sampling)
        except _StopText:
            ending = Ending(count, stopped=True)
        return written, ending

    @functools.cached_property
    def _dropped_lead(self) -> str:
        """The space that this tokenizer drops before a text's first word, as it did in the scored replies."""
        ids, decode = self.tokenizer.encode(["a b"])[0], self.tokenizer.decode
        return "" if decode(ids + ids[-1:]) == decode(ids) + decode(ids[-1:]) else " "

    def _with_seams(self, turn: Mapping[str, Any]) -> dict[str, Any]:
        if turn.get("role") == "assistant" or not isinstance(text := turn.get("content"), str):
            return dict(turn)
        return {**turn, "content": self.renderer.control.sub(lambda found: found[0][0] + _SEAM + found[0][1:], text)}

    def answer(self, questions: Sequence[Question], limit: int, progress: OnProgress) -> list[Answered]:
        prompts, refusals = [], dict[int, Answered]()
        for at, question in enumerate(questions):
            try:
                prompts.append(self._fitting_prompt(question))
            except InputError as error:
                prompts.append(Prompt("", []))
                refusals[at] = Answered(ParsedReply(), refusal=str(error))
        return [refusals.get(at, each) for at, each in enumerate(self.ask_all(prompts, limit, progress))]

    def _fitting_prompt(self, question: Question) -> Prompt:
        if question.messages:
            prompt = self.prompt(question.messages, question.tools, question.options)
        else:
            prompt = Prompt(question.text, self.tokenizer.encode([question.text])[0], question.tools)
        if len(prompt.ids) >= self.session.context_length:
            raise InputError(
                f"A prompt of {len(prompt.ids):,} tokens fills the model's {self.session.context_length:,}."
            )
        return prompt

    def ask_all(self, prompts: Sequence[Prompt], limit: int, progress: OnProgress) -> list[Answered]:
        """Each prompt's reply. Prompts of like length share a batch."""
        order = sorted((at for at, prompt in enumerate(prompts) if prompt.ids), key=lambda at: len(prompts[at].ids))
        written = [("", False)] * len(prompts)
        size = self.session.batch_size(max((len(prompt.ids) for prompt in prompts), default=0) + limit)
        for start in range(0, len(order), size):
            progress(Progress(done=start, total=len(order), unit="row"))
            batch = order[start : start + size]
            for at, reply in zip(batch, self.session.generate([prompts[at].ids for at in batch], limit), strict=True):
                written[at] = self.tokenizer.decode(reply.token_ids), reply.stopped
        pairs = zip(prompts, written, strict=True)
        return [Answered(self.parser.parse(text, each.text, each.tools), stopped) for each, (text, stopped) in pairs]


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
