"""How a sentence encoder's folder, in sentence-transformers' layout, says to make one embedding of a text."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import pydantic
from pydantic import BaseModel

from tunelathe.errors import InputError
from tunelathe.files import parse_json, read_json

MODULES = "modules.json"
TEXT_SETTINGS = "sentence_bert_config.json"
PROMPTS = "config_sentence_transformers.json"
CLASSIFIER = "classifier.json"
"""It marks a folder as a classifier's, and lists the labels."""
READING_FILES = (TEXT_SETTINGS, PROMPTS, CLASSIFIER)
"""They say how a text is read, and so travel with the tokenizer."""
CLASSIFIER_MARK = "tunelathe_classifier"
"""The key of a config.json whose model's last module is a head."""
TRAINED_MODEL = "model"
TRIAL = "trial.json"
"""Both are in the folder that training hands to merging."""
MODULE_CONFIG = "config.json"
MODULE_WEIGHTS = "model.safetensors"

POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}
"""The modes that are known, in the order in which they are joined, each with the flag that older folders set."""
_OTHER_ENCODERS = ("mpnet", "electra")
_WRITES_TEXT = ("ForCausalLM", "LMHeadModel", "Decoder", "ForConditionalGeneration")


class Module(BaseModel):
    """One step from a text to its embedding."""

    path: str
    type: str

    @property
    def name(self) -> str:
        """Its class, without the package, which has moved between releases."""
        return self.type.rpartition(".")[2]

    def file(self, name: str) -> str:
        return str(PurePosixPath(self.path, name))


def is_encoder(config: Mapping[str, Any], names: Collection[str]) -> bool:
    """Whether a model with these files is made to read text, and not to write it."""
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith(_WRITES_TEXT) or config.get("is_decoder"):
        return False
    family = str(config.get("model_type"))
    return MODULES in names or "bert" in family or family in _OTHER_ENCODERS or architecture.endswith("ForMaskedLM")


def is_classifier(folder: Path) -> bool:
    return (folder / CLASSIFIER).exists()


def listed_modules(names: Collection[str], read: Callable[[str], bytes]) -> list[Module]:
    if MODULES not in names:
        return []
    try:
        return pydantic.TypeAdapter(list[Module]).validate_json(read(MODULES))
    except pydantic.ValidationError:
        raise InputError(f"The model's {MODULES} is not a list of modules. Download it again.") from None


def module_files(names: Collection[str], read: Callable[[str], bytes]) -> list[str]:
    """The files that the modules after the transformer may have."""
    later = listed_modules(names, read)[1:]
    return [MODULES, *(module.file(name) for module in later for name in (MODULE_CONFIG, MODULE_WEIGHTS))]


def checked_modules(names: Collection[str], read: Callable[[str], bytes]) -> list[tuple[Module, dict[str, Any]]]:
    """The modules after the transformer, with their configs. Refuses a list that we could not compute exactly."""
    modules = listed_modules(names, read)
    kinds = [module.name for module in modules]
    is_usual = kinds[:2] == ["Transformer", "Pooling"] and not modules[0].path
    if modules and not (is_usual and set(kinds[2:]) <= {"Dense", "Normalize"}):
        raise InputError(
            f"This encoder's {MODULES} lists {', '.join(kinds):.200}. A classifier takes a Transformer in the model's "
            "own folder, then a Pooling, and then only Dense and Normalize. Choose another model."
        )
    found = []
    for module in modules[1:]:
        needed = {"Pooling": [MODULE_CONFIG], "Dense": [MODULE_CONFIG, MODULE_WEIGHTS]}.get(module.name, [])
        if lost := [name for name in map(module.file, needed) if name not in names]:
            raise InputError(f"The model lacks {lost[0]}. Save it again with sentence-transformers.")
        config = parse_json(read(module.file(MODULE_CONFIG)), module.file(MODULE_CONFIG)) if needed else {}
        _check_config(module, config)
        found.append((module, config))
    return found


def pooling_modes(config: Mapping[str, Any]) -> list[str]:
    """The mean, unless a Pooling's config names others."""
    if named := config.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(named)
    flagged = {key for key, value in config.items() if key.startswith("pooling_mode_") and value}
    unknown = sorted(flagged - set(POOLING_FLAGS.values()))
    return [mode for mode, flag in POOLING_FLAGS.items() if flag in flagged] + unknown or ["mean"]


def activation_of(config: Mapping[str, Any]) -> str:
    return str(config.get("activation_function", "Tanh")).rpartition(".")[2]


def _check_config(module: Module, config: Mapping[str, Any]) -> None:
    unknown = []
    if module.name == "Pooling":
        unknown = [mode for mode in pooling_modes(config) if mode not in POOLING_FLAGS]
    elif module.name == "Dense":
        unknown = ["use_residual"] if config.get("use_residual") else []
        unknown += {activation_of(config)} - {"Tanh", "Identity"}
    if unknown:
        raise InputError(f"A classifier cannot compute this encoder's {unknown[0]!r:.60}. Choose another model.")


def default_prompt(folder: Path) -> str:
    """The text that the encoder wants before every other."""
    settings = read_json(folder / PROMPTS)
    return str((settings.get("prompts") or {}).get(settings.get("default_prompt_name")) or "")
