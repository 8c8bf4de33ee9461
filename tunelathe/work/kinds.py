"""Every kind of step, in the order of a run. Their class names are hashed into keys, so they never change."""

from typing import Any, ClassVar

from tunelathe.recipe.base import Settings
from tunelathe.recipe.data import Columns, Data, DataSources, Source
from tunelathe.recipe.engines import AnyEngine
from tunelathe.recipe.train import Objective, Train
from tunelathe.site.endpoint import Endpoint
from tunelathe.work.base import PinnedFiles, Stage, Work


class PinnedSource(Settings):
    """What fetching must know of one source, besides its files."""

    placement = frozenset({"source"})
    added = {"reading": None}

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
    reading: dict[str, Any] | None = None
    """The keys that say how its rows are read. Fetching needs them only where rows have been forgotten."""


class FetchData(Work):
    stage = "fetch"
    function = "tunelathe.data.fetch:fetch_data"
    handles_text = False
    version = 4

    files: PinnedFiles
    """Named SPLIT/SOURCE_NUMBER/FILE."""
    sources: dict[str, PinnedSource] = {}
    """Named SPLIT/SOURCE_NUMBER."""


class Split(Work):
    stage = "tokenize"
    function = "tunelathe.data.split:split_rows"
    version = 4

    data: DataSources
    objective: Objective | None
    """None to take the one that the first usable row fits."""
    validation: bool = False
    """Whether training rows may be scored too, and so keep their other columns for the metrics."""


class Tokenize(Work):
    stage = "tokenize"
    function = "tunelathe.evaluation.self_check:tokenize_and_check"
    version = 13
    placement = frozenset({"metrics", "limits_label_drop"})
    added = {"reply_limit": None}

    data: Data
    objective: Objective
    chat_template: str | None
    added_tokens: list[str] = []
    metrics: list[str] = []
    """Those that must give the held-out answers full marks. They can fail the step, but never change its result."""
    limits_label_drop: bool = False
    """Whether the gate needs answers that are labels or JSON. It too can only fail the step."""
    validation: bool = False
    """Whether to split rows off the training rows, for a search or a training to choose by."""
    calibration_rows: int = 0
    """The most rows to split off for a threshold."""
    reply_limit: int | None = None
    """The version's cap on a reply, if that does not follow from the answers."""


class ReadRows(Work):
    stage = "tokenize"
    function = "tunelathe.data.questions:read_questions"
    version = 5
    added = {"may_lack_answers": False}

    source: Source
    with_answers: bool
    may_lack_answers: bool = False
    """Whether a row without one is scored too, as a reward can."""
    trained_columns: Columns | None = None
    """Those of the model's own data. They apply if the source names none, and its first row has them."""


class HubCommit(Settings):
    repository: str
    commit: str
    files: list[str]


class FetchModel(Work):
    stage = "fetch"
    function = "tunelathe.models.fetch:fetch_model"
    handles_text = False

    placement = frozenset({"registered"})
    added = {"adapter": None}

    hub: HubCommit | None = None
    files: PinnedFiles = {}
    stored: str | None = None
    """The digest of a folder that is already in the store, which the step is given as `model`."""
    registered: str | None = None
    """What that is in the registry, as NAME@NUMBER."""
    adapter: "FetchModel | None" = None
    """The files of a LoRA adapter to merge into the model, and of any tokenizer that lies with them."""


class Finetune(Work):
    stage = "finetune"
    function = "tunelathe.model_kinds.steps:train"
    handles_text = False
    added = {"refits": False}

    train: Train
    refits: bool = False
    """Whether the validation rows may be trained on, once they have made their choices."""

    def identity(self) -> dict[str, Any]:
        """A classifier's training has a version of its own, so that changing it trains no generator again."""
        return super().identity() | ({"classifier": 3} if self.train.objective == "classify" else {})

    @property
    def nodes(self) -> int:
        return self.train.nodes


class Merge(Work):
    stage = "convert"
    function = "tunelathe.model_kinds.steps:merge"
    handles_text = False
    version = 2


class Likelihood(Work):
    stage = "benchmark"
    function = "tunelathe.model_kinds.steps:measure_likelihood"
    handles_text = False
    version = 4

    objective: Objective


class Toolchain(Settings):
    """What an engine is tied to."""

    version: str
    gpu: str


class EngineWork(Work):
    added = {"toolchain": None}

    toolchain: Toolchain | None = None
    """A machine with another one refuses the step. None for engines that run anywhere."""


