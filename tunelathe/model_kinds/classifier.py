"""A classifier: an encoder with a head, which replies with a label or with tags as a generator would."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelathe.backends.protocol import Checked, ModelFacts
from tunelathe.data.label_tokenizer import ClassifierSettings, LabelTokenizer
from tunelathe.files import files_under, link_or_copy, read_json, size_of
from tunelathe.model_kinds.base import ModelToScore, ScoreReplies
from tunelathe.model_kinds.generator import Generator
from tunelathe.models.encoder_folder import CLASSIFIER, CLASSIFIER_MARK, TRAINED_MODEL, TRIAL, checked_modules
from tunelathe.models.folder import copy_tokenizer
from tunelathe.models.skeleton.model import Skeleton
from tunelathe.models.source import ModelFiles
from tunelathe.recipe.engines import AUTO, AnyEngine, Onnx
from tunelathe.recipe.model import Recipe
from tunelathe.recipe.train import Objective, Train
from tunelathe.site.machine import Place
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Finetune
from tunelathe.work.step import BASE, Step

if TYPE_CHECKING:
    import torch

    from tunelathe.train.estimate import Footprint

_OR_A_CHAT_MODEL = "Remove it, or set `model` to a chat model."


class Classifier(Generator):
    name = "classifier"
    has_template = False
    has_embeddings = True
    refits = True
    memorizes = True
    cpu_engines = (Onnx(), Onnx(quantization="none"))
    gpu_engines = ()

    def is_trained_by(self, objective: str) -> bool:
        return objective == "classify"

    def has_config(self, config: Mapping[str, Any]) -> bool:
        return CLASSIFIER_MARK in config

    def with_defaults(self, recipe: Recipe) -> Recipe:
        """Both engines take seconds to build, so the quantized one ships only where it keeps the score."""
        can_choose = recipe.benchmark.concurrency and not (recipe.gate and recipe.gate.engine)
        return recipe.model_copy(update={"engines": AUTO}) if recipe.engines is None and can_choose else recipe

    def check(self, recipe: Recipe) -> list[str]:
        problems = super().check(recipe)
        if recipe.model.chat_template:
            problems.append(f"model.chat_template: a classifier has no template. {_OR_A_CHAT_MODEL}")
        return problems

    def check_model(self, config: Mapping[str, Any], files: ModelFiles) -> list[str]:
        checked_modules(files, lambda name: files[name].read())
        return []

    def check_training(self, train: Train) -> list[str]:
        problems = []
        if train.method in ("lora", "qlora"):
            problems.append(
                f"train.method: a classifier takes auto, full or frozen, not {train.method}. {_OR_A_CHAT_MODEL}"
            )
        if train.added_tokens:
            problems.append(f"train.added_tokens: a classifier keeps its encoder's vocabulary. {_OR_A_CHAT_MODEL}")
        if train.nodes > 1 or (train.processes or 1) > 1:
            problems.append("A classifier trains on one device. Remove train.nodes and train.processes.")
        return problems

    def check_engine(self, engine: AnyEngine, model: ModelFacts, place: Place) -> Checked[AnyEngine]:
        if engine.backend == "onnx" and engine.quantization != "int4":
            return Checked(engine, [])
        what = engine.quantization if engine.backend == "onnx" else engine.backend
        return Checked(engine, [f"a classifier's engine is ONNX, as int8 or none, and not {what}. {_OR_A_CHAT_MODEL}"])

    def footprint(
        self, config: dict[str, Any], skeleton: Skeleton | None, train: Train, longest: int, problems: list[str]
    ) -> "Footprint":
        from tunelathe.train.estimate import encoder_footprint

        return encoder_footprint(config, longest)

    def train(self, work: Finetune, inputs: Inputs, context: Context) -> Result:
        from tunelathe.train.classifier.training import train_classifier
        from tunelathe.train.finetune import finetune

        return finetune(work, inputs, context, train_classifier)

    def scoring(self, recipe: Recipe, model: ModelToScore, score: ScoreReplies) -> list[Step]:
        """A base encoder has no labels to give."""
        return [] if model.subject == BASE else self.reply_steps(recipe, model, score)

    def merge(self, inputs: Inputs, context: Context) -> Result:
        """Training left the whole model, which lacks only its tokenizer."""
        folder = context.folder("model")
        for name, path in files_under(inputs["adapter"] / TRAINED_MODEL).items():
            (folder / name).parent.mkdir(exist_ok=True)
            link_or_copy(path, folder / name)
        copy_tokenizer(inputs["tokenizer"], folder)
        return Result({"model": folder}, {"bytes": size_of(folder)})

    def load(self, folder: Path) -> "torch.nn.Module":
        from tunelathe.models.classifier import load_encoder
        from tunelathe.models.load import best_device

        tokenizer = LabelTokenizer(folder)
        classifier = load_encoder(folder, tokenizer.prompt_tokens, best_device())
        classifier.labels = tokenizer.settings.labels
        return classifier

    def likelihood(self, objective: Objective, inputs: Inputs, context: Context) -> Result:
        """Only a search asks, for the loss on the validation rows, which training has measured."""
        return Result({}, {"loss": read_json(inputs["adapter"] / TRIAL)["loss"]})

    def facts(self, read_tokenizer_file: Callable[[str], bytes]) -> list[tuple[str, str]]:
        return ClassifierSettings.model_validate_json(read_tokenizer_file(CLASSIFIER)).facts

    def usage(self, *, has_defaults: bool) -> str:
        return (
            "It gives a logit for each of the `labels` in classifier.json. The tuned model loads in "
            "sentence-transformers, whose `encode` returns those logits. An engine's model.onnx takes `input_ids` and "
            "`attention_mask` from its tokenizer.json, and returns `logits`."
        )
