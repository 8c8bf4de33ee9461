"""The steps that fetch, train and merge a model."""

from tunelathe.recipe.base import Settings
from tunelathe.recipe.train import Objective, Train
from tunelathe.work.base import PinnedFiles, Work


class HubCommit(Settings):
    repository: str
    commit: str
    files: list[str]


class FetchModel(Work):
    stage = "fetch"
    function = "tunelathe.models.fetch:fetch_model"

    placement = frozenset({"registered"})

    hub: HubCommit | None = None
    files: PinnedFiles = {}
    stored: str | None = None
    """The digest of a folder that is already in the store, which the step is given as `model`."""
    registered: str | None = None
    """What that is in the registry, as NAME@NUMBER."""


class Finetune(Work):
    stage = "finetune"
    function = "tunelathe.train.finetune:finetune"

    train: Train


class Merge(Work):
    stage = "convert"
    function = "tunelathe.models.merge:merge"


class Likelihood(Work):
    stage = "benchmark"
    function = "tunelathe.train.likelihood:measure_likelihood"
    version = 3

    objective: Objective
