"""Tokenizes a conversation so that each trained turn follows exactly the prompt that serving renders."""

from dataclasses import dataclass

from tunelathe.data.example import Message, RowError
from tunelathe.data.tokens import Sequence
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer


@dataclass(frozen=True, slots=True)
class Turn:
    """One assistant turn: what the model is given, and what it should write, stop token included."""

    prompt_text: str
    prompt: list[int]
    answer: list[int]


def tokenize_turns(messages: list[Message], tokenizer: ChatTokenizer) -> list[Turn]:
    for message in messages:
        if spelt := next((token for token in tokenizer.control_tokens.values() if token in message["content"]), None):
            raise RowError(f"the text spells the control token {spelt}")
    ends = [index + 1 for index, message in enumerate(messages) if message["role"] == "assistant"]
    return [_last_turn(messages[:end], tokenizer) for end in ends]


def to_sequences(turns: list[Turn]) -> list[Sequence]:
    """One sequence while each turn extends the last; a new one wherever the template rewrote what came before."""
    sequences: list[Sequence] = []
    for turn in turns:
        trained = [False] * len(turn.prompt) + [True] * len(turn.answer)
        if sequences and turn.prompt[: len(sequences[-1].input_ids)] == sequences[-1].input_ids:
            earlier = sequences.pop()
            trained[: len(earlier.trained)] = earlier.trained
        sequences.append(Sequence(turn.prompt + turn.answer, trained))
    return sequences


def _last_turn(messages: list[Message], tokenizer: ChatTokenizer) -> Turn:
    try:
        prompt_text = tokenizer.template.render(messages[:-1], prompt=True)
        whole_text = tokenizer.template.render(messages, prompt=False)
    except TemplateRefusal as error:
        raise RowError(f"the chat template refuses it: {error}") from None
    if not whole_text.startswith(prompt_text):
        raise RowError("the chat template renders the answer after another prompt than serving would")
    for message in messages:
        if message["content"].strip() not in whole_text:
            raise RowError(f"the chat template drops a {message['role']} turn")
    prompt, whole = tokenizer.encode([prompt_text, whole_text])
    if whole[: len(prompt)] == prompt:
        answer = whole[len(prompt) :]
    else:  # a token spans the boundary, but a served prompt is always tokenized alone
        answer = tokenizer.encode([whole_text[len(prompt_text) :]])[0]
    stop = next((index for index, token in enumerate(answer) if token in tokenizer.stop_ids), None)
    return Turn(prompt_text, prompt, [*answer, tokenizer.stop_ids[0]] if stop is None else answer[: stop + 1])
