"""A model's tokenizer, read straight from its tokenizer.json.

transformers' AutoTokenizer rebuilds some tokenizers by their class name and then gives other ids, so it is never used.
"""

import itertools
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import tokenizers

from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.models.folder import (
    ADDED_TOKENS,
    CONFIG,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    PROCESSOR_TEMPLATES,
    TEMPLATE,
    TOKENIZER_FILES,
    TOOL_TEMPLATE,
)
from tunelathe.models.portable import text_config
from tunelathe.models.template import PLAIN_TEMPLATE, ChatTemplate, TemplateRefusal, joined_templates

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")
_TOKEN_FLAGS = ("content", "single_word", "lstrip", "rstrip", "normalized", "special")


class Tokenizer(Protocol):
    """What it takes to talk to a model. An imported GGUF file has its only tokenizer inside it."""

    template: ChatTemplate
    response_template: dict[str, Any] | None
    control_tokens: dict[int, str]
    start_ids: list[int]

    @property
    def stops(self) -> list[str]: ...

    def has_token(self, number: int) -> bool: ...

    def encode(self, texts: Sequence[str]) -> list[list[int]]: ...

    def decode(self, ids: Sequence[int]) -> str: ...


class ChatTokenizer:
    def __init__(self, folder: Path, chat_template: str | None = None, *, added_tokens: Sequence[str] = ()) -> None:
        self._folder = folder
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        except Exception as error:  # the library raises nothing narrower
            raise InputError(f"The model's tokenizer.json cannot be read ({error}). Download it again.") from error
        self.backend.no_truncation()
        self.backend.no_padding()
        settings = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
        self.named_tokens = {name: _content(settings[name]) for name in _NAMED_TOKENS if settings.get(name)}
        if any(not token.strip() for token in added_tokens):
            raise InputError("An added token is empty. Remove it.")
        # The recipe's are ordinary tokens, not control tokens, so that rows may spell them.
        ours = [tokenizers.AddedToken(token, normalized=False) for token in added_tokens]
        self._changed = self._add_tokens([*self._configured_tokens(settings), *ours])
        self.added_ids: list[int] = [n for n in map(self.backend.token_to_id, added_tokens) if n is not None]
        """The ids of `added_tokens`, whose embeddings must be trained."""
        added = self.backend.get_added_tokens_decoder()
        self.control_tokens: dict[int, str] = {
            number: token.content for number, token in added.items() if token.special
        }
        first = self.backend.encode("a").ids[:1]
        self.start_ids: list[int] = [number for number in first if number in self.control_tokens]
        """The BOS that the tokenizer puts before text that no template wraps, if it does."""
        source = chat_template or _own_template(folder, settings)
        self.has_plain_template = source is None
        self.template = ChatTemplate(source or self._plain_template(), self.named_tokens)
        self._replaces_template = bool(chat_template)
        self.response_template: dict[str, Any] | None = None if chat_template else settings.get("response_template")
        """The model's own schema for transformers' response parsing, which holds only for its own template."""
        self.stop_ids = self._find_stop_ids()

    @property
    def stops(self) -> list[str]:
        """The stop tokens as text."""
        return list(filter(None, map(self.backend.id_to_token, self.stop_ids)))

    def has_token(self, number: int) -> bool:
        return 0 <= number < 2**31 and self.backend.id_to_token(number) is not None

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Tokenize texts. No tokens are added: the template writes its own BOS."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=False)
        return text

    def save(self, folder: Path) -> None:
        """Write what travels with a tuned model: the files as they came, the template in use, and every stop id."""
        for name in (*TOKENIZER_FILES, *PROCESSOR_FILES):
            if (self._folder / name).exists():
                shutil.copyfile(self._folder / name, folder / name)
        (folder / TEMPLATE).write_bytes(self.template.source.encode())
        settings = read_json(folder / "tokenizer_config.json")
        if self._replaces_template:
            settings.pop("response_template", None)
            for name in PROCESSOR_TEMPLATES:  # a processor prefers these to the tokenizer's
                if "chat_template" in (processor := read_json(folder / name)):
                    write_json(folder / name, processor | {"chat_template": self.template.source})
        if self._changed:
            self.backend.save(str(folder / "tokenizer.json"))
            settings.pop("added_tokens_decoder", None)  # transformers would trust this list over tokenizer.json's
        if "chat_template" in settings:
            settings["chat_template"] = self.template.source
        # The generic class makes AutoTokenizer, in transformers 4 and 5, use tokenizer.json as it is written.
        settings |= {"tokenizer_class": "PreTrainedTokenizerFast"} | self.named_tokens
        write_json(folder / "tokenizer_config.json", settings)
        generation = read_json(folder / GENERATION_CONFIG)
        generation.pop("_from_model_config", None)  # it would let config.json override the stop ids
        write_json(folder / GENERATION_CONFIG, generation | {"eos_token_id": self.stop_ids})

    def _configured_tokens(self, settings: dict[str, Any]) -> list[tokenizers.AddedToken]:
        """The tokens that transformers adds from the files beside tokenizer.json, in the order that gives their ids."""
        extra = [settings.get(key) or [] for key in ("additional_special_tokens", "extra_special_tokens")]
        named = [_content(token) for group in extra for token in (group.values() if isinstance(group, dict) else group)]
        special = [*self.named_tokens.values(), *named]
        listed = settings.get("added_tokens_decoder") or {
            number: {"content": text, "special": text in special, "normalized": text not in special}
            for text, number in read_json(self._folder / ADDED_TOKENS).items()
        }
        flags = [{key: listed[n][key] for key in _TOKEN_FLAGS if key in listed[n]} for n in sorted(listed, key=int)]
        flags += [{"content": text, "special": True} for text in special]
        tokens = [tokenizers.AddedToken(**each) for each in flags]
        return [token for token in tokens if self.backend.token_to_id(token.content) is None]

    def _add_tokens(self, tokens: list[tokenizers.AddedToken]) -> bool:
        """Adds those that are new, and says whether any was."""
        known = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        new: dict[str, tokenizers.AddedToken] = {}
        for token in tokens:
            if token.content not in known:
                new.setdefault(token.content, token)
        self.backend.add_tokens(list(new.values()))
        return bool(new)

    def _plain_template(self) -> str:
        for name, ids in (("bos_token", self.start_ids), ("eos_token", self._configured_stop_ids())):
            if ids and (token := self.backend.id_to_token(ids[0])):
                self.named_tokens.setdefault(name, token)
        return ("{{- bos_token }}" if self.start_ids else "") + PLAIN_TEMPLATE

    def _configured_stop_ids(self) -> list[int]:
        found = [self.backend.token_to_id(self.named_tokens.get("eos_token", ""))]
        config = read_json(self._folder / CONFIG)
        for settings in (read_json(self._folder / GENERATION_CONFIG), config, text_config(config)):
            ids = settings.get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return [number for number in found if number is not None]

    def _find_stop_ids(self) -> list[int]:
        """The stop tokens: first the one that ends an assistant's turn, then every one that the configs name."""
        stop_ids = list(dict.fromkeys(self._end_of_turn() + self._configured_stop_ids()))
        if not stop_ids:
            raise InputError("The model names no stop token. Set eos_token in its tokenizer_config.json.")
        return stop_ids

    def _end_of_turn(self) -> list[int]:
        """What follows an answer. Some templates write nothing there, and end it by opening the user's next turn."""
        question = {"role": "user", "content": "Question"}
        answer = {"role": "assistant", "content": "Answer"}
        for turns in ([question, answer], [question, answer, question]):
            try:
                _, answered, after = self.template.render(turns, prompt=False).rpartition("Answer")
            except TemplateRefusal:
                break
            if answered and after.strip():
                added, inner = self.backend.get_added_tokens_decoder(), self._after_reasoning(question, answer)
                ids = self.encode([after.lstrip()])[0]
                ends = [number for number in ids[:2] if number not in added or added[number].content not in inner]
                return [number for number in ends[:1] if number in added]
        return []

    def _after_reasoning(self, question: dict[str, str], answer: dict[str, str]) -> str:
        """What stands between reasoning and answer. A token there ends only a part of a reply, so it is no stop."""
        try:
            text = self.template.render([question, answer | {"reasoning": "Pondering"}], prompt=False)
        except TemplateRefusal:
            return ""
        return text.partition("Pondering")[2].rpartition("Answer")[0]


def common_prefix(rows: list[list[int]]) -> list[int]:
    shared = itertools.takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))
    return [column[0] for column in shared]


def without_prefix(ids: list[int], prefix: list[int]) -> list[int]:
    return ids[len(prefix) :] if ids[: len(prefix)] == prefix else ids


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _own_template(folder: Path, settings: dict[str, Any]) -> str | None:
    """A model's chat template, sought in transformers' order: files, the tokenizer's settings, the processor's."""
    paths = {"default": folder / TEMPLATE, "tool_use": folder / TOOL_TEMPLATE}
    files = {name: path.read_text(encoding="utf-8") for name, path in paths.items() if path.exists()}
    places = [settings, *(read_json(folder / name) for name in PROCESSOR_TEMPLATES)]
    named = files or next(filter(None, (place.get("chat_template") for place in places)), {})
    if isinstance(named, str):
        return named
    if isinstance(named, list):
        named = {entry["name"]: entry["template"] for entry in named}
    default, tool_use = named.get("default"), named.get("tool_use")
    return joined_templates(default, tool_use) if default and tool_use else default or tool_use
