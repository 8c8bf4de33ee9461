"""A reward model, which gives a whole conversation one score."""

import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tunelathe.data.predictions import PREDICTIONS, stream_rows
from tunelathe.files import read_json, replacing, write_json
from tunelathe.model_kinds.base import ModelKind, ModelToScore, ScoreReplies
from tunelathe.models.folder import (
    ADAPTER_CONFIG,
    ADAPTER_PREFIX,
    ADAPTER_WEIGHTS,
    CONFIG,
    FACTS,
    GENERATION_CONFIG,
    REWARD_HEAD,
    TOKENIZER,
    TunedFacts,
)
from tunelathe.models.source import ModelFiles
from tunelathe.recipe.model import Recipe
from tunelathe.work.base import Context, Inputs, Result
from tunelathe.work.kinds import Likelihood
from tunelathe.work.step import BASE, Step

if TYPE_CHECKING:
    from transformers import PreTrainedModel

PAIR_ACCURACY = "pair_accuracy"
WRONG_METRIC = "gate: a reward model is judged by pair_accuracy, and only a reward model. Change or remove `metric`."


class Reward(ModelKind):
    name = "reward"
    judged_role = "likelihood"
    accuracy_metric = PAIR_ACCURACY
    has_engines = False
    refusal = "is a reward model, which writes no replies. Use `tunelathe.load_model`."

    def is_trained_by(self, objective: str) -> bool:
        return objective == "rm"

    def has_config(self, config: Mapping[str, Any]) -> bool:
        return "SequenceClassification" in str(config.get("architectures"))

    def check(self, recipe: Recipe) -> list[str]:
        problems = []
        gate = recipe.gate
        if recipe.engines or (gate and gate.is_about_an_engine):
            problems.append(
                "engines: a reward model scores text and cannot generate it. Leave out engines and their rules."
            )
        if gate and gate.metric not in (None, PAIR_ACCURACY):
            problems.append(WRONG_METRIC)
        if gate and gate.max_label_drop is not None:
            problems.append("gate: a reward model gives no labels. Remove `max_label_drop`.")
        return problems

    def check_model(self, config: Mapping[str, Any], files: ModelFiles) -> list[str]:
        if config.get("model_type") in _classifiers():
            return []
        return [f"transformers has no reward model of the type {config.get('model_type')}. Choose another model."]

    def metrics(self, recipe: Recipe) -> list[str]:
        return recipe.benchmark.metrics

    def gate_metric(self, recipe: Recipe) -> str:
        return PAIR_ACCURACY

    def writes_replies(self, objective: str) -> bool:
        return False

    def scoring(self, recipe: Recipe, model: ModelToScore, score: ScoreReplies) -> list[Step]:
        """A base model gives no rewards, and pairs are stored only as token ids."""
        if model.subject == BASE or model.engine or model.retokenize:
            return []
        return [model.step("likelihood", Likelihood(objective="rm"))]

    def merge(self, inputs: Inputs, context: Context) -> Result:
        """The folder is that of a sequence classifier with one label."""
        from tokenizers import Tokenizer

        from tunelathe.models.merge import merge

        result = merge(inputs, context, inputs["adapter"] / REWARD_HEAD)
        folder = result.outputs["model"]
        pad_id = TunedFacts.model_validate(read_json(inputs["adapter"] / FACTS)).pad_token_id
        config = read_json(folder / CONFIG)
        config |= {"architectures": [_classifiers()[config["model_type"]]], "pad_token_id": pad_id}
        write_json(folder / CONFIG, config | {"id2label": {"0": "reward"}, "label2id": {"reward": 0}})
        (folder / GENERATION_CONFIG).unlink(missing_ok=True)
        (folder / "special_tokens_map.json").unlink(missing_ok=True)  # it would bring the old pad token back
        pad_token = None if pad_id is None else Tokenizer.from_file(str(folder / TOKENIZER)).id_to_token(pad_id)
        settings = folder / "tokenizer_config.json"
        write_json(settings, read_json(settings) | {"pad_token": pad_token})
        return result

    def load(self, folder: Path) -> "PreTrainedModel":
        from tunelathe.models.load import load_model

        return load_model(folder, classifier=True)

    def validation_loss(self, measured: Result) -> float | None:
        """The loss that it is trained on."""
        import numpy as np

        pairs = stream_rows(measured.outputs["predictions"] / PREDICTIONS)
        return statistics.fmean(np.logaddexp(0, pair["rejected"] - pair["chosen"]) for pair in pairs)

    def complete_adapter(self, folder: Path) -> None:
        from safetensors.torch import load_file, save_file

        config = read_json(folder / ADAPTER_CONFIG)
        write_json(folder / ADAPTER_CONFIG, config | {"task_type": "SEQ_CLS", "modules_to_save": ["score"]})
        head = {ADAPTER_PREFIX + name: tensor for name, tensor in load_file(folder / REWARD_HEAD).items()}
        with replacing(folder / ADAPTER_WEIGHTS) as partial:
            save_file(load_file(folder / ADAPTER_WEIGHTS) | head, partial, metadata={"format": "pt"})


def _classifiers() -> Mapping[str, str]:
    """The class of each type of model that can have a score head."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES
