"""Fine-tune a language model, build an inference engine from it, and measure both.

The names in `__all__` are the whole public Python API. Every submodule is private and may change in any release.
None may share a public name, which importing it would replace.
"""

from typing import TYPE_CHECKING, Any

from tunelathe.errors import InputError, TunelatheError

if TYPE_CHECKING:
    from tunelathe.api import compare, evaluate, export, forget, import_model, load_model, predict, review, run
    from tunelathe.loading import Engine, load_engine

__all__ = [
    "Engine",
    "InputError",
    "TunelatheError",
    "compare",
    "evaluate",
    "export",
    "forget",
    "import_model",
    "load_engine",
    "load_model",
    "predict",
    "review",
    "run",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that training code imports on an image that has none of the pipeline's dependencies.
    if name in ("Engine", "load_engine"):
        from tunelathe import loading

        return getattr(loading, name)
    if name in __all__:
        from tunelathe import api

        return getattr(api, name)
    raise AttributeError(f"module 'tunelathe' has no attribute {name!r}")
