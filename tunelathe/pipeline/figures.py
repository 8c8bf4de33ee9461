"""What steps have measured, as the types that a run's result is made of. Their fields are the keys of `--json`."""

from typing import Any

from pydantic import BaseModel, Field, SerializerFunctionWrapHandler, model_serializer

from tunelathe.work.certificate import Certificate


class Figures(BaseModel, defer_build=True):
    """Figures whose JSON has only the keys that were given, so that what was not measured is absent."""

    @model_serializer(mode="wrap")
    def _only_given(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if name in self.model_fields_set}


class Percentiles(Figures):
    p50: float | None = None
    p90: float | None = None
    p99: float | None = None


class LoadFigures(Figures):
    """The speed with so many requests at once."""

    concurrency: int
    batching: str = "none"
    requests: int | None = None
    output_tokens_per_s: float
    requests_per_s: float | None = None
    latency_ms: Percentiles = Percentiles()
    ttft_ms: Percentiles = Percentiles()
    tpot_ms: Percentiles = Percentiles()
    speedup: float | None = None
    """Over the tuned model in torch, where both had the same hardware."""


class Replay(Figures):
    """The speed on held-out requests, one at a time."""

    requests: int
    latency_ms: Percentiles
    requests_per_s: float


class Agreement(Figures):
    """How closely an engine follows the tuned model."""

    top1: float
    kl: float | None = None
    token_ids_match: bool = True


class ClassFigures(Figures):
    """The figures of one label, tag or field."""

    rows: int
    precision: float | None
    recall: float
    f1: float
    threshold: float | None = None
    """The probability above which a classifier gives this tag."""


class Confusion(Figures):
    answer: str
    reply: str
    rows: int


class Scores(Figures):
    """How good a model's replies are on some held-out rows."""

    source: int | None = None
    """The place of those rows' source in the recipe, if they are not all of them."""
    quality: dict[str, float | None] | None = None
    intervals: dict[str, list[float] | None] = {}
    stopped: float | None = None
    rows: int = 0
    labels: dict[str, ClassFigures] | None = None
    macro_f1: float | None = None
    confusions: list[Confusion] | None = None
    no_label_rows: int | None = None
    fields: dict[str, ClassFigures] | None = None
    loss: float | None = None

    @property
    def has_tags(self) -> bool:
        """Tags have figures under `labels` too, but no confusions."""
        return bool(self.labels) and self.confusions is None

    def score(self, metric: str) -> float | None:
        return (self.quality or {}).get(metric)


class Deferral(Figures):
    """A certified threshold. The figures from `rows` on are of the held-out rows."""

    max_error: float
    threshold: float | None
    calibration_rows: int
    rows: int = 0
    coverage: float | None = None
    error: float | None = None
    """The share of all rows that is answered and wrong."""
    error_if_answered: float | None = None
    accuracy: float | None = None
    mean_confidence: float | None = None
    calibration_error: float | None = None
    auroc: float | None = None
    curve: list[tuple[float, float]] = []
    """Coverage and error, as the threshold falls."""


class ModelResult(Scores):
    """All that is known of a teacher, the base model, the tuned model or an engine."""

    name: str = ""
    bytes: int | None = None
    path: str | None = None
    """Where an engine is on this machine."""
    sources: list[Scores] = []
    judge: dict[str, str | int] | None = None
    fidelity: Agreement | None = None
    defer: Deferral | None = None
    certificate: Certificate | None = Field(default=None, exclude=True)
    """None where no step has fitted one."""
    speed: list[LoadFigures] = []
    replay: Replay | None = None
    hardware: str | None = None
    load_seconds: float | None = None
    prompt_tokens: float | None = None
    output_tokens: int | None = None

    @property
    def has_figures(self) -> bool:
        return bool(self.quality or self.speed or self.rows) or self.loss is not None

    @property
    def request_ms(self) -> float | None:
        """The median time of a held-out request."""
        return self.replay.latency_ms.p50 if self.replay else None


class HeldOutLoss(Figures):
    step: int
    loss: float


class Rewarded(Figures):
    """What came of one step's sampled replies."""

    reward: float | None
    length: float
    """In tokens."""
    cut_off: float
    unscored: float
    """The share of replies to which no metric applied."""
    groups: int
    skipped: int
    """The groups whose rewards were all equal."""


class RewardedReply(Figures):
    reply: str
    reward: float | None


class Sample(Figures):
    """The best and the worst reply of one group."""

    step: int
    question: str
    best: RewardedReply
    worst: RewardedReply


class Training(Figures):
    rewards: list[Rewarded] = []
    losses: list[float] = []
    evaluations: list[HeldOutLoss] = []
    kept_step: int | None = None
    """The step whose weights were kept, where the validation loss chose them."""
    tokens: int = 0
    computed_tokens: int = 0
    train_seconds: float = 0


class TaughtRows(Figures):
    """How many rows have a teacher's answer."""

    train_rows: int
    eval_rows: int
    eval_rows_lost: int = 0
    """Held-out prompts to which it gave no usable answer."""
    teachers: list[str] = []


class ScoreChange(Figures):
    """One metric of two models, on the rows that both have a score for."""

    before: float | None
    after: float | None
    interval: list[float] | None
    rows: int
