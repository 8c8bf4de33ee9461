"""Writes an export's requirements.txt: what runs it, pinned to the versions that are installed here."""

import functools
import importlib.metadata
from collections.abc import Iterable, Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

SERVING = (
    "apprise",
    "filelock",
    "httpx2",
    "jinja2",
    "jsonschema",
    "llguidance",
    "numpy",
    "prometheus-client",
    "psutil",
    "pydantic",
    "pyyaml",
    "rich",
    "s3fs",
    "sacrebleu",
    "starlette",
    "tokenizers",
    "typer",
    "uvicorn",
)
"""What `serve`, `chat`, `check` and `load_engine` need for any engine, with S3, a fallback and its audit."""
RUNTIMES = {"onnx": ("onnxruntime",), "gguf": ("gguf",)}
"""What each backend needs beside those. Any other model needs all that tunelathe does."""


def requirements_of(backend: str | None, *, needs_transformers: bool) -> str:
    if backend in RUNTIMES:
        wanted = [*SERVING, *RUNTIMES[backend], *(["transformers"] if needs_transformers else [])]
    else:
        wanted = ["tunelathe"]
    pins = _pins(map(Requirement, wanted))
    pins.pop("tunelathe", None)
    release = importlib.metadata.version("tunelathe")
    head = f"# After these, install tunelathe {release} from its checkout or its wheel, with `pip install --no-deps`."
    return "\n".join([head, *(pins[name] for name in sorted(pins)), ""])


def _pins(wanted: Iterable[Requirement]) -> dict[str, str]:
    """A line for each of those packages, and for all that they need. One that is not installed has no version."""
    pins = {}
    seen = set()
    waiting = list(wanted)
    while waiting:
        requirement = waiting.pop()
        name = canonicalize_name(requirement.name)
        installed = _installed(name)
        pins[name] = f"{name}=={installed[0]}" if installed else name
        for extra in {"", *requirement.extras} if installed else ():
            if (name, extra) not in seen:
                seen.add((name, extra))
                waiting += _needed_by(name, extra)
    return {str(name): line for name, line in pins.items()}


def _needed_by(name: str, extra: str) -> Iterator[Requirement]:
    _, requirements = _installed(name) or ("", [])
    return (each for each in requirements if each.marker is None or each.marker.evaluate({"extra": extra}))


@functools.cache
def _installed(name: str) -> tuple[str, list[Requirement]] | None:
    """A package's version, without a build's own tag such as +cpu, and what it requires."""
    try:
        distribution = importlib.metadata.distribution(name)
    except importlib.metadata.PackageNotFoundError:
        return None
    return Version(distribution.version).public, list(map(Requirement, distribution.requires or ()))
