"""The recipe as a whole, and its `model` block."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import PrivateAttr, TypeAdapter, ValidationInfo, WrapValidator, model_validator

from tunelathe.errors import InputError, suggestion
from tunelathe.files import canonical_json
from tunelathe.recipe.base import Labels, ModelSource, Name, Settings, as_list, validate
from tunelathe.recipe.benchmark import Benchmark
from tunelathe.recipe.data import Data, Source
from tunelathe.recipe.defer import Defer
from tunelathe.recipe.engines import AUTO, AnyEngine, Onnx
from tunelathe.recipe.gate import FASTEST, Gate
from tunelathe.recipe.search import MODEL, Search, searched_values, train_value
from tunelathe.recipe.train import Train

UNNAMED = "model"
RECIPE_FILE = "recipe.yaml"
_ENGINES = TypeAdapter(list[AnyEngine])
RESERVED_STEP_NAMES = frozenset({"data", "base", "tokens", "adapter", "model", "tuned", "gate"})


class Model(Settings):
    shorthand = "source"

    source: ModelSource
    """A Hugging Face Hub id, a folder, an s3:// folder, or NAME@ALIAS from the registry."""
    revision: str | None = None
    """A branch, tag or commit on the Hub."""
    chat_template: str | None = None
    """Jinja text to use instead of the model's own template. It ships with the tuned model."""


class ConvertSettings(Settings):
    labels: Labels = []
    """What the pool that merges the tuned weights must have."""


def _auto_or_list(value: Any, _: object) -> Any:
    """Choosing here keeps the names of the two types out of the path that an error gives."""
    if isinstance(value, str) and value != AUTO:
        raise ValueError(f"must be `auto`, or a list such as [{{backend: gguf}}], not {value!r:.60}.")
    return value if value in (None, AUTO) else _ENGINES.validate_python(value)


def _auto_or_values(value: Any, _: object, info: ValidationInfo) -> Any:
    def held(key: str, each: Any) -> Any:
        try:
            return validate(Model, each, MODEL, info.context).model_dump() if key == MODEL else train_value(key, each)
        except InputError as error:
            raise ValueError(str(error)) from None

    if value in (None, AUTO):
        return value
    if not isinstance(value, dict):
        raise ValueError(f"must be `auto`, or keys with lists such as {{train.epochs: [1, 3]}}, not {value!r:.60}.")
    found = {key: [held(key, each) for each in values] for key, values in searched_values(value).items()}
    return {
        key: list({canonical_json(each): each for each in values}.values()) for key, values in found.items()
    } or None


