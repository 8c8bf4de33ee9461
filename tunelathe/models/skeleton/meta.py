"""Builds a model from its config on the meta device, where tensors have shapes and take no memory."""

import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedModel

from tunelathe.errors import InputError
from tunelathe.files import write_json
from tunelathe.models.architecture import auto_class
from tunelathe.models.folder import CONFIG
from tunelathe.models.portable import dtype_of
from tunelathe.models.skeleton.model import Tensor

_MOST_LAYERS = 2000


def meta_model(config: dict[str, Any], auto: Any = None) -> PreTrainedModel:
    """`auto` is the class that builds it, if it is not to write text."""
    if (kind := str(config.get("model_type"))) not in CONFIG_MAPPING:
        raise InputError(
            f"transformers has no model of the type {kind!r}, and a model's own code is never run. "
            "Upgrade transformers, or choose another model."
        )
    try:
        with tempfile.TemporaryDirectory() as folder:  # only from a file is it read just as loading will
            write_json(Path(folder, CONFIG), config)
            settings = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(settings.get_text_config(), "num_hidden_layers", 0) > _MOST_LAYERS:
            raise ValueError(f"it has over {_MOST_LAYERS} layers")
        with torch.device("meta"):
            model: PreTrainedModel = (auto or auto_class(config)).from_config(settings, trust_remote_code=False)
    except ImportError as error:
        raise InputError(f"This model needs another package. {' '.join(str(error).split())}") from error
    except Exception as error:  # each architecture checks its settings in its own way
        reason = " ".join(str(error).split())[:200]
        what = "an encoder" if auto else "a causal language model"
        raise InputError(f"config.json is not that of {what}: {reason} Repair or replace it.") from error
    return model


def tensors_of(config: dict[str, Any]) -> dict[str, Tensor]:
    dtype = dtype_of(config) or "float32"
    return {
        name: Tensor(shape=tuple(value.shape), dtype=dtype) for name, value in meta_model(config).named_parameters()
    }
