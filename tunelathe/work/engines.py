"""The steps that make an engine."""

from tunelathe.recipe.engines import Engine
from tunelathe.work.base import Work


class Build(Work):
    stage = "build"
    function = "tunelathe.engines.build:build"

    engine: Engine
