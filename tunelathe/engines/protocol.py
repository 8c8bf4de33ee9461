"""What a backend provides, and how one is found. Importing a backend's module loads nothing heavy."""

import importlib
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol, cast

from tunelathe.recipe.engines import Engine
from tunelathe.site.machine import Machine
from tunelathe.work.base import Context, Inputs


@dataclass
class Reply:
    sent: float
    """When the request was made, by `time.perf_counter`."""
    token_ids: list[int] = field(default_factory=list)
    """Without the stop token."""
    token_times: list[float] = field(default_factory=list)
    stopped: bool = False
    """Whether the model ended the reply itself."""


class Session(Protocol):
    """A loaded model. It takes token ids, so that it is measured on exactly what training saw."""

    def generate(self, prompts: list[list[int]], max_new_tokens: int, *, ignore_stop: bool = False) -> list[Reply]:
        """Greedy replies to all the prompts at once."""

    def logits(self, prompt: list[int], answer: list[int]) -> Any:
        """A NumPy array with a row for each token of `answer`: the logits that predict it."""

    def encode(self, text: str) -> list[int]:
        """What the engine's own tokenizer makes of a rendered prompt."""


class Backend(Protocol):
    def problems(self, engine: Any, config: Mapping[str, Any], machine: Machine) -> list[str]:
        """Why a model with this config.json cannot be built on that machine, each with its remedy."""

    def build(self, engine: Any, inputs: Inputs, target: Path, context: Context) -> None: ...

    def open_session(self, engine: Any, folder: Path, context: Context) -> AbstractContextManager[Session]: ...


def backend_of(engine: Engine) -> Backend:
    return cast(Backend, importlib.import_module(f"tunelathe.engines.{engine.backend.replace('-', '_')}"))
