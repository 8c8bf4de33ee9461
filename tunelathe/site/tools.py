"""Where a machine's outside programs are. Only a site file may name a command or an interpreter."""

from typing import Any

from pydantic import Field, ValidationInfo, field_validator

from tunelathe.recipe.base import Location, Settings


class PythonEnvironment(Settings):
    """For a package that cannot share tunelathe's own environment. A string stands for `python`."""

    python: str = Field("python3", min_length=1)
    """Its interpreter."""
    prefix: list[str] = []
    """Goes before every command, to enter a container. `{home}` stands for the folder that it must mount."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"python": value} if isinstance(value, str) else value

    @field_validator("python")
    @classmethod
    def _resolve_path(cls, python: str, info: ValidationInfo) -> str:
        """A bare name is looked for on PATH; a relative path starts at the site file's folder."""
        relative = "/" in python and not python.startswith("~")
        return str(info.context / python) if relative and info.context else python


class Tools(Settings):
    tensorrt_llm: PythonEnvironment | None = None
    """The default is the environment of the trtllm-serve on PATH."""
    gptqmodel: PythonEnvironment | None = None
    """The default is tunelathe's own."""
    llama_cpp: Location | None = None
    """The folder with llama-server, llama-quantize and llama-imatrix. The default is PATH."""
