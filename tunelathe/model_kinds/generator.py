"""A model that writes text."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tunelathe.model_kinds.base import ModelKind, ModelToScore, ScoreReplies
from tunelathe.model_kinds.reward import PAIR_ACCURACY, WRONG_METRIC
from tunelathe.recipe.benchmark import metric_name
from tunelathe.recipe.engines import AnyEngine, Gguf, Onnx, TensorRtLlm
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Objective
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Generate, Likelihood
from tunelathe.work.step import Step

if TYPE_CHECKING:
    import torch


class Generator(ModelKind):
    name = "generator"
    judged_role = "scores"
    accuracy_metric = "preference_accuracy"
    has_engines = True
    cpu_engines: ClassVar[tuple[AnyEngine, ...]] = (Onnx(quantization="w8a8"), Onnx(), Gguf())
    gpu_engines: ClassVar[tuple[AnyEngine, ...]] = (
        TensorRtLlm(quantization="fp8"),
        TensorRtLlm(quantization="w8a16"),
        TensorRtLlm(),
    )

    def is_trained_by(self, objective: str) -> bool:
        return True

    def has_config(self, config: Mapping[str, Any]) -> bool:
        return True

    def check(self, recipe: Recipe) -> list[str]:
        return [WRONG_METRIC] if self.gate_metric(recipe) == PAIR_ACCURACY else []

    def metrics(self, recipe: Recipe) -> list[str]:
        return [metric for metric in recipe.metrics if metric != PAIR_ACCURACY]

    def gate_metric(self, recipe: Recipe) -> str:
        return metric_name((recipe.gate and recipe.gate.metric) or recipe.metrics[0])

    def writes_replies(self, objective: str) -> bool:
        return objective != "pt"

    def scoring(self, recipe: Recipe, model: ModelToScore, score: ScoreReplies) -> list[Step]:
        is_asked = model.engine or self.writes_replies(recipe.train.objective)
        steps = self.reply_steps(recipe, model, score) if is_asked else []
        if not (model.engine or model.given or recipe.rewards):  # with rewards, the rows need no answers
            steps.append(model.step("likelihood", Likelihood(objective=recipe.train.objective)))
        return steps

    def reply_steps(self, recipe: Recipe, model: ModelToScore, score: ScoreReplies) -> list[Step]:
        limit = recipe.reply_limit
        generate = Generate(
            engine=model.engine, toolchain=model.toolchain, max_new_tokens=limit, retokenize=model.retokenize
        )
        return score(model.step("replies", generate))

    def validation_loss(self, measured: Result) -> float | None:
        return measured.metrics.get("loss")

    def likelihood(self, objective: Objective, inputs: Inputs, context: Context) -> Result:
        return Result({}) if objective == "grpo" else super().likelihood(objective, inputs, context)

    def merge(self, inputs: Inputs, context: Context) -> Result:
        from tunelathe.models.merge import merge

        return merge(inputs, context)

    def load(self, folder: Path) -> "torch.nn.Module":
        from tunelathe.models.load import load_model

        return load_model(folder)
