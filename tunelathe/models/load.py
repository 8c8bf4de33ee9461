"""Loads a Hugging Face folder into torch, refusing one that would load with weights made up."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from tunelathe.errors import InputError


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_dtype(device: torch.device) -> torch.dtype:
    native_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bfloat16 else torch.float32


def load_model(folder: Path) -> PreTrainedModel:
    device = best_device()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            folder, dtype=best_dtype(device), trust_remote_code=False, output_loading_info=True
        )
    except (ValueError, SafetensorError) as error:
        reason = str(error).splitlines()[0].replace(str(folder), "the model's folder")
        raise InputError(f"transformers cannot load this as a causal language model: {reason}") from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        raise InputError(
            f"The model's files lack {len(missing)} of its weights, such as {missing[0]}. "
            "Check that it is a whole causal language model."
        )
    torch.nn.Module.to(model, device)
    model.eval()
    return model
