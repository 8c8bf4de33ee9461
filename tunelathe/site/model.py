"""The site file's keys."""

import os
import zoneinfo
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from tunelathe.recipe.base import Count, Labels, Location, Name, Number, Settings, validate
from tunelathe.recipe.load import read_yaml
from tunelathe.site.access import Access, Allow
from tunelathe.site.machine import Machine
from tunelathe.site.tools import Tools


class Pool(Machine):
    type: Literal["process", "docker", "kubernetes"] = "process"
    labels: Labels = []
    concurrency: Count | None = None
    """The most steps that it runs at once."""
    template: Location | None = None
    """A Prefect base job template, as JSON. The default is the one that Prefect has for the pool's type."""
    job: dict[str, Any] = {}
    """Values for that template's variables, such as `image`."""

    @property
    def machine(self) -> Machine:
        return Machine(**{name: getattr(self, name) for name in Machine.model_fields})


class Deployment(Settings):
    recipe: Location
    cron: str | None = None
    timezone: str = "UTC"

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"recipe": value} if isinstance(value, str) else value

    @field_validator("timezone")
    @classmethod
    def _check_timezone(cls, name: str) -> str:
        try:
            zoneinfo.ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise ValueError(f"there is no time zone '{name}'. Use a name such as Europe/Berlin.") from None
        return name


class Dispatch(Settings):
    worker_wait_seconds: Number = Field(600, gt=0)
    """How long a step waits while its pool has no live worker."""


class Site(Settings):
    store: Location | None = None
    pools: dict[Name, Pool] = {}
    """The first pool without labels runs the parent flows."""
    deployments: dict[Name, Deployment] = {}
    allow: Allow = Allow()
    dispatch: Dispatch = Dispatch()
    tools: Tools = Tools()
    """For steps that run in the parent flow. Each pool has `tools` of its own."""

    @property
    def parent_pool(self) -> str | None:
        return next((name for name, pool in self.pools.items() if not pool.labels), None)

    def access(self, trusted: list[str] | None = None) -> Access:
        return Access(sources=self.allow.sources, code=self.allow.code, trusted=trusted)

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if self.deployments and self.pools and self.parent_pool is None:
            raise ValueError("pools: one pool must have no labels, to run the parent flows.")
        return self


def load_site(path: str | os.PathLike[str] | None = None) -> Site:
    """The file at `path`, else TUNELATHE_SITE. With neither, everything runs on this machine."""
    location = path or os.environ.get("TUNELATHE_SITE")
    if not location:
        return Site()
    file = Path(location).expanduser()
    return validate(Site, read_yaml(file), str(file), file.absolute().parent)
