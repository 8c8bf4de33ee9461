"""Finds the tokens that the template and a version's defaults put before a question, which a session computes once.

The prefix is fixed when the engine is built, so how a prompt is computed never depends on the requests before it.
"""

import itertools
from typing import TYPE_CHECKING

from tunelathe.data.defaults import Defaults
from tunelathe.models.template import TemplateRefusal

if TYPE_CHECKING:
    from tunelathe.models.tokenizer import ChatTokenizer

PREFIX_FILE = "prefix.json"


def shared_prefix(tokenizer: "ChatTokenizer", defaults: Defaults) -> list[int]:
    """The tokens that the prompts of two unlike questions begin with."""
    texts = []
    for question in ("a", "7"):
        messages, tools, options = defaults.fill([{"role": "user", "content": question}], None, None)
        try:
            texts.append(tokenizer.template.render(messages, prompt=True, tools=tools, options=options))
        except TemplateRefusal:
            return []
    pairs = zip(*tokenizer.encode(texts), strict=False)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
