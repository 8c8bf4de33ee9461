"""What a backend provides, and how one is found. Importing a backend's module loads nothing heavy."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, Protocol, TypeVar, runtime_checkable

from tunelathe.inference.sampling import Sampling
from tunelathe.inference.session import Capacity, Session
from tunelathe.models.skeleton.model import Weight
from tunelathe.recipe.engines import EngineSettings
from tunelathe.site.machine import Machine, Place, Tools
from tunelathe.work.base import Context, Inputs
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Toolchain

TOKENIZER_FOLDER = "tokenizer"
E = TypeVar("E", bound=EngineSettings)


@dataclass(frozen=True)
class ModelFacts:
    """What is known of a model before it is fetched or trained."""

    config: Mapping[str, Any]
    max_length: int
    """Of a training row, in tokens."""
    read_file: Callable[[str], bytes | None] = lambda name: None

    @property
    def architecture(self) -> str:
        return str((self.config.get("architectures") or ["a model that names no architecture"])[0])


@dataclass(frozen=True)
class Checked(Generic[E]):
    engine: E
    """With the defaults that depend on the model or the toolchain filled in."""
    problems: list[str]
    """Why it cannot be built, each with its remedy."""
    toolchain: Toolchain | None = None


@dataclass(frozen=True)
class Capability:
    """One line of `doctor`."""

    what: str
    available: bool
    detail: str
    """What was found, or how to get it."""


class Backend(ABC, Generic[E]):
    queues: ClassVar[bool] = False
    """Whether requests that its memory cannot hold wait their turn."""
    builds_from_rows: ClassVar[bool] = False
    """Whether `build` reads the training rows, as `train`."""
    has_probabilities: ClassVar[bool] = True
    """Whether its engines tell how likely their replies are, which `defer` needs."""

    @abstractmethod
    def check(self, engine: E, model: ModelFacts, place: Place) -> Checked[E]: ...

    @abstractmethod
    def build(self, engine: E, inputs: Inputs, target: Path, context: Context) -> None:
        """Build an engine in `target`.

        `inputs` has the merged `model`, and the `checkpoint` if there is one. `target` gets the tokenizer too.
        """

    @abstractmethod
    def open_session(
        self, engine: E, folder: Path, context: Context, capacity: Capacity
    ) -> AbstractContextManager[Session]: ...

    @abstractmethod
    def capabilities(self, tools: Tools) -> list[Capability]:
        """What this machine can do. The first entry decides whether the backend can be used at all."""

    @abstractmethod
    def trial_engines(self, tools: Tools) -> list[E]:
        """The engines that `doctor --check` builds, which between them use each of the backend's programs."""

    @abstractmethod
    def estimate_bytes(self, engine: E, weights: list[Weight]) -> float:
        """Estimate the size of the built engine's weights."""

    @abstractmethod
    def longest_sequence(self, engine: E, config: Mapping[str, Any]) -> tuple[int | None, str]:
        """The engine's own limit in tokens, if it has one, and a clause that says how else to meet it."""

    def running_problems(self, place: Place, built_at: Place) -> list[str]:
        """Why an engine that has been built could not be measured there."""
        return []

    def write_defaults(self, folder: Path, defaults: Defaults) -> None:
        """Put defaults into any file of an exported engine that does not read its chat template."""

    def check_toolchain(self, toolchain: Toolchain | None, machine: Machine) -> None:
        """Refuse a step whose key names another toolchain than this machine's."""
        assert toolchain is None

    def hardware(self, place: Place, toolchain: Toolchain | None) -> str:
        """What speed figures are filed under."""
        return place.cpu


@runtime_checkable
class Converts(Protocol):
    """A backend that makes a checkpoint of its own before it builds."""

    def checkpoint_of(self, engine: Any) -> Any:
        """The engine's settings, less those that the checkpoint does not depend on. None when it needs none."""

    def calibrates(self, engine: Any) -> bool:
        """Whether converting reads the training rows."""

    def convert(self, engine: Any, inputs: Inputs, target: Path, context: Context) -> dict[str, Any]:
        """Write the checkpoint to `target`, and return metrics."""


@runtime_checkable
class TimesItself(Protocol):
    """A backend with a benchmark program of its own, which is used instead of timing a session."""

    def time(
        self, engine: Any, folder: Path, context: Context, prompts: list[list[int]], output_tokens: int, at_once: int
    ) -> dict[str, Any]:
        """Time the engine, and return the same figures as `evaluation.speed.speed_figures`."""


@runtime_checkable
class ScreensOptions(Protocol):
    """A session whose server accepts options that it then ignores, misreads or fails on."""

    def refusals(self, sampling: Sampling) -> dict[str, str]:
        """The options of a request that must not reach the server, each with a sentence that says why."""


def backend_named(name: str) -> Backend[Any]:
    backend: Backend[Any] = importlib.import_module(f"tunelathe.backends.{name.replace('-', '_')}").BACKEND
    return backend


def backend_of(engine: EngineSettings) -> Backend[Any]:
    return backend_named(engine.backend)


def tokenizer_folder(built: Path) -> Path:
    """Where an engine's tokenizer is: in a subfolder if the engine has a config.json of its own."""
    return built / TOKENIZER_FOLDER if (built / TOKENIZER_FOLDER).is_dir() else built
