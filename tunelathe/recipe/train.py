"""The recipe's `train` block."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, TypeAdapter, WrapValidator, model_validator

from tunelathe.recipe.base import Count, Integer, Labels, Number, Settings, as_list
from tunelathe.recipe.benchmark import Metric

Objective = Literal["pt", "sft", "rm", "kto", "dpo", "grpo", "classify"]

# With LoRA, and with every weight trained.
_USUAL_RATES = {"pt": (2e-4, 1e-5), "sft": (2e-4, 1e-5), "rm": (1e-4, 1e-5), "kto": (2e-5, 1e-6), "dpo": (2e-5, 1e-6)}
_USUAL_RATES["grpo"] = (1e-4, 2e-6)
_DEFAULTS: dict[str, dict[str, Any]] = {
    "classify": {"method": "auto", "batch_size": 32, "warmup": 0.1},
    "grpo": {"beta": 0},
}
"""Where an objective's differ from the fields' own."""
_ENCODER_RATE, _ENCODER_WIDTH = 2e-4, 384  # MiniLM's best. A wider encoder takes less, by the square of its width.
# tinker-cookbook's rule for Llama models, at its alpha. Nothing narrower than SmolLM2-135M has been tried.
_RULE_RATE, _RULE_WIDTH, _RULE_EXPONENT, _RULE_ALPHA, _NARROWEST = 5e-4, 2000, 0.781, 32, 576
_NARROW_GAIN = 2  # SmolLM2-135M and -360M learn best near twice that rule's rate
_GRPO_SHARE = 0.5  # of sft's rate, since its gradient is noisier
_FAR_FROM_USUAL = 30
_FEW_STEPS, _MANY_STEPS, _MANY_EPOCHS = 5, 1_000_000, 200
_COUNT = TypeAdapter[int | None](Count | None)


def _count_or_share(value: Any, _: object) -> Any:
    """Choosing here keeps the names of the two types out of the path that an error gives."""
    return value if isinstance(value, float) and 0 < value < 1 else _COUNT.validate_python(value)


class Lora(Settings):
    rank: Count = 8
    alpha: Number = Field(16.0, gt=0)
    """The update is scaled by alpha / rank."""
    targets: list[str] | None = Field(None, min_length=1)
    """Names of the layers to adapt. The default is every linear layer but the output layer and the MLPs of a
    mixture of experts."""


class Train(Settings):
    placement = frozenset({"labels", "checkpoint_steps", "nodes", "processes", "sharding"})
    added = {"dtype": "auto", "rewards": [], "group_size": 8, "max_new_tokens": 128}

    objective: Objective = "sft"
    """Pre-training, supervised fine-tuning, a reward model, KTO, DPO, [GRPO](rewards.md) or a
    [classifier](classifiers.md). An encoder's default is `classify`."""
    method: Literal["lora", "qlora", "full", "frozen", "auto"] = "lora"
    """`qlora` trains LoRA on 4-bit weights, and needs the extra of that name. A classifier takes `full`, `frozen` or
    its default, `auto`, which lets the validation rows choose between those."""
    lora: Lora = Lora()
    added_tokens: list[Annotated[str, Field(min_length=1)]] = []
    """Strings to add to the vocabulary as tokens of their own, whose embeddings are trained."""
    epochs: Count | None = None
    """The default is 1, or for sft, grpo and classify [as many as the rows need](training.md#how-long-it-trains)."""
    max_steps: Annotated[int | float | None, WrapValidator(_count_or_share)] = None
    """Stop after this many optimizer steps, if the epochs have not ended sooner. Below 1 it is a share of them."""
    batch_size: Count = 8
    """Examples per optimizer step, however many devices share them. A classifier's default is 32."""
    learning_rate: Annotated[Number, Field(gt=0)] | None = None
    """The default follows the objective and method, and for sft, pt and grpo with LoRA the model's width and alpha."""
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    """How the learning rate falls after the warm-up."""
    warmup: Number = Field(0.0, ge=0)
    """A number of steps, or below 1 a share of them. A classifier's default is 0.1."""
    weight_decay: Number = Field(0.0, ge=0)
    max_grad_norm: Annotated[Number, Field(gt=0)] | None = 1.0
    """Where the gradient is clipped; null for no clipping."""
    beta: Number = Field(0.1, ge=0)
    """For dpo, kto and grpo: how strongly the model is held to where it started. The default for grpo is 0."""
    rewards: Annotated[list[Metric], BeforeValidator(as_list)] = []
    """For grpo: metrics, as in `benchmark.metrics`. A reply's reward is the mean of those that are not None."""
    group_size: Integer = Field(8, ge=2, le=1024)
    """For grpo: how many replies are sampled for each prompt."""
    max_new_tokens: Integer = Field(128, ge=1, le=2**20)
    """For grpo: where a reply is cut off."""
    desirable_weight: Number = Field(1.0, gt=0)
    undesirable_weight: Number = Field(1.0, gt=0)
    """For kto, to balance the two classes."""
    eval_steps: Count | None = None
    """Measure the loss on rows that are not trained on this often, and at the end. `early_stopping` and `keep_best`
    default it to an epoch."""
    early_stopping: Count | None = None
    """Stop after this many measurements in a row without a new lowest loss on the validation rows."""
    keep_best: bool = False
    """End with the weights that had the lowest loss on the validation rows, not the last."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type to compute in. `auto` is bfloat16 [where the hardware has it](training.md#the-type-it-computes-in)."""
    seed: Integer = Field(0, ge=0, lt=2**32)
    checkpoint_steps: Count | None = None
    """The default is a checkpoint every five minutes."""
    nodes: Count = 1
    """How many machines of its pool train together."""
    processes: Count | None = None
    """On each machine. The default is one for each visible GPU, or else 1."""
    sharding: Literal["auto", "ddp", "fsdp"] = "auto"
    """How several processes share the model. `auto` shards it (FSDP2) only when it does not fit one GPU."""
    labels: Labels | None = None
    """What its pool must have. The default is `gpu` when the site has such a pool."""

    @classmethod
    def expand(cls, value: Any) -> Any:
        return _DEFAULTS.get(str(value.get("objective")), {}) | value if isinstance(value, dict) else value

    def with_objective(self, objective: Objective) -> Self:
        """What was written, with the defaults of that objective for the rest."""
        return self.model_validate(self.model_dump(exclude_unset=True) | {"objective": objective})

    def for_an_encoder(self) -> Self:
        return self if "objective" in self.model_fields_set else self.with_objective("classify")

    @property
    def rows_objective(self) -> Objective:
        """The objective that its rows are read for. A classifier reads the same ones as sft."""
        return "sft" if self.objective == "classify" else self.objective

    @property
    def peak_learning_rate(self) -> float:
        return self.learning_rate or self._usual_rate(None)

    def _usual_rate(self, width: int | None) -> float:
        if self.objective == "classify":
            return float(f"{_ENCODER_RATE * min(1, _ENCODER_WIDTH / (width or _ENCODER_WIDTH)) ** 2:.2g}")
        if not width or self.method == "full" or self.objective not in ("pt", "sft", "grpo"):
            return _USUAL_RATES[self.objective][self.method == "full"]
        narrowness = _RULE_WIDTH / max(width, _NARROWEST)
        by_width = narrowness**_RULE_EXPONENT * min(max(narrowness, 1), _NARROW_GAIN)
        by_width *= _GRPO_SHARE if self.objective == "grpo" else 1
        return float(f"{_RULE_RATE * by_width * math.sqrt(_RULE_ALPHA / self.lora.alpha):.2g}")

    def resolved(self, width: int | None = None) -> Self:
        """These settings with the defaults written out that do not follow the rows, as keys and records need them.

        Without the model's width, the rate is one that suits any.
        """
        rate = self.learning_rate or self._usual_rate(width)
        return self.model_copy(update={"learning_rate": rate, "epochs": self._fixed_epochs})

    @property
    def _fixed_epochs(self) -> int | None:
        follows_rows = self.objective in ("classify", "grpo") or (
            self.objective == "sft" and not isinstance(self.max_steps, int)
        )
        return self.epochs or (None if follows_rows else 1)

    def epochs_for(self, rows: int, labels: int = 0, *, are_tags: bool = False) -> int:
        """Its epochs, or else enough for so many rows. `labels` counts the different answers, if they are labels."""
        if self._fixed_epochs:
            return self._fixed_epochs
        per_epoch = self.steps_per_epoch(max(1, rows))

        def to_reach(steps: int, most: int) -> int:
            return min(math.ceil(steps / per_epoch), most)

        if self.objective == "classify":
            return max(to_reach(1000, most=12 if are_tags else 6), to_reach(60, most=20))
        if self.objective == "grpo":  # a prompt that comes again gets new replies
            return to_reach(self.max_steps if isinstance(self.max_steps, int) else 20, most=_MANY_STEPS)
        epochs = to_reach(max(60, 7 * labels), most=10 if labels else 3)
        return max(epochs, 3) if self.chooses else epochs

    def steps_per_epoch(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def total_steps(self, rows: int) -> int:
        steps, most = self.epochs_for(rows) * self.steps_per_epoch(rows), self.max_steps or math.inf
        return int(min(steps, math.ceil(round(most * steps, 6)) if most < 1 else most))

    def warnings_for(self, rows: int, width: int | None = None, *, at_least: bool = False) -> list[str]:
        """A notice if the rate or the number of steps is far outside reason for that many rows, or more."""
        notices, usual = [], self._usual_rate(width)
        if not 1 / _FAR_FROM_USUAL <= (ratio := (self.learning_rate or usual) / usual) <= _FAR_FROM_USUAL:
            risk = "diverge" if ratio > 1 else "learn next to nothing"
            notices.append(
                f"train.learning_rate is {self.learning_rate:g}, and {usual:g} is usual for "
                f"{self.objective} with the method {self.method}. Training may {risk}."
            )
        per_epoch, steps = self.steps_per_epoch(max(1, rows)), self.total_steps(max(1, rows))
        if steps > _MANY_STEPS or (steps / per_epoch > _MANY_EPOCHS and not (at_least and self.max_steps)):
            notices.append(
                f"Training takes {'at least ' * at_least}{steps:,} steps, which is {steps // per_epoch:,} passes over "
                "the rows. Check train.epochs and train.max_steps."
            )
        elif self.max_steps and self.max_steps > steps and not at_least:
            notices.append(f"train.max_steps is {self.max_steps:,}, but train.epochs ends training at step {steps:,}.")
        elif steps < _FEW_STEPS and self._fixed_epochs and not (self.max_steps or at_least):
            notices.append(
                f"Training ends at step {steps}, too soon to learn much. Raise train.epochs, or lower train.batch_size."
            )
        return notices

    @property
    def evaluates(self) -> bool:
        return bool(self.eval_steps) or self.chooses

    @property
    def chooses(self) -> bool:
        """Whether validation rows have a say in the weights that it ends with."""
        return bool(self.early_stopping or self.keep_best) or self.objective == "classify"

    def unused_keys(self) -> list[str]:
        """A notice for each key that is off its default, but that this objective or method never reads."""
        is_read = {
            "lora": self.method in ("lora", "qlora"),
            **dict.fromkeys(("eval_steps", "early_stopping", "keep_best"), self.objective != "classify"),
            "beta": self.objective in ("dpo", "kto", "grpo"),
            **dict.fromkeys(("rewards", "group_size", "max_new_tokens"), self.objective == "grpo"),
            "desirable_weight": self.objective == "kto",
            "undesirable_weight": self.objective == "kto",
        }
        changed = self.model_dump(exclude_defaults=True)
        setup = f"{self.objective} with the method {self.method}"
        return [
            f"train.{key} has no effect on {setup}." for key, read in is_read.items() if key in changed and not read
        ]

    @model_validator(mode="after")
    def _check_sharding(self) -> Self:
        if self.method == "qlora" and self.sharding == "fsdp":
            raise ValueError("4-bit weights cannot be sharded. Use `method: lora`, or leave `sharding` out.")
        return self

    @model_validator(mode="after")
    def _check_beta(self) -> Self:
        if self.objective in ("dpo", "kto") and not self.beta:
            raise ValueError(f"`beta` must be above 0 for {self.objective}.")
        return self
