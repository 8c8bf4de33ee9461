"""The kinds of model, and how one is found. No code outside this package asks which kind it has."""

from collections.abc import Mapping
from typing import Any

from tunelathe.model_kinds.base import ModelKind
from tunelathe.model_kinds.classifier import Classifier
from tunelathe.model_kinds.generator import Generator
from tunelathe.model_kinds.reward import Reward

__all__ = ["KINDS", "ModelKind", "kind_named", "kind_of", "kind_of_config"]

KINDS: tuple[ModelKind, ...] = (Classifier(), Reward(), Generator())
"""The first that claims an objective or a config has it, and the last claims all."""


def kind_named(name: str) -> ModelKind:
    return next(kind for kind in KINDS if kind.name == name)


def kind_of(objective: str) -> ModelKind:
    """The kind that an objective trains."""
    return next(kind for kind in KINDS if kind.is_trained_by(objective))


def kind_of_config(config: Mapping[str, Any]) -> ModelKind:
    """The kind of a Hugging Face folder."""
    return next(kind for kind in KINDS if kind.has_config(config))
