"""Checks an installation: its engine must compute for a few fixed questions what it did where it was exported.

Replies are not compared. They could quote a row, and to a stray question they change with a processor's last digits.
"""

import numpy as np

from tunelathe.errors import TunelatheError
from tunelathe.files import canonical_json, sha256
from tunelathe.inference.chat import LocalChatModel
from tunelathe.registry.export_format import REQUIREMENTS, Probe

TOLERANCE = 0.5
"""The largest mean difference of log-probabilities, in nats. Quantized arithmetic differs between processors."""
_QUESTIONS = ("What is the weather like today?", "Add 17 and 25, please.", "Où est la gare ?\n\nMerci.", "Thank you!")
_TOKENS = 6
_LIKELIEST = 3
"""The likeliest alone would tell little, since any trained model is nearly sure of it."""


def probes_of(chat: LocalChatModel) -> list[Probe]:
    return [_probe(chat, question) for question in _QUESTIONS]


def check_installation(chat: LocalChatModel, probes: list[Probe]) -> float | None:
    """Raise unless the engine replies, and computes what `probes` say. Returns the difference, if there are any."""
    chat.reply_to([{"role": "user", "content": _QUESTIONS[0]}], limit=_TOKENS)
    if not probes:
        return None
    remedy = f"Install the versions in the export's {REQUIREMENTS}, and the release of tunelathe that it names."
    pairs = [(_probe(chat, wanted.question), wanted) for wanted in probes]
    if any(got.prompt != wanted.prompt for got, wanted in pairs):
        raise TunelatheError(f"This installation turns a question into other tokens than were scored. {remedy}")
    differences = [np.subtract(got.logprobs, wanted.logprobs) for got, wanted in pairs]
    difference = float(np.abs(np.concatenate(differences)).mean())
    if not difference <= TOLERANCE:  # which NaN is not either
        raise TunelatheError(
            f"This installation computes other probabilities than were exported: they differ by {difference:.2f} "
            f"nats, and {TOLERANCE} is allowed. {remedy}"
        )
    return difference


def _probe(chat: LocalChatModel, question: str) -> Probe:
    """The question stands in for its own answer, so that every place is the same on every machine."""
    prompt = chat.prompt([{"role": "user", "content": question}]).ids
    answer = chat.tokenizer.encode([question])[0][:_TOKENS]
    table = chat.session.next_tokens(prompt, answer).log_probabilities
    likeliest = -np.sort(-table)[:, :_LIKELIEST]  # which puts last the tokens that a server left out
    logprobs = likeliest.astype(float).round(3).ravel().tolist()
    return Probe(question=question, prompt=sha256(canonical_json(prompt)), logprobs=logprobs)
