"""The steps that fetch, train and merge a model."""

from tunelathe.recipe.base import Settings
from tunelathe.recipe.train import Objective, Train
from tunelathe.work.base import PinnedFiles, Work

# With LoRA, and with every weight trained. They describe stored results, so they stay when the defaults change.
_FIRST_DEFAULT_RATES = {
    **dict.fromkeys(("pt", "sft"), (2e-4, 1e-5)),
    **dict.fromkeys(("kto", "dpo"), (2e-5, 1e-6)),
    "rm": (1e-4, 1e-5),
}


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

    def earlier_forms(self) -> list[Work]:
        """Release 0.1 left a default learning rate out of the key."""
        if self.train.learning_rate != _FIRST_DEFAULT_RATES[self.train.objective][self.train.method == "full"]:
            return []
        return [Finetune(train=self.train.model_copy(update={"learning_rate": None}))]


class Merge(Work):
    stage = "convert"
    function = "tunelathe.models.merge:merge"
    version = 2


class Likelihood(Work):
    stage = "benchmark"
    function = "tunelathe.train.likelihood:measure_likelihood"
    version = 3

    objective: Objective
