"""Which files of a Hugging Face folder are its weights and which its tokenizer."""

from collections.abc import Collection

from tunelathe.errors import InputError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHT_INDEX = "model.safetensors.index.json"
PICKLE_INDEX = "pytorch_model.bin.index.json"
TOKENIZER = "tokenizer.json"
TEMPLATE = "chat_template.jinja"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
PROCESSOR_TEMPLATES = ("chat_template.json", "processor_config.json")
ADDED_TOKENS = "added_tokens.json"
TOKENIZER_FILES = (
    TOKENIZER,
    "tokenizer_config.json",
    "tokenizer.model",
    "special_tokens_map.json",
    TEMPLATE,
    GENERATION_CONFIG,
)
"""What travels with a tuned model and with each of its engines."""
PROCESSOR_FILES = (
    *PROCESSOR_TEMPLATES,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
"""How a multimodal model reads images and sound. They travel with the tuned model."""
TOKENIZER_SOURCES = (*TOKENIZER_FILES, *PROCESSOR_FILES, TOOL_TEMPLATE, ADDED_TOKENS)
"""All that is read of a base model's tokenizer. The last two are folded into the files that travel."""


def weight_files(names: Collection[str]) -> list[str]:
    """The safetensors files if there are any, or else the old pickled ones."""
    for start, end in (("model", ".safetensors"), ("pytorch_model", ".bin")):
        if found := sorted(name for name in names if name.startswith(start) and name.endswith(end) and "/" not in name):
            return found
    return []


def model_files(names: Collection[str], source: str) -> list[str]:
    """The files that a run uses, of all those at `source`."""
    if CONFIG not in names:
        what = "holds a LoRA adapter, not a model" if "adapter_config.json" in names else f"has no {CONFIG}"
        raise InputError(f"{source} {what}. `model` must be a whole Hugging Face model.")
    weights = weight_files(names)
    index = PICKLE_INDEX if weights and weights[0].endswith(".bin") else WEIGHT_INDEX
    return sorted({CONFIG, index, *TOKENIZER_SOURCES, *weights}.intersection(names))


def missing_parts(names: Collection[str], source: str) -> list[str]:
    """What a plan can do without, and a run cannot."""
    problems = []
    if not weight_files(names):
        problems.append(f"{source} has no model*.safetensors. Save the model there with transformers' save_pretrained.")
    if TOKENIZER not in names:
        problems.append(f"{source} has no {TOKENIZER}. Save its tokenizer there with transformers' save_pretrained.")
    return problems
