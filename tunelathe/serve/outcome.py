"""What a job comes to, before any route spells it."""

import json
import secrets
from dataclasses import dataclass

from tunelathe.data.replies import ParsedReply
from tunelathe.inference.chat import LocalChatModel
from tunelathe.inference.written import Written
from tunelathe.serve.bodies import Json


@dataclass(frozen=True)
class Choice:
    """One reply to one prompt."""

    message: Json
    """As a chat completion has it. A text completion's has only its `content`."""
    finish_reason: str
    tokens: int
    logprobs: list[Json] | None = None
    confidence: float | None = None
    deferred: bool = False


@dataclass(frozen=True)
class Outcome:
    """All the replies to a request."""

    choices: list[Choice]
    prompt_tokens: int

    @property
    def usage(self) -> Json:
        written = sum(choice.tokens for choice in self.choices)
        total = self.prompt_tokens + written
        return {"prompt_tokens": self.prompt_tokens, "completion_tokens": written, "total_tokens": total}

    @property
    def decision(self) -> Json:
        """Several replies are as sure as the least sure of them."""
        known = [choice.confidence for choice in self.choices if choice.confidence is not None]
        confidence = min(known) if len(known) == len(self.choices) else None
        return {"confidence": confidence, "deferred": any(choice.deferred for choice in self.choices)}


def message_of(reply: ParsedReply) -> Json:
    message: Json = {"role": "assistant", "content": reply.content}
    if reply.reasoning:
        message["reasoning_content"] = reply.reasoning
    if reply.calls:
        functions = [call | {"arguments": json.dumps(call["arguments"], ensure_ascii=False)} for call in reply.calls]
        # Mistral's templates take a call back only if its id has nine letters and digits.
        calls = [{"id": secrets.token_hex(5)[:9], "type": "function", "function": each} for each in functions]
        message |= {"content": reply.content or None, "tool_calls": calls}
    return message


def logprobs_of(written: Written, chat: LocalChatModel) -> list[Json]:
    """Tokens as a chat completion lists them, which is without a stop token."""

    def entry(token: int, logprob: float) -> Json:
        text = chat.token_text(token)
        is_whole = "\N{REPLACEMENT CHARACTER}" not in text
        return {"token": text, "logprob": logprob, "bytes": list(text.encode()) if is_whole else None}

    tokens = written.tokens
    if tokens and written.ending.stopped and tokens[-1].id in chat.tokenizer.control_tokens:
        tokens = tokens[:-1]  # llama-server also stops at tokens that are not among the version's
    stops = chat.tokenizer.stops
    return [
        entry(token.id, token.logprob) | {"top_logprobs": [entry(*each) for each in token.likeliest]}
        for token in tokens
        if chat.token_text(token.id) not in stops
    ]
