"""What a server with a fallback must know of a version: which requests are its own, and when it is wrong."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from tunelathe.data.tags import respelt, tags_in
from tunelathe.data.tokens import Case
from tunelathe.data.traffic import task_of
from tunelathe.data.turns import read_tools
from tunelathe.errors import InputError, describe
from tunelathe.inference.conversation import TURNS
from tunelathe.inference.endpoint import answer_in
from tunelathe.inference.teacher import TaughtSpelling
from tunelathe.metrics.built_in import METRICS, Answer, answers_of
from tunelathe.metrics.own import load_own_metrics, own_score
from tunelathe.metrics.prediction import Prediction
from tunelathe.pipeline.pins import Pins
from tunelathe.pipeline.records import RunRecord, made_by
from tunelathe.recipe.benchmark import JUDGE
from tunelathe.registry.origin import origin_of
from tunelathe.registry.reference import Checkout
from tunelathe.serve.bodies import Json
from tunelathe.serve.served import LoadedVersion, name_of
from tunelathe.store.store import Store

logger = logging.getLogger(__name__)

FREE_TEXT = {"type": "text"}

_Score = Callable[[Answer, Answer, Json], float | None]


@dataclass(frozen=True)
class Asked:
    """A chat request as the caller sent it, in the spelling that training reads."""

    messages: list[Json]
    tools: list[Json] | None
    task: str

    @classmethod
    def of(cls, body: Json) -> "Asked":
        """Raises RowError if it is more than text."""
        messages = TURNS.read(body.get("messages"), "messages")
        tools = None if body.get("tool_choice") == "none" else read_tools(body.get("tools"))
        shape = body.get("response_format")
        return cls(messages, tools, task_of(messages, tools, None if shape == FREE_TEXT else shape))

    @property
    def systems(self) -> list[str]:
        return [turn["content"] for turn in self.messages if turn["role"] == "system"]


class Briefing:
    def __init__(self, store: Store, checkout: Checkout) -> None:
        self._defaults = checkout.defaults
        self._system_prompts = checkout.system_prompts
        self.teachers_system = checkout.defaults.system
        """What the fallback is told where the caller says nothing. A teacher with none had the student's."""
        self._as_taught = TaughtSpelling([])
        self._score: _Score | None = _built_in("exact_match")
        version = checkout.resolved.version
        origin = origin_of(store, version)
        if origin is None:
            return
        self.teachers_system = origin.teachers_system or self.teachers_system
        self._as_taught = TaughtSpelling(origin.teachers_answers)
        try:
            self._score = _score_of(origin.gate_metric, made_by(store, version))
        except InputError as error:
            self._score = None
            logger.warning(
                "No audit can judge %s, so drift goes unseen. %s", name_of(checkout.resolved), describe(error)
            )

    @property
    def can_judge(self) -> bool:
        return self._score is not None

    def is_own(self, asked: Asked) -> bool:
        """Whether a request is of the task that the version was trained and certified for."""
        defaults = self._defaults
        if defaults.traffic:
            return asked.task == defaults.traffic.task
        has_its_tools = asked.tools in (None, defaults.tools) or "lists of tools" in defaults.several
        is_known = self._system_prompts is None or self._system_prompts.settle(asked.systems)[0]
        return has_its_tools and (is_known or self.has_teachers_system(asked))

    def has_teachers_system(self, asked: Asked) -> bool:
        return [text.strip() for text in asked.systems] == [(self.teachers_system or "").strip()]

    def disagrees(self, served: LoadedVersion, request: Json, guess: Json, reply: Json) -> bool | None:
        """Whether the gate's metric gives the small model's message less than 1 against the fallback's."""
        tools = request.get("tools")
        ours, theirs = answer_in(guess, tools), self._as_taught(answer_in(reply, tools))
        if self._score is None or theirs.refusal:
            return None
        case = Case(0, "", [], [], theirs.reply.content, request["messages"], tools, theirs.reply.calls)
        made, wanted = answers_of(case, ours.reply, served.parser)
        if served.labels and tags_in(made.text) is not None:
            made, wanted = (Answer(respelt(each.text.strip())) for each in (made, wanted))
        return Prediction(scores={"gate": self._score(made, wanted, request)}).is_wrong("gate")


def _built_in(metric: str) -> _Score:
    return lambda made, wanted, _: METRICS[metric](made, wanted)


def _score_of(metric: str, record: RunRecord | None) -> _Score:
    if metric in METRICS:
        return _built_in(metric)
    if metric == JUDGE:
        raise InputError("The gate's metric is a judge, which the server does not ask.")
    if record is None:
        raise InputError(f"The gate's metric is your own {metric}, whose code no export holds.")
    own = load_own_metrics(Pins.model_validate(record.pins).metrics.only(metric).quality)[metric]
    return lambda made, wanted, request: own_score(metric, own, made.text, wanted.text, request, "an audited request")
