"""Loads a Hugging Face folder onto this machine's devices, refusing one that would load with weights made up."""

import ctypes
import gc
import importlib.util
import math
import platform
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, PreTrainedModel

from tunelathe.errors import InputError
from tunelathe.files import read_json
from tunelathe.models.architecture import auto_class
from tunelathe.models.folder import CONFIG, shards_in
from tunelathe.models.tensor_files import read_slots

ONE_GPU_SHARE = 0.7
"""Of a GPU's memory. A model that takes more is spread over all of them."""


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def best_dtype(device: torch.device) -> torch.dtype:
    native_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if native_bfloat16 else torch.float32


def load_model(
    folder: Path,
    *,
    device: torch.device | None = None,
    dtype: torch.dtype | None = None,
    four_bit: bool = False,
    classifier: bool = False,
) -> PreTrainedModel:
    """Load a model. With no `device`, one that is too large for a GPU has its layers spread over all of them."""
    may_spread, device = device is None, device or best_device()
    options: dict[str, Any] = {"dtype": dtype or best_dtype(device), "trust_remote_code": False}
    if device.type == "cuda":  # straight onto the GPU, so that the machine's own memory need not hold it
        options["device_map"] = "auto" if may_spread and _overfills_a_gpu(folder, options["dtype"]) else {"": device}
    if four_bit:
        options |= {"quantization_config": _four_bit_config(options["dtype"]), "device_map": {"": device}}
    kind = AutoModelForSequenceClassification if classifier else auto_class(read_json(folder / CONFIG))
    try:
        loaded: Any = kind.from_pretrained(folder, output_loading_info=True, **options)
    except (ValueError, SafetensorError) as error:
        reason = str(error).splitlines()[0].replace(str(folder), "the model's folder")
        raise InputError(f"transformers cannot load this as a causal language model: {reason}") from error
    model: PreTrainedModel = loaded[0]
    if missing := sorted(loaded[1]["missing_keys"]):
        raise InputError(
            f"The model's files lack {len(missing)} of its weights, such as {missing[0]}. "
            "Check that it is a whole causal language model."
        )
    model.eval()
    for module in model.modules():
        # In eval mode, on some CPUs, bitsandbytes repacks a layer for good in a form that has no backward pass.
        module.training = type(module).__name__ == "Linear4bit"
    return model


def release_memory() -> None:
    """Give back the memory of dropped models. Servers size their caches by what is free when they start."""
    gc.collect()  # fused and recomputed layers refer to themselves
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    torch.cuda.empty_cache()


def _overfills_a_gpu(folder: Path, dtype: torch.dtype) -> bool:
    size = dtype.itemsize * sum(math.prod(s.shape) for shard in shards_in(folder) for s in read_slots(shard).values())
    room = ONE_GPU_SHARE * torch.cuda.get_device_properties(0).total_memory
    return bool(torch.cuda.device_count() > 1 and size > room)


def require_bitsandbytes() -> None:
    if importlib.util.find_spec("bitsandbytes") is None:
        raise InputError("train.method qlora needs bitsandbytes. Install tunelathe with its `qlora` extra.")


def _four_bit_config(dtype: torch.dtype) -> BitsAndBytesConfig:
    require_bitsandbytes()
    return BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=dtype
    )
