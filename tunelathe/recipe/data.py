"""The recipe's `data` block."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from tunelathe.recipe.base import Count, Location, Number, Settings, as_list


class Columns(Settings):
    """Which column of a file holds what."""

    messages: str | None = None
    prompt: str | None = None
    response: str | None = None
    system: str | None = None


class Source(Settings):
    placement = frozenset({"source"})

    source: Location
    """A file, a folder, or an s3:// object or prefix."""
    columns: Columns = Columns()
    """Needed only where the columns' names do not tell."""
    system: str | None = None
    """A system prompt for the rows that have none."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


Sources = Annotated[list[Source], BeforeValidator(lambda value: [] if value is None else as_list(value))]


class Data(Settings):
    train: Sources = Field(min_length=1)
    """The rows to learn from: one source or a list."""
    eval: Sources = []
    """The rows to score on. Without it, `holdout` is split off the training rows."""
    holdout: Number = Field(0.05, ge=0, lt=1)
    """The share of prompts to hold out; 0 for none."""
    max_length: Count = 2048
    """The most tokens in one example."""
    too_long: Literal["drop", "truncate", "fail"] = "drop"
    """What happens to a longer example. Only answers are ever cut."""
    max_rejected: Number = Field(0.05, ge=0, le=1)
    """The share of rows that may be left out before the run stops."""
