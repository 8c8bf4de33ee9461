"""Merges a LoRA adapter that was trained elsewhere into its base model. PEFT does it, since it knows each variant."""

import copy
import shutil
from pathlib import Path

import torch
from peft import PeftConfig, PeftModel, load_peft_weights
from safetensors import SafetensorError
from transformers import PreTrainedModel

from tunelathe.errors import InputError
from tunelathe.files import size_of
from tunelathe.models.architecture import name_of
from tunelathe.models.folder import ADAPTER_PREFIX, TOKENIZER_SOURCES
from tunelathe.models.load import load_model

_MOST_BYTES_IN_FLOAT32 = 4 * 2**30
"""A larger base is merged in bfloat16, since it must fit in memory whole."""
_TOKEN_ROWS = "token_adapter"


def merge_adapter(base: Path, adapter: Path, target: Path) -> Path:
    """Write the merged model to `target`, with the adapter's tokenizer files in place of the base's."""
    dtype = torch.float32 if size_of(base) <= _MOST_BYTES_IN_FLOAT32 else torch.bfloat16
    model = load_model(base, device=torch.device("cpu"), dtype=dtype)
    try:
        _fit_embeddings(model, load_peft_weights(str(adapter), device="cpu"))
        config = PeftConfig.from_pretrained(str(adapter))
        config.inference_mode = True
        adapted = PeftModel(model, config)
        loaded = adapted.load_adapter(str(adapter), "default", torch_device="cpu")
        strays = [*loaded.missing_keys, *(name for name in loaded.unexpected_keys if "lora_" in name)]
        if strays:
            raise ValueError(f"{len(strays)} weights are not in both, such as {strays[0]}")
    except (ValueError, RuntimeError, SafetensorError) as error:
        reason = " ".join(str(error).split())[:300].rstrip(".")
        raise InputError(
            f"The adapter does not fit its base model: {reason}. Check that it names the right one."
        ) from None
    adapted.merge_and_unload().save_pretrained(target)
    for name in TOKENIZER_SOURCES:
        for folder in (base, adapter):
            if (folder / name).exists():
                (target / name).parent.mkdir(exist_ok=True)
                shutil.copyfile(folder / name, target / name)
    return target


def _fit_embeddings(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> None:
    """Grow the vocabulary to the adapter's, and part tied embeddings that it changes one by one."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    prefixes = tuple(f"{ADAPTER_PREFIX}{name_of(model, layer)}." for layer in layers)
    own = {name: tensor for name, tensor in tensors.items() if name.startswith(prefixes)}
    whole = [tensor for name, tensor in own.items() if name.endswith(".weight") and "lora_" not in name]
    if whole and len(whole[0]) != model.config.get_text_config().vocab_size:
        model.resize_token_embeddings(len(whole[0]), mean_resizing=False)
    if own and not any(_TOKEN_ROWS in name for name in own):
        model.set_output_embeddings(copy.deepcopy(model.get_output_embeddings()))
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
