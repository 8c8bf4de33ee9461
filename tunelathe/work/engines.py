"""The steps that make an engine."""

from typing import Any

from tunelathe.recipe.base import Settings
from tunelathe.recipe.engines import Engine
from tunelathe.work.base import Work


class Toolchain(Settings):
    """What an engine is tied to."""

    version: str
    gpu: str


class EngineWork(Work):
    toolchain: Toolchain | None = None
    """A machine with another one refuses the step. None for engines that run anywhere."""

    def identity(self) -> dict[str, Any]:
        return {name: value for name, value in super().identity().items() if name != "toolchain" or value}


class Convert(EngineWork):
    stage = "convert"
    function = "tunelathe.engines.build:convert"

    engine: Engine
    """With only those settings that the checkpoint depends on, so that engines which differ in others share it."""


class Build(EngineWork):
    stage = "build"
    function = "tunelathe.engines.build:build"
    version = 4

    engine: Engine
