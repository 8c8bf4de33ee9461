"""The steps that fetch and tokenize data."""

from typing import Any

from tunelathe.recipe.base import Settings
from tunelathe.recipe.benchmark import Metric
from tunelathe.recipe.data import Data
from tunelathe.recipe.train import Objective
from tunelathe.work.base import PinnedFiles, Work


class PinnedSource(Settings):
    """What fetching must know of one source, besides its files."""

    placement = frozenset({"source"})

    source: str
    """As the recipe has it, for the site's rules to judge."""
    repository: str | None = None
    """Of a Hugging Face data set, whose files are chosen when it is fetched."""
    commit: str | None = None
    rows: str | None = None
    """The SHA-256 of the rows that a Python file yielded."""
    options: dict[str, Any] = {}
    """The keys of the source that decide what is fetched."""
    entry: dict[str, Any] = {}
    """The keys that a dataset_info.json gives the source."""


class FetchData(Work):
    stage = "fetch"
    function = "tunelathe.data.fetch:fetch_data"
    version = 3

    files: PinnedFiles
    """Named SPLIT/SOURCE_NUMBER/FILE."""
    sources: dict[str, PinnedSource] = {}
    """Named SPLIT/SOURCE_NUMBER."""


class Tokenize(Work):
    stage = "tokenize"
    function = "tunelathe.evaluate.self_check:tokenize_and_check"
    version = 5
    placement = frozenset({"metrics"})

    data: Data
    objective: Objective
    chat_template: str | None
    added_tokens: list[str] = []
    metrics: list[Metric] = []
    """Those that must give the held-out answers full marks. They can fail the step, but never change its result."""