class Recipe(Settings):
    name: Name = UNNAMED
    """What its runs are listed under, and its name in the registry. Only one recipe can promote under the default."""
    model: Model = Model(source=AUTO)
    """The default, `auto`, is [chosen](models.md#when-no-model-is-named) by the answers and the hardware."""
    data: Data
    train: Train = Train()
    search: Annotated[Search | None, WrapValidator(_auto_or_values)] = None
    """Values to try for `model` and for keys of `train`, in every combination. `auto` finds the rate and the number of
    epochs. See [Searching](search.md)."""
    convert: ConvertSettings = ConvertSettings()
    engines: Annotated[list[AnyEngine] | Literal["auto"] | None, WrapValidator(_auto_or_list)] = None
    """`auto` tries those that suit the model and the site. The default is ONNX int8 where that can be built, or for
    a classifier `auto`. [] builds none."""
    benchmark: Benchmark = Benchmark()
    defer: Defer | None = None
    """An error budget. Replies whose confidence is too low to keep it are [marked as deferred](confidence.md)."""
    gate: Gate | None = None
    """Without it, nothing is promoted."""

    _file: str | None = PrivateAttr(None)
    _is_named_after_file: bool = PrivateAttr(False)

    @classmethod
    def expand(cls, value: Any) -> Any:
        """A recipe that searches over models need not name one."""
        if isinstance(value, dict) and MODEL not in value and isinstance(search := value.get("search"), dict):
            return value | {MODEL: as_list(search[MODEL])[0]} if search.get(MODEL) else value
        return value

    @property
    def file(self) -> str | None:
        """Where it was read from, which tells apart recipes that have no name."""
        return self._file

    @property
    def is_named_after_file(self) -> bool:
        return self._is_named_after_file

    @property
    def is_named(self) -> bool:
        """Whether its user gave it its name."""
        return "name" in self.model_fields_set and not self._is_named_after_file

    def read_from(self, path: Path, *, is_named_after_it: bool = False) -> Self:
        self._is_named_after_file = is_named_after_it
        self._file = str((path / RECIPE_FILE if path.is_dir() else path).resolve())
        return self

    @property
    def holds_out(self) -> bool:
        return bool(self.data.eval) or self.data.holdout != 0

    @property
    def data_sources(self) -> list[Source]:
        return self.data.train + self.data.eval + (self.defer.data if self.defer else [])

    @property
    def calibration_data(self) -> Data | None:
        """The data with defer.data in place of the held-out rows, so that those rows are read and checked alike."""
        return self.data.model_copy(update={"eval": self.defer.data}) if self.defer and self.defer.data else None

    @property
    def watches_held_out(self) -> bool:
        """Whether training measures its loss on the held-out rows, as it may if that chooses nothing."""
        return self.train.evaluates and not (self.train.chooses or self.search)

    @property
    def limits_label_drop(self) -> bool:
        return self.gate is not None and self.gate.max_label_drop is not None

    @property
    def metrics(self) -> list[str]:
        """The metrics that replies are scored by: the rewards, the benchmark's, and the gate's."""
        judged = [self.gate.metric] if self.gate and self.gate.metric else []
        is_default = "metrics" not in self.benchmark.model_fields_set
        measured = [] if self.rewards and is_default else self.benchmark.metrics
        return list(dict.fromkeys([*self.rewards, *measured, *judged]))

    @property
    def rewards(self) -> list[str]:
        return self.train.rewards if self.train.objective == "grpo" else []

    @property
    def reply_limit(self) -> int | None:
        """Where a scored reply is cut off, if that does not follow from the held-out answers."""
        return self.benchmark.max_new_tokens or (self.train.max_new_tokens if self.rewards else None)

    @property
    def listed_engines(self) -> list[AnyEngine]:
        """Those that are named, or the default. `auto` names none."""
        return [Onnx()] if self.engines is None else [] if isinstance(self.engines, str) else self.engines

    @property
    def promotes_fastest(self) -> bool:
        titles, asked = [engine.title for engine in self.listed_engines], self.gate and self.gate.engine
        return (asked == FASTEST and asked not in titles) if asked else self.engines == AUTO or len(titles) > 1

    @model_validator(mode="after")
    def _check_training(self) -> Self:
        if self.train.rows_objective != "sft" and self.data.teachers:
            raise ValueError(f"data: a `teacher` gives answers for sft, and train.objective is {self.train.objective}.")
        if self.train.objective == "grpo" and not self.rewards:
            raise ValueError("train: grpo learns from `rewards`. Name a metric there, such as `rewards: [valid_json]`.")
        if self.defer and self.train.rows_objective != "sft":
            raise ValueError(f"defer: it is for sft or classify, and train.objective is {self.train.objective}.")
        if self.watches_held_out and not self.holds_out:
            raise ValueError("train: `eval_steps` takes held-out rows. Set data.eval, or raise data.holdout above 0.")
        return self

    @model_validator(mode="after")
    def _check_engine_names(self) -> Self:
        titles = [engine.title for engine in self.listed_engines]
        for title in titles:
            if title in RESERVED_STEP_NAMES:
                raise ValueError(f"engines: '{title}' is the name of a step. Give the engine another `name`.")
            if titles.count(title) > 1:
                raise ValueError(f"engines: two are called '{title}'. Give one a `name` of its own.")
        return self

    @model_validator(mode="after")
    def _check_gate(self) -> Self:
        if self.gate and (problem := self._gate_problem(self.gate)):
            raise ValueError(f"gate: {problem}")
        return self

    def _gate_problem(self, gate: Gate) -> str | None:
        titles = [engine.title for engine in self.listed_engines]
        loads, times = self.benchmark.concurrency, gate.max_latency_ms or gate.min_tokens_per_s
        if not self.holds_out:
            return "it needs held-out rows to judge by. Set data.eval, or raise data.holdout above 0."
        if self.train.objective == "pt":
            return "pre-training text has no answers to score. Remove `gate`, and use `tunelathe promote`."
        if gate.min_coverage is not None and not self.defer:
            return "`min_coverage` is the share of rows that is not deferred. Set defer.max_error, or remove it."
        has_engine = bool(titles) or self.engines == AUTO
        if gate.engine and gate.engine not in (known := (*titles, "model", *([FASTEST] if has_engine else []))):
            return f"there is no engine '{gate.engine}'. {suggestion(gate.engine, known)}"
        if self.promotes_fastest and not loads:
            return (
                "choosing the fastest engine takes timings. Add a load to benchmark.concurrency, or name gate.engine."
            )
        if (times or gate.max_quantization_loss is not None) and (not has_engine or gate.engine == "model"):
            return "its rules on speed and quantization are for an engine. Add one, or remove those rules."
        if times and (not loads or gate.concurrency not in (None, *loads)):
            return "its rules on speed need a load that is measured. Add one to benchmark.concurrency."
        return None
