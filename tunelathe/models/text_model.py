"""Takes the text model out of a multimodal wrapper, as the plain language model that engines are built from."""

import functools
from pathlib import Path
from typing import Any

from tunelathe.files import read_json, write_json
from tunelathe.models.folder import CONFIG, WEIGHTS, copy_tokenizer, shards_in
from tunelathe.models.portable import dtype_of, portable_config

# On text, each computes just what its text model does. Some others add layers, or let a prompt see ahead.
WRAPPERS = ("gemma3", "mistral3", "llava", "llava_next", "llava_onevision", "internvl", "idefics3", "smolvlm")


def engine_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config that engines see: a known wrapper's text model's, with every default written out, or else its own."""
    if config.get("model_type") not in WRAPPERS:
        return config
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    from tunelathe.models.skeleton.meta import meta_model

    model = meta_model(config)
    text = model.config.get_text_config().to_dict()
    if text["model_type"] not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        return config
    is_tied = model.get_output_embeddings().weight is model.get_input_embeddings().weight
    text |= {"architectures": [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[text["model_type"]]], "tie_word_embeddings": is_tied}
    return portable_config(text | {"dtype": dtype_of(config) or dtype_of(text) or "float32"})


def text_model_folder(model: Path, target: Path) -> Path:
    """The folder of a model's text part: `model` itself, or else `target`, filled one tensor at a time."""
    if (text := engine_config(config := read_json(model / CONFIG))) is config:
        return model
    from tunelathe.models.architecture import name_of, stored_names, text_model
    from tunelathe.models.skeleton.meta import meta_model
    from tunelathe.models.tensor_files import read_slots, read_tensor, write_tensors

    whole, slots = meta_model(config), functools.cache(read_slots)
    shards = {name: shard for shard in shards_in(model) for name in slots(shard)}
    prefixes = {text_model(whole)[0]: "model."}
    if not text["tie_word_embeddings"]:
        prefixes[f"{name_of(whole, whole.get_output_embeddings())}."] = "lm_head."
    sources = {
        plain + name.removeprefix(prefix): stored
        for name, stored in stored_names(whole, shards).items()
        for prefix, plain in prefixes.items()
        if name.startswith(prefix)
    }
    target.mkdir(parents=True)
    write_tensors(
        target / WEIGHTS,
        {name: slots(shards[stored])[stored] for name, stored in sources.items()},
        lambda name: read_tensor(shards[sources[name]], sources[name]),
    )
    write_json(target / CONFIG, text)
    copy_tokenizer(model, target)
    return target
