"""What a kind of model provides. Importing a kind loads nothing heavy."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunelathe.backends.protocol import Checked, ModelFacts, backend_of
from tunelathe.models.skeleton.model import Skeleton
from tunelathe.models.source import ModelFiles
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Objective, Train
from tunelathe.site.machine import Place
from tunelathe.work.base import Context, Inputs, Result, Work
from tunelathe.work.kinds import Finetune, Toolchain
from tunelathe.work.step import Output, Role, Step, StepId, Subject

if TYPE_CHECKING:
    import torch

    from tunelathe.train.estimate import Footprint

ScoreReplies = Callable[[Step], list[Step]]
"""Gives a step that writes replies, and the steps that score them."""


@dataclass(frozen=True)
class ModelToScore:
    """A model or an engine, with the held-out rows: what a step reads of them, and where it runs."""

    subject: Subject
    reads: dict[str, Output]
    place: Place
    engine: AnyEngine | None = None
    toolchain: Toolchain | None = None
    given: dict[str, str] = field(default_factory=dict)
    """The folders of a version in the registry."""
    retokenize: bool = False
    """Whether the rows were tokenized for another tokenizer than its own."""
    constraint: Output | str | None = None
    """What its replies keep to, as a step's output or as a digest."""

    def step(self, role: Role, work: Work) -> Step:
        """A version's steps are optional, since it may no longer load."""
        variant = ("engine" if self.engine else "weights") if self.given else ""
        step_id = StepId(self.subject, role, variant)
        constraint = self.constraint if role == "replies" else None
        reads = self.reads | ({"constraint": constraint} if isinstance(constraint, Output) else {})
        given = self.given | ({"constraint": constraint} if isinstance(constraint, str) else {})
        return Step(step_id, work, reads, self.place, given=given, optional=bool(self.given))


class ModelKind(ABC):
    name: ClassVar[str]
    judged_role: ClassVar[Role]
    """The role of the step whose predictions the gate compares."""
    accuracy_metric: ClassVar[str]
    """What the share of held-out pairs that it ranks rightly is called."""
    has_engines: ClassVar[bool]
    has_template: ClassVar[bool] = True
    """Whether a chat template renders its rows, and so could change an answer on the way."""
    has_embeddings: ClassVar[bool] = False
    """Whether its base model gives each text one, by which its rows can be reviewed."""
    refits: ClassVar[bool] = False
    """Whether its training may learn the validation rows too, once they have made their choices."""
    memorizes: ClassVar[bool] = False
    """Whether its loss goes on falling well after it has stopped getting better."""
    cpu_engines: ClassVar[tuple[AnyEngine, ...]] = ()
    gpu_engines: ClassVar[tuple[AnyEngine, ...]] = ()
    """What `engines: auto` tries. Each has an engine that loses next to nothing, in case the fastest loses too much."""
    refusal: ClassVar[str | None] = None
    """Why it cannot be asked for a reply, if it cannot."""

    @abstractmethod
    def is_trained_by(self, objective: str) -> bool: ...

    @abstractmethod
    def has_config(self, config: Mapping[str, Any]) -> bool: ...

    @abstractmethod
    def check(self, recipe: Recipe) -> list[str]:
        """The recipe's engines and rules that do not fit this kind."""

    def with_defaults(self, recipe: Recipe) -> Recipe:
        """The recipe, with whatever this kind fills in otherwise than the others."""
        return recipe

    def check_model(self, config: Mapping[str, Any], files: ModelFiles) -> list[str]:
        """Why a base model cannot become one of this kind."""
        return []

    def check_training(self, train: Train) -> list[str]:
        """The settings of one training that do not fit this kind."""
        if train.method in ("frozen", "auto"):
            return [f"train.method: `{train.method}` is for a classifier. Use lora, qlora or full."]
        return []

    def check_engine(self, engine: AnyEngine, model: ModelFacts, place: Place) -> Checked[AnyEngine]:
        return backend_of(engine).check(engine, model, place)

    def footprint(
        self, config: dict[str, Any], skeleton: Skeleton | None, train: Train, longest: int, problems: list[str]
    ) -> "Footprint":
        """Size up its training, and add to `problems` why it would fail."""
        from tunelathe.train.estimate import footprint_of

        return footprint_of(config, skeleton, train, longest, problems)

    def train(self, work: Finetune, inputs: Inputs, context: Context) -> Result:
        from tunelathe.train.finetune import finetune

        return finetune(work, inputs, context)

    @abstractmethod
    def metrics(self, recipe: Recipe) -> list[str]:
        """The metrics that replies are scored by."""

    @abstractmethod
    def gate_metric(self, recipe: Recipe) -> str: ...

    @abstractmethod
    def writes_replies(self, objective: str) -> bool:
        """Whether a model trained so is scored by the replies that it writes."""

    @abstractmethod
    def scoring(self, recipe: Recipe, model: ModelToScore, score: ScoreReplies) -> list[Step]:
        """The steps that score a model, an engine or an incumbent. There are none for one that cannot be scored."""

    @abstractmethod
    def merge(self, inputs: Inputs, context: Context) -> Result:
        """Turn what training left into a Hugging Face folder."""

    @abstractmethod
    def load(self, folder: Path) -> "torch.nn.Module": ...

    def likelihood(self, objective: Objective, inputs: Inputs, context: Context) -> Result:
        """Score the given answers of the rows in `eval`."""
        from tunelathe.train.likelihood import score_sequences

        return score_sequences(self.load, objective, self.accuracy_metric, inputs, context)  # type: ignore[arg-type]

    def validation_loss(self, measured: Result) -> float | None:
        """The loss that a search chooses by, from what measuring the likelihood gave."""
        loss: float | None = measured.metrics["loss"]
        return loss

    def facts(self, read_tokenizer_file: Callable[[str], bytes]) -> list[tuple[str, str]] | None:
        """How it is asked, as labelled lines for the card and the report. None where its defaults say that."""
        return None

    def usage(self, *, has_defaults: bool) -> str:
        """What an export's card says after the table of how it is asked."""
        if has_defaults:
            return "The chat template beside this card fills these in where a request gives none."
        return "The chat template beside this card cannot hold these, so send them with each request."

    def complete_adapter(self, folder: Path) -> None:  # noqa: B027 - most kinds add nothing
        """Put into an exported adapter whatever else training changed."""
