"""What all steps have in common."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, cast, get_args

from tunelathe.progress import OnProgress
from tunelathe.recipe.base import Settings
from tunelathe.site.access import Access
from tunelathe.site.machine import Machine

Stage = Literal["fetch", "tokenize", "finetune", "convert", "build", "benchmark", "gate"]
STAGES: tuple[Stage, ...] = get_args(Stage)


def is_reached(stage: str, last: str | None) -> bool:
    """Whether a run that stops after `last` reaches `stage`."""
    return last is None or STAGES.index(cast(Stage, stage)) <= STAGES.index(cast(Stage, last))


Inputs = Mapping[str, Path]
"""Read-only local folders, by name."""


@dataclass
class Result:
    outputs: dict[str, Path]
    """Folders that others may read. They hold no paths, times or unordered sets: equal work gives equal digests."""
    metrics: dict[str, Any] = field(default_factory=dict)


class Checkpoints:
    """Where a step keeps what it would continue from. This one keeps nothing."""

    def save(self, step: int, folder: Path) -> None:
        """Keep a copy of a folder of files, whole or not at all."""

    def load(self, target: Path) -> bool:
        """Fill `target` with the last whole one, if there is any."""
        return False


class Answers(Protocol):
    """What endpoints and teachers have answered, by the request's key. It outlives the step, so none is paid twice."""

    def get(self, key: str, /) -> dict[str, Any] | None: ...

    def __setitem__(self, key: str, answer: dict[str, Any], /) -> None: ...


class Node(Settings):
    """One of the machines that do a step together. The first, of rank 0, stores the result."""

    gang: str
    """Names this attempt, and is the same on all of them."""
    rank: int
    count: int


class Peers(Protocol):
    node: Node

    def meet(self, address: str, starting_point: str) -> str:
        """Wait until all nodes are ready to start from the same point, and return the first one's address."""

    def check(self, *, is_cut_off: bool = False) -> None:
        """Raise TransientError once a node has been away for too long."""

    def shrinks(self) -> int:
        """How often an earlier attempt has run out of memory."""

    def note_shrink(self, count: int) -> None: ...


class Fingerprint(Settings):
    """Stands for a text that was forgotten. It tells the text where that is met again, and does not give it away."""

    length: int
    sieve: int
    """A few bits of a rolling hash, which rule out nearly all places at once."""
    salt: str
    digest: str


@dataclass
class Context:
    scratch: Path
    """Removed when the step ends."""
    progress: OnProgress = lambda event: None
    log: Callable[[str], None] = logging.getLogger("tunelathe").debug
    """Adds a line to the step's stored log, such as an outside program's output."""
    machine: Machine = field(default_factory=Machine)
    """What the site file says of the machine that this step is on."""
    access: Access = field(default_factory=Access)
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    notices: list[str] = field(default_factory=list)
    """What the user should know. Stored with the step, and shown again whenever it is reused."""
    peers: Peers | None = None
    answers: Answers = field(default_factory=dict[str, dict[str, Any]])
    forgotten: Callable[[], list[Fingerprint]] = list
    """Gives the texts that must not enter the store again."""

    def folder(self, name: str) -> Path:
        path = self.scratch / name
        path.mkdir(parents=True)
        return path


class Work(Settings):
    """What one step is asked to do."""

    stage: ClassVar[Stage]
    function: ClassVar[str]
    alone: ClassVar[bool] = False
    """Whether it times something, so that no other step of the run may go on beside it."""
    opens: ClassVar[frozenset[str] | None] = None
    """The inputs whose files it needs, if not all. The others only say what its result is about."""
    handles_text: ClassVar[bool] = True
    """Whether it has the rows' text at hand, so that its errors may quote some."""
    version: ClassVar[int] = 1
    """Stands for the code in cache keys. Raise it when the same settings and inputs would give another result."""

    @property
    def nodes(self) -> int:
        """How many machines do it together."""
        return 1


class PinnedFile(Settings):
    placement = frozenset({"location", "size"})

    location: str
    version: str
    """`sha256:DIGEST` for a local file, `etag:TAG` for an S3 object, `start-sha256:DIGEST` for one that grows."""
    size: int


PinnedFiles = dict[str, PinnedFile]
"""By the name that each file gets in the fetched folder."""
