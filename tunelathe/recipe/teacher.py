"""A source's `teacher` block."""

from typing import Annotated

from pydantic import Field

from tunelathe.recipe.base import Count, ModelOrEndpoint, Number


class Teacher(ModelOrEndpoint):
    """The model that answers a source's prompts where they have no answer."""

    system: str | None = None
    """Its own system prompt, in place of the one that the student is given."""
    answers: list[Annotated[str, Field(min_length=1)]] = []
    """The only answers to keep. Case, and quotes or a full stop around one, do not matter."""
    max_new_tokens: Count | None = None
    """A longer answer is left out. The default is 512, and an endpoint that needs more room is given it."""
    max_left_out: Number = Field(0.2, ge=0, le=1)
    """The share of its answers that may be left out before the run stops."""
