"""Model folders without weights, for the real chat templates in TRL's package."""

import importlib.util
import json
import re
from pathlib import Path

import tokenizers

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
MODEL_TEMPLATES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_CONTROL = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|<\w+_of_\w+>|<\w+\|>|<\|\w+>")


def template(name):
    return (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")


def described_model(folder, tiny_model, source, **settings):
    """Its control tokens are those that the template spells."""
    folder.mkdir(parents=True, exist_ok=True)
    backend = tokenizers.Tokenizer.from_file(str(tiny_model / "tokenizer.json"))
    backend.add_special_tokens(["<s>", "</s>", *_CONTROL.findall(source or "")])
    backend.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": source}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | settings))
    config = json.loads((tiny_model / "config.json").read_text())
    sizes = {"vocab_size": 512, "max_position_embeddings": 8192, "eos_token_id": backend.token_to_id("</s>")}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return folder


def tool(name, **types):
    parameters = {"type": "object", "properties": {key: {"type": kind} for key, kind in types.items()}}
    return {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": parameters}}


def calling(*calls, **more):
    listed = [{"id": f"call0000{n}", "type": "function", "function": call} for n, call in enumerate(calls)]
    return {"role": "assistant", "content": "", "tool_calls": listed} | more
