"""The one way to ask a model, for scoring, `chat`, `serve` and Python: render as training did, generate, and parse."""

import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from tunelathe.data.constraint import Constraint
from tunelathe.data.example import Message, RowError
from tunelathe.data.familiarity import AnyFamiliarity
from tunelathe.data.label_tokenizer import LabelTokenizer
from tunelathe.data.render import Renderer
from tunelathe.data.replies import ParsedReply, ReplyParser
from tunelathe.data.shapes import read_options
from tunelathe.data.turns import read_tools
from tunelathe.errors import InputError
from tunelathe.inference.calls import CallWriter
from tunelathe.inference.chat_model import ChatAnswer, Question
from tunelathe.inference.conversation import TURNS, Conversation, SystemMark, SystemPrompts
from tunelathe.inference.prompts import LabelPromptWriter, Prompt, PromptWriter, check_fits, refuse_huge
from tunelathe.inference.sampling import GREEDY, Sampling, Token
from tunelathe.inference.session import Ending, Reply, Session
from tunelathe.inference.written import Written
from tunelathe.models.tokenizer import Tokenizer
from tunelathe.progress import OnProgress, Progress
from tunelathe.work.certificate import Evidence
from tunelathe.work.defaults import Defaults, Turns

FinishReason = Literal["stop", "tool_calls", "length"]
OnGrowth = Callable[[str, str], None]
"""Gets a reply's reasoning and its text as far as they are written, and then whole."""


class ChatReply(ParsedReply):
    """A parsed reply that also says why it ended, and whether it had the version's own system prompt."""

    finish_reason: FinishReason = "stop"
    system_prompt: SystemMark | None = None
    truncated: bool = False
    """Whether a classifier read only the start of the text."""
    confidence: float | None = None
    """The estimated chance that it is right."""
    deferred: bool = False
    """Whether its confidence is below the version's threshold."""


class _StopText(Exception):
    """A reply has reached one of the caller's stop strings."""


