"""A source's `teacher` block."""

from typing import Annotated

from pydantic import Field

from tunelathe.recipe.base import AskedModel, Count


class Teacher(AskedModel):
    """The model that answers a source's prompts where they have no answer."""

    system: str | None = None
    """Its own system prompt, in place of the one that the student is given."""
    answers: list[Annotated[str, Field(min_length=1)]] = []
    """The only answers to keep. Case, and quotes or a full stop around one, do not matter."""
    max_new_tokens: Count = 512
    """A longer answer is left out."""
