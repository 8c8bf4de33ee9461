"""Which files of a Hugging Face folder are its weights and which its tokenizer."""

from tunelathe.errors import InputError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHT_INDEX = "model.safetensors.index.json"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    "chat_template.jinja",
    GENERATION_CONFIG,
)


def is_weight_file(name: str) -> bool:
    return name == WEIGHT_INDEX or (name.startswith("model") and name.endswith(".safetensors") and "/" not in name)


def model_files(names: list[str], source: str) -> list[str]:
    """The files that a run needs, of all those at `source`."""
    if CONFIG not in names:
        what = "holds a LoRA adapter, not a model" if "adapter_config.json" in names else f"has no {CONFIG}"
        raise InputError(f"{source} {what}. `model` must be a whole Hugging Face model.")
    if not any(is_weight_file(name) and name != WEIGHT_INDEX for name in names):
        raise InputError(
            f"{source} has no model*.safetensors. Save the model again with transformers' save_pretrained."
        )
    if "tokenizer.json" not in names:
        raise InputError(
            f"{source} has no tokenizer.json. Save its tokenizer there with transformers' save_pretrained."
        )
    return sorted(name for name in names if name == CONFIG or name in TOKENIZER_FILES or is_weight_file(name))
