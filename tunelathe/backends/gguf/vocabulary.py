"""Writes a model's tokenizer into a GGUF file, from the tokenizer.json that training used."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from tunelathe.backends.calibration import added_prefix
from tunelathe.backends.gguf.splitting import SENTENCEPIECE, steps_of, tokenizer_kind
from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer

# GGUF has no list of stop tokens, but llama.cpp ends a reply at the token in any of these.
_STOP_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
_NEVER_MERGED = -1e9
_NO_MERGE = "\u2603 \u2603"  # llama.cpp wants at least one, and no byte is spelt so


def add_vocabulary(writer: gguf.GGUFWriter, model: Path, size: int, notices: list[str]) -> None:
    source, tokenizer = read_json(model / "tokenizer.json"), ChatTokenizer(model)
    kind = tokenizer_kind(source)
    tokens, types = _tokens(source, size, tokenizer.stop_ids, sentencepiece=kind == SENTENCEPIECE)
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in source["model"]["merges"]]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if kind == SENTENCEPIECE:
        # llama.cpp joins the pair whose result scores highest, so a merge's rank serves as its score.
        ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        writer.add_token_scores([-float(ranks[token]) if token in ranks else _NEVER_MERGED for token in tokens])
        writer.add_add_space_prefix(_adds_space(source, tokenizer))
    else:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(kind)
        writer.add_token_merges([" ".join(pair) for pair in merges] or [_NO_MERGE])
    if kind in ("tekken", "gpt-4o"):
        notices.append("llama.cpp splits words with combining marks, as in Khmer or Hindi, unlike this tokenizer.")
    _add_special_ids(writer, tokenizer, notices)
    writer.add_chat_template(tokenizer.template.source)
    # llama.cpp goes by this name in deciding that control tokens swallow the white space after them.
    strips = any(token["rstrip"] and token["content"] == "<|end|>" for token in source["added_tokens"])
    writer.add_name("tuned phi3" if strips and {"<unk>", "<s>", "</s>", "<|endoftext|>"} <= set(tokens) else "tuned")


def automatic_bos(tokenizer: ChatTokenizer) -> int | None:
    """The token that llama.cpp may add by itself: one that both the tokenizer and the chat template begin with."""
    prefix = added_prefix(tokenizer)
    return prefix[0] if len(prefix) == 1 and _first_prompt_token(tokenizer) == prefix[0] else None


def _tokens(
    source: Mapping[str, Any], size: int, stop_ids: list[int], *, sentencepiece: bool
) -> tuple[list[str], list[TokenType]]:
    """A token for each row of the embedding, which is often padded beyond the vocabulary."""
    entries = {
        number: (text, TokenType.BYTE if sentencepiece and re.fullmatch("<0x[0-9A-F]{2}>", text) else TokenType.NORMAL)
        for text, number in source["model"]["vocab"].items()
    }
    for token in source["added_tokens"]:
        if token["content"] == source["model"].get("unk_token") and sentencepiece:
            entries[token["id"]] = (token["content"], TokenType.UNKNOWN)
        elif token["special"] or token["id"] in stop_ids:
            entries[token["id"]] = (token["content"], TokenType.CONTROL)
        else:  # llama.cpp looks for these in the text before it marks spaces
            text = token["content"].replace("▁", " ") if sentencepiece else token["content"]
            entries[token["id"]] = (text, TokenType.USER_DEFINED)
    if beyond := [number for number in stop_ids if number >= size]:
        raise InputError(f"The stop token {beyond[0]} is beyond the model's {size} tokens. Correct its eos_token_id.")
    rows = [entries.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(size)]
    return [text for text, _ in rows], [kind for _, kind in rows]


def _add_special_ids(writer: gguf.GGUFWriter, tokenizer: ChatTokenizer, notices: list[str]) -> None:
    named = {name: tokenizer.backend.token_to_id(text) for name, text in tokenizer.named_tokens.items()}
    bos = automatic_bos(tokenizer)
    ids = {"bos": named.get("bos_token") if bos is None else bos, "unknown": named.get("unk_token")}
    ids |= {"padding": named.get("pad_token")} | dict(zip(_STOP_KEYS, tokenizer.stop_ids, strict=False))
    if ids["bos"] is None:  # llama.cpp would take some ordinary token for it
        ids["bos"] = tokenizer.stop_ids[-1]
    for key, number in ids.items():
        if number is not None:
            writer.add_uint32(f"tokenizer.ggml.{key}_token_id", number)
    writer.add_add_bos_token(bos is not None)
    writer.add_add_eos_token(False)
    if left_out := tokenizer.stop_ids[len(_STOP_KEYS) :]:
        notices.append(
            f"A GGUF file has room for {len(_STOP_KEYS)} stop tokens. tunelathe and the Modelfile stop at {left_out} "
            "too. Have clients of your own llama-server stop there."
        )


def _adds_space(source: Mapping[str, Any], tokenizer: ChatTokenizer) -> bool:
    """Whether the tokenizer puts a space before text.

    llama.cpp puts a space before every stretch of text between control tokens, or before none.
    """
    for step in steps_of(source.get("normalizer")) + steps_of(source.get("pre_tokenizer")):
        if step["type"] == "Prepend":
            return True
        if step["type"] == "Metaspace":
            scheme = step.get("prepend_scheme", "always" if step.get("add_prefix_space", True) else "never")
            if scheme == "first":  # which adds nothing to a prompt that opens with a control token
                return _first_prompt_token(tokenizer) not in tokenizer.control_tokens
            return bool(scheme == "always")
    return False


def _first_prompt_token(tokenizer: ChatTokenizer) -> int | None:
    try:
        prompt = tokenizer.template.render([{"role": "user", "content": "Question"}], prompt=True)
    except TemplateRefusal:
        return None
    return next(iter(tokenizer.encode([prompt])[0]), None)
