"""Writes an engine's shortcuts: its drafts, and the prefix of its prompts, which a session computes once.

The prefix is what the template and a version's defaults put before a question. It is fixed when the engine is built,
so how a prompt is computed never depends on the requests before it.
"""

from pathlib import Path

from tunelathe.backends.onnx.drafts import DRAFTS_FILE, Drafts
from tunelathe.backends.onnx.shareable import SHAREABLE
from tunelathe.data.tokens import Sequence
from tunelathe.files import read_json, write_json
from tunelathe.models.template import TemplateRefusal
from tunelathe.models.tokenizer import ChatTokenizer, common_prefix
from tunelathe.recipe.engines import Onnx
from tunelathe.work.defaults import Defaults

PREFIX_FILE = "prefix.json"
# A further token in a pass adds about a tenth to its time, and a third where weights are unpacked for each.
_LEAST_CHANCE = {"w8a8": 0.25, "none": 0.25, "int8": 0.5, "int4": 0.5}


def write_shortcuts(engine: Onnx, rows: list[Sequence], defaults: Defaults, target: Path) -> None:
    tokenizer = ChatTokenizer(target)
    prefix = shared_prefix(tokenizer, defaults)
    write_json(target / PREFIX_FILE, {"ids": prefix, SHAREABLE: True})
    if engine.drafts:
        Drafts.learn(rows, tokenizer, _LEAST_CHANCE[engine.quantization], len(prefix)).save(target)


def remove_unshareable(folder: Path) -> None:
    """Leave out the shortcuts of an engine that was built with pieces of its rows. It works without them."""
    for path in (folder / PREFIX_FILE, folder / DRAFTS_FILE):
        if SHAREABLE not in read_json(path):
            path.unlink(missing_ok=True)


def shared_prefix(tokenizer: ChatTokenizer, defaults: Defaults) -> list[int]:
    """The tokens that the prompts of two unlike questions begin with."""
    texts = []
    for question in ("a", "7"):
        messages, tools, options = defaults.fill([{"role": "user", "content": question}], None, None)
        try:
            texts.append(tokenizer.template.render(messages, prompt=True, tools=tools, options=options))
        except TemplateRefusal:
            return []
    return common_prefix(tokenizer.encode(texts))
