"""A classifier's tokenizer. Each label is one more token past the vocabulary, so its rows are stored as any others."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel

from tunelathe.data.tags import tags_answer
from tunelathe.files import read_json, write_json
from tunelathe.models.encoder_folder import CLASSIFIER, PROMPTS, TEXT_SETTINGS, default_prompt, is_classifier
from tunelathe.models.folder import CONFIG, TOKENIZER
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.recipe.train import Objective
from tunelathe.work.defaults import Turns

_END = "<|end of labels|>"
_TEMPLATE = "{% for m in messages %}{{ m.content }}{{ '" + _END + "' if m.role == 'assistant' else '\n' }}{% endfor %}"
"""It makes no prompt. It lets replies and corrections be read by the code that reads a generator's."""
_MOST_CHARACTERS_IN_A_TOKEN = 200
"""A text is cut at so many for each token before it is tokenized, since a huge one could take gigabytes."""


class ClassifierSettings(BaseModel):
    """What a classifier reads of a conversation, and what it answers."""

    labels: list[str] = []
    """In the order of the head's outputs."""
    are_tags: bool = False
    max_length: int
    """The most tokens that it reads, with the encoder's own prompt and special tokens."""
    reads_history: bool = False
    reads_system: bool = False

    @property
    def facts(self) -> list[tuple[str, str]]:
        """Labelled lines for the card and the report."""
        text = "the turns from the last to the first, a line each" if self.reads_history else "the last message"
        count = f"{len(self.labels):,}"
        reply = f"those of its {count} tags whose logit is above 0" if self.are_tags else f"one of its {count} labels"
        return [
            ("text", text + (", and then the system prompt" if self.reads_system else "")),
            ("longest text", f"{self.max_length:,} tokens; the rest is not read"),
            ("reply", reply),
        ]


class EncodedText(NamedTuple):
    ids: list[int]
    is_cut: bool


class LabelTokenizer(ChatTokenizer):
    """It opens a classifier's folder, or a base encoder's, which has no labels until `teach` gives it some."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, _TEMPLATE)
        self.control_tokens = {}
        self.backend.encode_special_tokens = True  # so that a text which spells [SEP] stays text
        self._prompt = default_prompt(folder)
        self._lowers = bool(read_json(folder / TEXT_SETTINGS).get("do_lower_case"))
        self.teach(ClassifierSettings(**read_json(folder / CLASSIFIER) or {"max_length": _own_limit(folder)}))

    def teach(self, settings: ClassifierSettings) -> None:
        self.settings = settings
        self.numbers = {label: number for number, label in enumerate(settings.labels)}
        self.backend.enable_truncation(settings.max_length)

    @property
    def stops(self) -> list[str]:
        return [_END]

    @property
    def prompt_tokens(self) -> int:
        """How many tokens the encoder's own prompt takes at the start of every text, with the opening one."""
        if not self._prompt:
            return 0
        special = self.backend.encode(self._prompt).special_tokens_mask
        return len(special) - int(special[-1])

    def text_of(self, messages: Turns) -> str:
        """What it reads of a conversation. The newest turn comes first, so that a cut loses the oldest."""
        turns = [turn for turn in reversed(messages) if turn["role"] != "system"]
        read = turns if self.settings.reads_history else turns[:1]
        read += [turn for turn in messages if turn["role"] == "system" and self.settings.reads_system]
        return "\n".join(turn["content"] for turn in read)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        return [text.ids for text in self.encode_to_fit(texts)]

    def encode_to_fit(self, texts: Sequence[str]) -> list[EncodedText]:
        most = self.settings.max_length * _MOST_CHARACTERS_IN_A_TOKEN
        starts = [self._prompt + text[:most] for text in texts]
        encodings = self.backend.encode_batch_fast([each.lower() for each in starts] if self._lowers else starts)
        pairs = zip(texts, encodings, strict=True)
        return [EncodedText(each.ids, bool(each.overflowing) or len(text) > most) for text, each in pairs]

    def answer_ids(self, numbers: Sequence[int]) -> list[int]:
        """The tokens of the labels with these numbers."""
        return [self.stop_ids[0] + 1 + number for number in numbers]

    def split(self, ids: Sequence[int]) -> tuple[list[int], list[int]]:
        """The tokens of a text, and the numbers of the labels after it."""
        end = self.stop_ids[0]
        return [token for token in ids if token < end], [token - end - 1 for token in ids if token > end]

    def decode(self, ids: Sequence[int]) -> str:
        text, numbers = self.split(ids)
        if text:
            return super().decode(text)
        labels = [self.settings.labels[number] for number in numbers]
        return tags_answer(labels) if self.settings.are_tags else "".join(labels)

    def save(self, folder: Path) -> None:
        """Write what makes sentence-transformers read a text into the very same tokens."""
        if (self._folder / PROMPTS).exists():
            shutil.copyfile(self._folder / PROMPTS, folder / PROMPTS)
        most = self.settings.max_length
        self.backend.save(str(folder / TOKENIZER))
        reading = {"tokenizer_class": "PreTrainedTokenizerFast", "model_max_length": most, "split_special_tokens": True}
        write_json(folder / "tokenizer_config.json", reading | self.named_tokens)
        write_json(folder / TEXT_SETTINGS, {"max_seq_length": most, "do_lower_case": self._lowers})
        write_json(folder / CLASSIFIER, self.settings.model_dump())

    def _find_stop_ids(self) -> list[int]:
        return [max(self.backend.get_vocab().values()) + 1]


def _own_limit(folder: Path) -> int:
    """The most tokens that an encoder was made for. Its files give up to three figures, and the least is right."""
    config = read_json(folder / CONFIG)
    positions = config.get("max_position_embeddings") or 512
    positions -= 2 if positions % 8 == 2 else 0  # RoBERTa's 514 hold 512 tokens
    asked = read_json(folder / TEXT_SETTINGS).get("max_seq_length")
    asked = asked or read_json(folder / "tokenizer_config.json").get("model_max_length")
    return int(min(positions, asked or positions))


def open_tokenizer(folder: Path) -> ChatTokenizer:
    """The tokenizer of a model that has been trained."""
    return LabelTokenizer(folder) if is_classifier(folder) else ChatTokenizer(folder)


def base_tokenizer(
    folder: Path, objective: Objective | None, chat_template: str | None, added_tokens: Sequence[str]
) -> ChatTokenizer:
    """The tokenizer of a model that is to be trained."""
    if objective == "classify":
        return LabelTokenizer(folder)
    return ChatTokenizer(folder, chat_template, added_tokens=added_tokens)
