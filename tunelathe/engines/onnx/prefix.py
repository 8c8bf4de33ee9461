"""Finds the tokens that most training prompts begin with, which a session then computes only once.

The prefix is fixed when the engine is built, so how a prompt is computed never depends on the requests before it.
"""

from collections import Counter
from collections.abc import Sequence

from tunelathe.data import tokens

PREFIX_FILE = "prefix.json"


def shared_prefix(rows: Sequence[tokens.Sequence]) -> list[int]:
    """The prefix that saves the most tokens over the different prompts. It never takes a prompt's last token."""
    prompts = sorted({tuple(row.input_ids[: row.trained.index(True) - 1]) for row in rows if any(row.trained)})
    prefix, best, most_saved = list[int](), 0, 0
    while following := Counter(prompt[len(prefix)] for prompt in prompts if len(prompt) > len(prefix)):
        ((token, count),) = following.most_common(1)
        prompts = [prompt for prompt in prompts if prompt[len(prefix) : len(prefix) + 1] == (token,)]
        prefix.append(token)
        if (saved := (count - 1) * len(prefix)) > most_saved:
            best, most_saved = len(prefix), saved
    return prefix[:best]
