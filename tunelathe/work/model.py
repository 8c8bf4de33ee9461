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

    hub: HubCommit | None = None
    files: PinnedFiles = {}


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

    objective: Objective
