"""The site file's keys, and the choice of a pool for a step by its labels."""

import os
import re
import zoneinfo
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BeforeValidator, Field, PrivateAttr, field_validator, model_validator

from tunelathe.errors import InputError, suggestion
from tunelathe.recipe.base import Count, Labels, Location, Name, Number, Settings, as_list, validate
from tunelathe.recipe.load import read_yaml
from tunelathe.site.access import Access, Allow
from tunelathe.site.endpoint import Endpoint, Variable
from tunelathe.site.machine import Equipment, Machine, Place, Tools, this_machine

Outcome = Literal["promoted", "refused", "failed", "drift"]


class Pool(Equipment):
    tensorrt_llm: str | None = None
    """The version of TensorRT-LLM."""
    type: Literal["process", "docker", "kubernetes"] = "process"
    labels: Labels = []
    """What it offers to steps, such as `gpu` or `tensorrt-llm`."""
    concurrency: Count | None = None
    """The most steps that it runs at once."""
    template: Location | None = None
    """A Prefect base job template, as JSON. The default is the one that Prefect has for the pool's type."""
    job: dict[str, Any] = {}
    """Values for that template's variables, such as `image`."""

    @property
    def machine(self) -> Machine:
        equipment = self.model_dump(exclude={"type", "labels", "concurrency", "template", "job"})
        return Machine(**equipment, expects_gpu=bool(self.gpu or self.gpus or "gpu" in self.labels))


class Deployment(Settings):
    shorthand = "recipe"

    recipe: Location
    cron: str | None = None
    """Its schedule. Without one, it runs only when it is started."""
    timezone: str = "UTC"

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
    start_wait_seconds: Number = Field(1800, gt=0)
    """How long a pod may stay pending, or a training's nodes take to start, while nothing else runs on the pool."""


class Notify(Settings):
    when: Annotated[list[Outcome], BeforeValidator(as_list)] = Field(list(get_args(Outcome)), min_length=1)
    """What sends a message: these ends of a run, and a server's drift alarm."""
    url_env: Variable
    """The environment variable that holds the address: a Slack, Teams or plain webhook, or any URL of Apprise's."""


class Mlflow(Settings):
    uri: str
    """The tracking server. A login goes in MLflow's own variables, such as MLFLOW_TRACKING_TOKEN."""
    experiment: str | None = None
    """The default is the recipe's name."""

    @field_validator("uri")
    @classmethod
    def _check_uri(cls, uri: str) -> str:
        if not re.fullmatch(r"https?://[^/@]+(/.*)?", uri):
            raise ValueError(
                "must be an http:// or https:// address with no password in it. "
                "Put a login in MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD."
            )
        return uri


class Site(Settings):
    store: Location | None = None
    """A folder or s3://BUCKET/PREFIX. The default is under TUNELATHE_HOME."""
    pools: dict[Name, Pool] = {}
    """The first pool without labels runs the parent flows."""
    deployments: dict[Name, Deployment] = {}
    allow: Allow = Allow()
    dispatch: Dispatch = Dispatch()
    tools: Tools = Tools()
    """For steps that run in the parent flow. Each pool has `tools` of its own."""
    endpoints: dict[Name, Endpoint] = {}
    """Models behind OpenAI-style servers, to teach, judge or be evaluated: see [Evaluating](evaluating.md)."""
    max_candidates: Count = 16
    """The most trainings that one recipe's `search` may ask for."""
    notify: Annotated[list[Notify], BeforeValidator(as_list)] = []
    """Who is told how runs end: see [Notifications and MLflow](notifications.md)."""
    mlflow: Mlflow | None = None
    """Where each run's settings, figures and report are copied to."""

    _file: str | None = PrivateAttr(None)

    @property
    def file(self) -> str | None:
        """Where it was read from."""
        return self._file

    def read_from(self, file: str | None) -> Self:
        self._file = file
        return self

    @property
    def notifiers(self) -> dict[str, list[Outcome]]:
        """What each notifier is told of, by its variable. One that is listed twice still gets one message."""
        outcomes: dict[str, set[Outcome]] = {}
        for entry in self.notify:
            outcomes.setdefault(entry.url_env, set()).update(entry.when)
        return {variable: sorted(each) for variable, each in outcomes.items()}

    @property
    def parent_pool(self) -> str | None:
        return next((name for name, pool in self.pools.items() if not pool.labels), None)

    def endpoint(self, name: str) -> Endpoint:
        if name not in self.endpoints:
            hint = suggestion(name, self.endpoints) if self.endpoints else "Add it to a file given as --site."
            raise InputError(f"The site has no endpoint called '{name}'. {hint}")
        return self.endpoints[name]

    def access(self, trusted: list[str] | None = None) -> Access:
        return Access(sources=self.allow.sources, code=self.allow.code, trusted=trusted, site_file=self.file)

    @model_validator(mode="after")
    def _check_pools(self) -> Self:
        if reserved := next((name for name in self.pools if name.lower().startswith("prefect")), None):
            raise ValueError(f"pools: Prefect keeps names that begin with 'prefect' for itself. Rename '{reserved}'.")
        if self.deployments and self.pools and self.parent_pool is None:
            raise ValueError("pools: one pool must have no labels, to run the parent flows.")
        return self


def load_site(path: str | os.PathLike[str] | None = None) -> Site:
    """The file at `path`, else TUNELATHE_SITE. With neither, everything runs on this machine."""
    location = path or os.environ.get("TUNELATHE_SITE")
    if not location:
        return Site()
    file = Path(location).expanduser()
    return validate(Site, read_yaml(file), str(file), file.absolute().parent).read_from(str(file.absolute()))


def place(site: Site, labels: Iterable[str], what: str, *, gpu: str | None = None) -> Place:
    """Choose the pool that has every label and the fewest others, which keeps special machines free.

    A step that needs no label stays in the parent flow, and so does every step of a site without pools.
    """
    needed = set(labels)
    if not (needed and site.pools):
        return Place(machine=this_machine(site.tools))
    fitting = [name for name, pool in site.pools.items() if needed <= set(pool.labels) and gpu in (None, pool.gpu)]
    if not fitting:
        same_gpu = f" and the {gpu} that builds it" if gpu else ""
        raise InputError(
            f"{what} needs a pool with the labels {', '.join(sorted(needed))}{same_gpu}, and the site has none. "
            f"Change the labels, or add such a pool. {describe_pools(site)}"
        )
    name = min(fitting, key=lambda name: len(site.pools[name].labels))
    return Place(pool=name, machine=site.pools[name].machine, labels=site.pools[name].labels)


def training_labels(site: Site) -> list[str]:
    """What torch's pool must have unless a recipe says: a GPU, if any pool has one."""
    return ["gpu"] if any("gpu" in pool.labels for pool in site.pools.values()) else []


def describe_pools(site: Site) -> str:
    pools = (f"{name} ({', '.join(pool.labels) or 'no labels'})" for name, pool in site.pools.items())
    return f"Its pools are: {'; '.join(pools)}."