class Convert(EngineWork):
    stage = "convert"
    function = "tunelathe.backends.build:convert"
    handles_text = False

    engine: AnyEngine
    """With only those settings that the checkpoint depends on, so that engines which differ in others share it."""

    def identity(self) -> dict[str, Any]:
        """TensorRT-LLM's checkpoints have a version of their own: those of format 1 were calibrated on padding."""
        return super().identity() | ({"calibration": 2} if getattr(self.engine, "runtime", None) == "engine" else {})


class Build(EngineWork):
    stage = "build"
    function = "tunelathe.backends.build:build"
    handles_text = False
    version = 6

    engine: AnyEngine

    def identity(self) -> dict[str, Any]:
        """ONNX's engines have a version of their own, so that changing them builds no other engine again."""
        return super().identity() | ({"onnx": 3} if self.engine.backend == "onnx" else {})


class Teaching(Settings):
    system: str | None
    """Takes the place of each question's system prompt."""
    answers: list[str]
    weights: str | None
    """Stands for a local model in the keys of its stored answers."""


class Asking(EngineWork):
    """Work that asks a model: an endpoint, or else an engine, or else a Hugging Face folder, with torch."""

    stage: ClassVar[Stage] = "benchmark"
    needs_one_model: ClassVar[bool] = False
    """Whether its replies make a score, which must not mix two models that an endpoint has had."""

    engine: AnyEngine | None
    endpoint: Endpoint | None = None
    defaults: dict[str, Any] | None = None
    """The system prompt, tools and template arguments for questions that bring none."""
    max_new_tokens: int | None = None
    """None where the user has set no limit."""
    teaching: Teaching | None = None


class Label(Asking):
    stage = "tokenize"
    function = "tunelathe.evaluation.label:label_prompts"
    version = 3

    split: str
    number: int
    source: Source
    max_left_out: float


class Generate(Asking):
    function = "tunelathe.evaluation.generate:generate_replies"
    version = 4
    needs_one_model = True

    retokenize: bool = False
    """Whether the rows were not tokenized for this model, so that the prompts must be made again."""


class Validate(Work):
    stage = "finetune"
    function = "tunelathe.model_kinds.steps:validate_candidate"

    objective: Objective
    max_new_tokens: int | None


class Predict(Asking):
    function = "tunelathe.evaluation.predict:predict_replies"
    version = 4


class Grade(Asking):
    function = "tunelathe.evaluation.judge:grade_replies"
    version = 2
    needs_one_model = True

    rubric: str


class Quality(Work):
    stage = "benchmark"
    function = "tunelathe.evaluation.quality:score_replies"
    version = 10
    opens = frozenset({"replies", "grades", "columns", "labels", "origins"})

    metrics: list[str]
    files: PinnedFiles = {}
    """The file of each metric that comes from one."""
    plugins: dict[str, str] = {}
    """The version of the package that offers each of the others that is not built in."""


class Rewards(Settings):
    """What scores the replies that a training samples."""

    function: ClassVar[str] = "tunelathe.evaluation.rewards:open_rewards"

    quality: Quality
    judge: Grade | None = None


JUDGES_INPUT = "judge:"


class Reinforce(Finetune):
    """A training on rewards. A judge's folders are its inputs `judge:weights` and so on."""

    handles_text = True

    rewards: Rewards


class Certify(Work):
    stage = "benchmark"
    function = "tunelathe.evaluation.certify:certify"

    max_error: float
    metric: str
    are_split_off: bool
    """Whether the calibration rows came from the training rows."""


class Baseline(Work):
    stage = "benchmark"
    function = "tunelathe.evaluation.baseline:score_baseline"
    version = 2

    data: Data
    quality: Quality

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"scoring": Quality.version}


class Review(Work):
    stage = "benchmark"
    function = "tunelathe.evaluation.review:review_rows"

    data: Data


class Select(Work):
    stage = "finetune"
    function = "tunelathe.evaluation.selection:select_best"

    metric: str | None
    """None where there is only a loss."""
    candidates: list[str]
    """Each has the inputs NAME:loss and NAME:scores, unless it failed. A tie in both goes to the earlier."""


class Fidelity(EngineWork):
    stage = "benchmark"
    function = "tunelathe.evaluation.fidelity:measure_fidelity"
    version = 2

    engine: AnyEngine


class Load(Settings):
    concurrency: list[int]
    prompt_tokens: int | None = None
    output_tokens: int | None = None


class Speed(EngineWork):
    stage = "benchmark"
    function = "tunelathe.evaluation.speed:measure_speed"
    alone = True
    version = 8

    engine: AnyEngine | None
    benchmark: Load
    hardware: str
