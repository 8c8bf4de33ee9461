"""The files of a Hugging Face folder, and those of the folder that training hands to merging."""

from collections.abc import Callable, Collection
from pathlib import Path

from pydantic import BaseModel

from tunelathe.errors import InputError
from tunelathe.files import files_under, link_or_copy, parse_json
from tunelathe.models.encoder_folder import READING_FILES, module_files

Read = Callable[[str], bytes]

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
NAMED_WEIGHTS = "transformers_weights"
"""The key by which a config names another file than the usual ones."""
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
    *READING_FILES,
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


def weight_files(names: Collection[str], read: Read) -> list[str]:
    """The files that transformers would load, after their index if they have one. A folder may hold older ones too."""
    named = parse_json(read(CONFIG), CONFIG).get(NAMED_WEIGHTS) if CONFIG in names else None
    choices = [named] if named else (WEIGHTS, WEIGHT_INDEX, "pytorch_model.bin", PICKLE_INDEX)
    first = next((name for name in choices if name in names), None)
    if first is None or not first.endswith(".json"):
        return [first] if first else []
    weight_map = parse_json(read(first), first).get("weight_map")
    shards = sorted(set(map(str, weight_map.values()))) if isinstance(weight_map, dict) else []
    if lost := [shard for shard in shards if shard not in names or "/" in shard]:
        raise InputError(f"The model lacks {lost[0]}, which its index lists. Download it again.")
    return [first, *shards] if shards else []


def shards_in(folder: Path) -> list[Path]:
    """The files of tensors that transformers would load from a folder on this machine."""
    names = weight_files(files_under(folder), lambda name: (folder / name).read_bytes())
    return [folder / name for name in names if not name.endswith(".json")]


def copy_tokenizer(model: Path, target: Path) -> None:
    """Copy the tokenizer over any that is there: tools save one again, and may change how it splits text."""
    target.mkdir(exist_ok=True)
    for name in TOKENIZER_FILES:
        (target / name).unlink(missing_ok=True)
        if (model / name).exists():
            link_or_copy(model / name, target / name)


def model_files(names: Collection[str], source: str, read: Read) -> list[str]:
    """The files that a run uses, of all those at `source`. They may be a model's, an adapter's, or both."""
    if CONFIG not in names and ADAPTER_CONFIG not in names:
        raise InputError(f"{source} has no {CONFIG}. `model` must be a Hugging Face model, or a LoRA adapter.")
    adapter = ADAPTER_FILES if ADAPTER_CONFIG in names else ()
    used = {CONFIG, *TOKENIZER_SOURCES, *weight_files(names, read), *module_files(names, read), *adapter}
    return sorted(used.intersection(names))


def has_weights(names: Collection[str]) -> bool:
    """Whether the files that `model_files` chose include weights."""
    return any(name.endswith((".safetensors", ".bin")) and name not in ADAPTER_FILES for name in names)


def missing_parts(names: Collection[str], source: str) -> list[str]:
    """A problem for each part that a plan can do without, and a run cannot."""
    problems = []
    if not has_weights(names):
        problems.append(
            f"{source} has no {WEIGHTS}, nor an index of shards. "
            "Save the model there with transformers' save_pretrained."
        )
    if TOKENIZER not in names:
        problems.append(f"{source} has no {TOKENIZER}. Save its tokenizer there with transformers' save_pretrained.")
    return problems


ADAPTER_WEIGHTS = "adapter_model.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = (ADAPTER_CONFIG, ADAPTER_WEIGHTS, "adapter_model.bin")
ADAPTER_PREFIX = "base_model.model."
REWARD_HEAD = "reward_head.safetensors"
FACTS = "training.json"


class TunedFacts(BaseModel):
    dtype: str
    """The merged weights' type. A narrower one than training computed in would erase small updates."""
    vocab_size: int
    pad_token_id: int | None = None
    """For a reward model."""
