"""The steps that fetch and tokenize data."""

from tunelathe.recipe.data import Data
from tunelathe.recipe.train import Objective
from tunelathe.work.base import PinnedFiles, Work


class FetchData(Work):
    stage = "fetch"
    function = "tunelathe.data.fetch:fetch_data"

    files: PinnedFiles
    """Named SPLIT/SOURCE_NUMBER/FILE."""


class Tokenize(Work):
    stage = "tokenize"
    function = "tunelathe.data.tokenize:tokenize"

    data: Data
    objective: Objective
    chat_template: str | None
