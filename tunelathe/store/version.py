"""A version, as the registry's log and an export's manifest hold it."""

from typing import Any

from pydantic import BaseModel, TypeAdapter

from tunelathe.recipe.data import Columns
from tunelathe.recipe.engines import AnyEngine
from tunelathe.work.certificate import Certificate
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Toolchain


class Origin(BaseModel):
    """What commands need to know of the run that made a version. An export carries it, since it has no run's record.

    It holds settings, and of the rows only the labels that may leave the store.
    """

    metrics: list[str] = []
    """The run's built-in ones."""
    gate_metric: str = "exact_match"
    reply_limit: int | None = None
    """Only if it learned from rewards, whose rows need no answers: where its scored replies were cut off."""
    columns: Columns | None = None
    """How its data's columns were named, if they were."""
    teachers_system: str | None = None
    teachers_answers: list[str] = []
    labels: dict[str, bool] = {}
    """Only in an export. A run's are found by `labels_of`, which may have to read its rows."""


class Version(BaseModel):
    number: int = 0
    run: str | None = None
    """None for one that was imported."""
    source: str | None = None
    """Where that came from."""
    origin: Origin | None = None
    """What an export says of the run that made it. None unless the version came from one."""
    title: str = "model"
    kind: str | None = None
    """The name of its kind of model. Where none was recorded, its config says."""
    engine: dict[str, Any] | None = None
    toolchain: Toolchain | None = None
    folders: dict[str, str]
    """The digests of its `engine`, its merged `model`, its `tokenizer` and its `constraint`, as far as it has them."""
    quality: dict[str, float | None] | None = None
    training: str | None = None
    """The key of the step that trained it, which stands for its base model, its tokens and its settings."""
    defaults: Defaults | None = None
    """How it is to be asked. None where that was not recorded."""

    @property
    def engine_settings(self) -> AnyEngine | None:
        """None for a Hugging Face folder. They are stored as JSON, so that a log opens whatever they hold."""
        return TypeAdapter(AnyEngine).validate_python(self.engine) if self.engine else None

    @property
    def digest(self) -> str:
        """The digest of the engine's folder, or of the model's if there is no engine."""
        return self.folders.get("engine") or self.folders["model"]

    @property
    def identity(self) -> tuple[str, float | None, float | None]:
        """What makes it a version of its own: its files, and the threshold below which it defers."""
        certificate = (self.defaults and self.defaults.certificate) or Certificate()
        return self.digest, certificate.max_error, certificate.threshold