class LocalChatModel:
    """A loaded model or engine, with its chat template."""

    def __init__(self, session: Session, tokenizer: Tokenizer) -> None:
        self.session = session
        self.tokenizer = tokenizer
        self.parser = ReplyParser.of(tokenizer)
        self.renderer = Renderer(tokenizer.template, tokenizer.stops, tokenizer.control_tokens.values())
        self.defaults = Defaults()
        self.constraint: Constraint | None = None
        """The version's own, which holds for every turn that a caller does not ask otherwise of."""
        self.familiarity: AnyFamiliarity | None = None
        self.system_prompts: SystemPrompts | None = None
        """None for a version that has no one prompt to compare with."""
        self._token_texts: dict[int, str] = {}
        self._text_writer = PromptWriter(tokenizer, self.renderer)
        self._writer: PromptWriter | LabelPromptWriter = self._text_writer
        if isinstance(tokenizer, LabelTokenizer):
            self._writer = LabelPromptWriter(tokenizer)

    def read(self, messages: Turns, tools: Turns | None, options: Mapping[str, Any] | None) -> Conversation:
        """Read a caller's messages, in any spelling that training reads, and fill in the defaults."""
        if not all(isinstance(turn, Mapping) for turn in messages):
            raise InputError("Each message must be a mapping with a `role` and its `content`.")
        try:
            turns: list[Message] = TURNS.read([dict(turn) for turn in messages], "messages")
            offered = None if tools is None else read_tools(list(tools)) or []
            arguments = read_options(dict(options or {}))
        except RowError as error:
            raise InputError(f"The request cannot be read: {error}.") from None
        mark = None
        if self.system_prompts:
            given = [turn["content"] for turn in turns if turn["role"] == "system"]
            gives_way, mark = self.system_prompts.settle(given)
            if gives_way:
                turns = [turn for turn in turns if turn["role"] != "system"]
        if not turns:
            raise InputError("The request has only a system prompt. Add the user's message.")
        return Conversation(*self.defaults.fill(turns, offered, arguments), mark)

    def prompt(self, messages: Turns, tools: Turns | None = None, options: Mapping[str, Any] | None = None) -> Prompt:
        """Render and tokenize turns that have been read, with the defaults. `options` are chat_template_kwargs."""
        return self._writer.write(*self.defaults.fill(messages, tools, options), self.session.context_length)

    def begun(self, prompt: Prompt, text: str) -> Prompt:
        """A prompt whose answer has begun with a caller's text. With none, it is just past the template's own marks."""
        refuse_huge(text, self.tokenizer, self.session.context_length)
        start = self.parser.answer_lead(prompt.text) + self._text_writer.as_text(text)
        extended = self._text_writer.extended(prompt, start if text else start.rstrip(" "))
        check_fits(len(extended.ids), self.session.context_length)
        return extended

    def limit_for(self, prompt_tokens: int, asked: int | None) -> int:
        """The most tokens in a reply: what was asked for or else the version's cap, as far as the context has room."""
        return min(asked or self.defaults.reply_cap, self.session.context_length - prompt_tokens)

    def reply_to(
        self,
        messages: Turns,
        tools: Turns | None = None,
        options: Mapping[str, Any] | None = None,
        limit: int | None = None,
        on_growth: OnGrowth | None = None,
    ) -> ChatReply:
        """Answer a caller's messages, as `serve` would."""
        if limit is not None and limit < 1:
            raise InputError(f"max_new_tokens is {limit}, and must be at least 1.")
        conversation = self.read(messages, tools, options)
        prompt = self.prompt(conversation.messages, conversation.tools, conversation.options)
        reply = self.ask(prompt, limit, on_growth)
        reply.system_prompt = conversation.system_mark
        return reply

    def ask(self, prompt: Prompt, limit: int | None = None, on_growth: OnGrowth | None = None) -> ChatReply:
        """Stream one greedy reply."""

        def show(text: str) -> None:
            if on_growth:
                on_growth(*self.parser.so_far(text, prompt.text))

        limit = self.limit_for(len(prompt.ids), limit)
        written = self.write(prompt.ids, limit, show, Sampling(constraint=self.constraint))
        reply = self.finish(*self.parse(written, prompt, limit), prompt)
        if on_growth:
            on_growth(reply.reasoning, reply)
        return reply

    def parse(
        self, written: Written, prompt: Prompt, limit: int, sampling: Sampling = GREEDY, most_calls: int | None = None
    ) -> tuple[ParsedReply, Written]:
        """A reply's parts, with each broken call written again, and all that was generated for it."""
        parsed = self.parser.parse(written.text, prompt.text, prompt.tools)
        calls = parsed.calls[:most_calls]
        if calls and prompt.tools:
            writer = self._call_writer(prompt, limit, sampling, lambda _: None)
            calls = writer.mended(calls)
            written = written.followed_by(writer.steps)
        return parsed if calls == parsed.calls else self.parser.with_calls(parsed, calls), written

    def call(
        self, prompt: Prompt, names: Sequence[str], limit: int, sampling: Sampling, on_growth: Callable[[str], None]
    ) -> tuple[ParsedReply, Written]:
        """A reply that calls one of the tools named. It has no call if the model finishes none that fits."""
        writer = self._call_writer(prompt, limit, sampling, on_growth)
        call = writer.forced(names)
        nothing = Written("", Ending(0, stopped=True), [])
        return self.parser.with_calls(ParsedReply(), [call] if call else []), nothing.followed_by(writer.steps)

    def _call_writer(
        self, prompt: Prompt, limit: int, sampling: Sampling, on_growth: Callable[[str], None]
    ) -> CallWriter:
        def write(ids: list[int], room: int, constraint: Constraint) -> Written:
            return self.write(ids, room, on_growth, replace(sampling, constraint=constraint), continues=True)

        return CallWriter(prompt, limit, self.parser, self._text_writer, write)

    def finish(self, parsed: ParsedReply, written: Written, prompt: Prompt) -> ChatReply:
        """A parsed reply with why it ended, and its confidence."""
        reply = ChatReply(parsed)
        vars(reply).update(vars(parsed), truncated=prompt.is_truncated)
        if certificate := self.defaults.certificate:
            reply.confidence = certificate.confidence(self._evidence(written, prompt), is_whole=written.ending.stopped)
            reply.deferred = certificate.defers(reply.confidence)
        if not written.ending.stopped:
            reply.finish_reason = "length"
        elif parsed.tool_calls:
            reply.finish_reason = "tool_calls"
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
    ) -> Written:
        """Generate text, up to the first of `stops`. It is a turn of its own, unless it `continues` the prompt's text.

        At each step `on_growth` gets the text so far, less any end that may become a stop.
        """
        stops = () if self.session.reply_tokens else stops  # a label is whole or nothing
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

        told: list[Token] = []
        try:
            ending = self.session.stream(prompt, limit, keep, sampling, told.append)
        except _StopText:
            ending = Ending(count, stopped=True)
        return Written(written, ending, told)

    def token_text(self, token: int) -> str:
        """What a token adds to a text, with any space before it."""
        if token not in self._token_texts:
            lead, lead_text = self._any_word
            self._token_texts[token] = self.tokenizer.decode([*lead, token]).removeprefix(lead_text)
        return self._token_texts[token]

    @functools.cached_property
    def _any_word(self) -> tuple[list[int], str]:
        (ids,) = self.tokenizer.encode(["a"])
        return ids, self.tokenizer.decode(ids)

    @functools.cached_property
    def _dropped_lead(self) -> str:
        """The space that this tokenizer drops before a text's first word, as it did in the scored replies."""
        ids, decode = self.tokenizer.encode(["a b"])[0], self.tokenizer.decode
        return "" if decode(ids + ids[-1:]) == decode(ids) + decode(ids[-1:]) else " "

    def answer(self, questions: Sequence[Question], limit: int, progress: OnProgress) -> list[ChatAnswer]:
        prompts, refusals = [], dict[int, ChatAnswer]()
        for at, question in enumerate(questions):
            try:
                prompts.append(self._fitting_prompt(question))
            except InputError as error:
                prompts.append(Prompt("", []))
                refusals[at] = ChatAnswer(ParsedReply(), refusal=str(error))
        return [refusals.get(at, each) for at, each in enumerate(self.ask_all(prompts, limit, progress))]

    def _fitting_prompt(self, question: Question) -> Prompt:
        if question.messages:
            return self.prompt(question.messages, question.tools, question.options)
        (ids,) = self.tokenizer.encode([question.text])
        check_fits(len(ids), self.session.context_length)
        return Prompt(question.text, ids, question.tools)

    def ask_all(self, prompts: Sequence[Prompt], limit: int, progress: OnProgress) -> list[ChatAnswer]:
        """Each prompt's reply. Prompts of like length share a batch."""
        order = sorted((at for at, prompt in enumerate(prompts) if prompt.ids), key=lambda at: len(prompts[at].ids))
        replies = [Reply([])] * len(prompts)
        size = self.session.batch_size(max((len(prompt.ids) for prompt in prompts), default=0) + limit)
        for start in range(0, len(order), size):
            progress(Progress(done=start, total=len(order), unit="row"))
            batch = order[start : start + size]
            written = self.session.generate([prompts[at].ids for at in batch], limit, self.constraint)
            for at, reply in zip(batch, written, strict=True):
                replies[at] = reply
        return [self._answer_of(prompt, reply, limit) for prompt, reply in zip(prompts, replies, strict=True)]

    def _answer_of(self, prompt: Prompt, reply: Reply, limit: int) -> ChatAnswer:
        text = self.tokenizer.decode(reply.token_ids) if prompt.ids else ""
        written = Written(text, Ending(len(reply.token_ids), reply.stopped, reply.evidence), [])
        parsed, written = self.parse(written, prompt, self.limit_for(len(prompt.ids), limit))
        evidence = self._evidence(written, prompt)
        return ChatAnswer(parsed, written.ending.stopped, is_truncated=prompt.is_truncated, evidence=evidence)

    def _evidence(self, written: Written, prompt: Prompt) -> Evidence | None:
        evidence = written.evidence
        if evidence is None or self.familiarity is None or prompt.question is None:
            return evidence
        return [*evidence, self.familiarity(prompt.question)]
