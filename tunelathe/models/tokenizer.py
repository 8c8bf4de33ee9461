"""A model's tokenizer, read straight from its tokenizer.json.

transformers' AutoTokenizer rebuilds some tokenizers by their class name and then gives other ids, so it is never used.
"""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers

from tunelathe.errors import InputError
from tunelathe.files import read_json, write_json
from tunelathe.models.layout import CONFIG, GENERATION_CONFIG, TOKENIZER_FILES
from tunelathe.models.template import PLAIN_TEMPLATE, ChatTemplate, TemplateRefusal

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token", "sep_token", "cls_token", "mask_token")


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
        self._changed = self._add_tokens(added_tokens)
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
        self.stop_ids = self._find_stop_ids()

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """No tokens are added: the template writes its own BOS."""
        return [encoding.ids for encoding in self.backend.encode_batch_fast(list(texts), add_special_tokens=False)]

    def decode(self, ids: Sequence[int]) -> str:
        text: str = self.backend.decode(list(ids), skip_special_tokens=False)
        return text

    def save(self, folder: Path) -> None:
        """Write what travels with a tuned model: the files as they came, the template in use, and every stop id."""
        for name in TOKENIZER_FILES:
            if (self._folder / name).exists():
                shutil.copyfile(self._folder / name, folder / name)
        (folder / "chat_template.jinja").write_bytes(self.template.source.encode())
        settings = read_json(folder / "tokenizer_config.json")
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

    def _add_tokens(self, tokens: Sequence[str]) -> bool:
        """Ordinary tokens, not control tokens, so that rows may spell them."""
        if any(not token.strip() for token in tokens):
            raise InputError("An added token is empty. Remove it.")
        known = {token.content for token in self.backend.get_added_tokens_decoder().values()}
        new = [tokenizers.AddedToken(token, normalized=False) for token in tokens if token not in known]
        self.backend.add_tokens(new)
        return bool(new)

    def _plain_template(self) -> str:
        for name, ids in (("bos_token", self.start_ids), ("eos_token", self._configured_stop_ids())):
            if ids and (token := self.backend.id_to_token(ids[0])):
                self.named_tokens.setdefault(name, token)
        return ("{{- bos_token }}" if self.start_ids else "") + PLAIN_TEMPLATE

    def _configured_stop_ids(self) -> list[int]:
        found = [self.backend.token_to_id(self.named_tokens.get("eos_token", ""))]
        for name in (GENERATION_CONFIG, CONFIG):
            ids = read_json(self._folder / name).get("eos_token_id")
            found += ids if isinstance(ids, list) else [ids]
        return [number for number in found if number is not None]

    def _find_stop_ids(self) -> list[int]:
        """The token that ends an assistant's turn comes first, then every one that the configs name."""
        stop_ids = list(dict.fromkeys(self._end_of_turn() + self._configured_stop_ids()))
        if not stop_ids:
            raise InputError("The model names no stop token. Set eos_token in its tokenizer_config.json.")
        return stop_ids

    def _end_of_turn(self) -> list[int]:
        """What follows an answer. Some templates write nothing there, and end it by opening the user's next turn."""
        question, answer = {"role": "user", "content": "Question"}, {"role": "assistant", "content": "Answer"}
        for turns in ([question, answer], [question, answer, question]):
            try:
                _, answered, after = self.template.render(turns, prompt=False).rpartition("Answer")
            except TemplateRefusal:
                break
            if answered and after.strip():
                added = self.backend.get_added_tokens_decoder()
                return [number for number in self.encode([after.lstrip()])[0][:1] if number in added]
        return []


def _content(token: str | dict[str, str]) -> str:
    return token if isinstance(token, str) else token["content"]


def _own_template(folder: Path, settings: dict[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}.get("default")
    return template if isinstance(template, str) and template else None
