"""Reads rows for a training on rewards, which needs no answers. One that a row has is kept for the rewards."""

from typing import Any

from tunelathe.data.example import Example, Rejection, RowError
from tunelathe.data.shapes import Shaper
from tunelathe.recipe.data import Source


class PromptShaper(Shaper):
    """Gives a row that has no answer an empty one."""

    def __init__(self, source: Source) -> None:
        super().__init__(source, "sft")

    def examples(self, row: Any, name: str, line: int) -> list[Example | Rejection]:
        own = super().examples(row, name, line)
        if any(_is_answered(each) or (isinstance(each, Rejection) and each.is_passed_over) for each in own):
            return own
        try:
            example = self.question(row, name, line)
        except RowError as error:
            return [error.at(name, line)]
        example.messages.append({"role": "assistant", "content": ""})
        self.shapes["prompt"] += 1
        return [example]


def _is_answered(row: Example | Rejection) -> bool:
    return isinstance(row, Example) and bool(row.tokens or row.messages[-1]["role"] == "assistant")
