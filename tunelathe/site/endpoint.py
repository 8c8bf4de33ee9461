"""An entry of the site file's `endpoints`: a model behind any OpenAI-style server."""

import os
import re
from typing import Annotated, Any

from pydantic import AfterValidator, Field, field_validator

from tunelathe.errors import InputError
from tunelathe.recipe.base import Count, Number, Settings


def _check_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Z_a-z]\w{0,79}", name, re.ASCII):  # not shown: it may be the secret itself
        raise ValueError("must be the name of a variable, such as MY_SECRET. Put the value in that variable.")
    return name


Variable = Annotated[str, AfterValidator(_check_variable)]


class Endpoint(Settings):
    placement = frozenset({"key_env", "concurrency", "timeout_seconds", "retries"})

    url: str
    """The address that comes before /chat/completions. It usually ends in /v1."""
    model: str = Field(min_length=1)
    """The server's name for the model."""
    key_env: Variable | None = None
    """The environment variable that holds the key."""
    concurrency: Count = Field(4, le=256)
    """The most requests at once."""
    options: dict[str, Any] = {}
    """Fields to add to each request. null leaves one out, such as `temperature` or `max_tokens`."""
    revision: str | None = None
    """Change it when the model behind the name has changed, so that stored answers are not reused."""
    timeout_seconds: Number = Field(300, gt=0)
    """How long one request may take."""
    retries: int = Field(8, ge=0, le=100)
    """How often a request is sent again after a timeout, throttling or a server's error."""

    @field_validator("url")
    @classmethod
    def _check_url(cls, url: str) -> str:
        if not re.fullmatch(r"https?://[^/@?#\s]+(/[^?#\s]*)?", url):
            raise ValueError("must be an http:// or https:// address with no password or query. Use key_env for a key.")
        return url.rstrip("/").removesuffix("/chat/completions")

    def key(self) -> str | None:
        if self.key_env is None:
            return None
        key = os.environ.get(self.key_env, "").strip()
        if not (key and key.isascii() and key.isprintable()):
            # The variable is not named: a key that was pasted in its place looks like one.
            raise InputError(f"The key for {self.url} is missing. Put it in the variable that its `key_env` names.")
        return key
