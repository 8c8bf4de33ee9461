"""Gives a GGUF file that was made elsewhere the few settings that our own builds have beside theirs."""

import dataclasses
from pathlib import Path
from typing import get_args

from gguf import LlamaFileType

from tunelathe.backends.gguf.families import USUAL_CONTEXT
from tunelathe.backends.gguf.programs import CONTEXT_FILE, MODEL_FILE
from tunelathe.errors import InputError
from tunelathe.files import copy_files, write_json
from tunelathe.models.folder import GENERATION_CONFIG
from tunelathe.models.skeleton.gguf_header import read_header
from tunelathe.models.source import files_at
from tunelathe.models.template import PLAIN_TEMPLATE
from tunelathe.recipe.engines import Gguf, GgufType, KQuant


def adopt(engine: Path, tokenizer: Path, name: str) -> Gguf:
    _, metadata = read_header(dataclasses.replace(files_at(str(engine))[MODEL_FILE], name=name))
    if metadata.get("split.count", 1) > 1:
        raise InputError(f"{name} is one part of a split model. Join the parts with `llama-gguf-split --merge`.")
    tokens = metadata.get("tokenizer.ggml.tokens", [])
    ids = {kind: metadata.get(f"tokenizer.ggml.{kind}_token_id") for kind in ("bos", "eos", "eot", "eom")}
    ids = {kind: number for kind, number in ids.items() if number in range(len(tokens))}
    if "eos" not in ids:
        raise InputError(f"{name} has no vocabulary with a stop token, so it is no language model. Import another.")
    named = {f"{kind}_token": tokens[ids[kind]] for kind in ("bos", "eos") if kind in ids}
    template = metadata.get("tokenizer.chat_template") or PLAIN_TEMPLATE
    write_json(tokenizer / "tokenizer_config.json", named | {"chat_template": template})
    write_json(tokenizer / GENERATION_CONFIG, {"eos_token_id": [ids[kind] for kind in ids if kind != "bos"]})
    copy_files(tokenizer, engine)
    longest = metadata.get(f"{metadata.get('general.architecture')}.context_length", USUAL_CONTEXT)
    write_json(engine / CONTEXT_FILE, {"longest": longest, "usual": min(longest, USUAL_CONTEXT)})
    kinds = {kind.value: kind.name.removeprefix("MOSTLY_").lower() for kind in LlamaFileType}
    kind = kinds.get(metadata.get("general.file_type", -1), "unknown")
    known = {"quantization": kind} if kind in (*get_args(GgufType), *get_args(KQuant)) else {}
    return Gguf.model_validate({"name": f"gguf-{kind}"} | known)
