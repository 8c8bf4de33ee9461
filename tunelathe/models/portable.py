"""Spells a Hugging Face folder's settings so that transformers 4 and 5 both read them.

Version 4 does not know `rope_parameters`: it silently takes a base of 10000 and no scaling, and so does every tool
that is built on it. Version 5 reads both spellings.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tunelathe.files import files_under, link_or_copy, read_json, write_json
from tunelathe.models.folder import CONFIG

_GLOBAL, _LOCAL = "full_attention", "sliding_attention"
_OLD_WITH_TWO_ROPES = ("gemma3_text", "gemma3n_text", "olmo3")


def text_config(config: Mapping[str, Any]) -> Any:
    """The part of a config that describes the text model, which in a plain language model is all of it."""
    return next(filter(None, map(config.get, ("text_config", "language_config", "llm_config"))), config)


def rope_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The RoPE settings of the layers that see the whole context, as version 5 spells them."""
    parameters = config.get("rope_parameters") or {}
    rope = dict(parameters.get(_GLOBAL, parameters) or {})
    scaling = dict(config.get("rope_scaling") or {})
    kind = scaling.get("rope_type") or scaling.get("type") or rope.get("rope_type") or rope.get("type") or "default"
    top_level = {key: config[key] for key in ("rope_theta", "partial_rotary_factor") if config.get(key) is not None}
    if config.get("model_type") == "phi3" and kind in ("su", "yarn"):  # its older names for LongRoPE
        kind = "longrope"
    return {key: value for key, value in (top_level | rope | scaling).items() if key != "type"} | {"rope_type": kind}


def local_rope_base(config: Mapping[str, Any]) -> float | None:
    """The RoPE base of sliding-window layers, which Gemma 3 sets apart."""
    local = (config.get("rope_parameters") or {}).get(_LOCAL) or {}
    base: float | None = local.get("rope_theta", config.get("rope_local_base_freq"))
    return base


def context_of(config: Mapping[str, Any]) -> int:
    """How many positions the model reaches, or 0 when it does not say."""
    rope, positions = rope_of(config), config.get("max_position_embeddings") or config.get("n_positions") or 0
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # often added without raising max_position_embeddings
        return max(positions, int(rope["factor"] * (rope.get("original_max_position_embeddings") or positions)))
    return positions


def short_context_of(config: Mapping[str, Any]) -> int | None:
    """The length past which LongRoPE changes to its other factors."""
    rope, key = rope_of(config), "original_max_position_embeddings"
    return config.get(key) or rope.get(key) if rope["rope_type"] == "longrope" else None


def window_of(config: Mapping[str, Any]) -> int | None:
    """The sliding window, if the model uses one."""
    return config.get("sliding_window") if config.get("use_sliding_window", True) else None


def dtype_of(config: Mapping[str, Any]) -> str | None:
    return config.get("dtype") or config.get("torch_dtype")


def portable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    both = dict(config)
    if dtype := dtype_of(config):
        both |= {"dtype": dtype, "torch_dtype": dtype}
    rope = rope_of(config)
    if "rope_theta" not in rope:  # no RoPE, or the architecture's own default in both versions
        return both
    if _GLOBAL in (config.get("rope_parameters") or {}) and config.get("model_type") not in _OLD_WITH_TWO_ROPES:
        return both  # version 4 has no such model, and version 5 would take the old keys for the whole setting
    scaling = dict(rope)
    both |= {key: scaling.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in scaling}
    both["rope_scaling"] = None if rope["rope_type"] == "default" else scaling | {"type": rope["rope_type"]}
    if config.get("model_type") == "phi3" and rope["rope_type"] == "longrope":  # version 4 allows just these three
        both["rope_scaling"] = {key: both["rope_scaling"][key] for key in ("type", "short_factor", "long_factor")}
        if original := rope.get("original_max_position_embeddings"):
            both.setdefault("original_max_position_embeddings", original)
    if (local := local_rope_base(config)) is not None:
        both["rope_local_base_freq"] = local
        rope = {_GLOBAL: rope, _LOCAL: {"rope_type": "default", "rope_theta": local}}
    if "rope_parameters" not in config and (local is not None or _LOCAL not in (config.get("layer_types") or [])):
        both["rope_parameters"] = rope
    return both


def portable_tokenizer_config(settings: Mapping[str, Any]) -> dict[str, Any]:
    both = dict(settings)
    if isinstance(both.get("extra_special_tokens"), list):  # version 4 expects a mapping under this name
        tokens = [*(both.get("additional_special_tokens") or []), *both.pop("extra_special_tokens")]
        both["additional_special_tokens"] = [token for index, token in enumerate(tokens) if token not in tokens[:index]]
    if both.get("tokenizer_class") == "TokenizersBackend":
        both["tokenizer_class"] = "PreTrainedTokenizerFast"
    return both


def make_portable(folder: Path) -> None:
    for name, respell in ((CONFIG, portable_config), ("tokenizer_config.json", portable_tokenizer_config)):
        if settings := read_json(folder / name):
            write_json(folder / name, respell(settings))


def portable_copy(folder: Path, target: Path) -> Path:
    """Make a portable copy by hard links, which leaves the original as it is."""
    for name, path in files_under(folder).items():
        link_or_copy(path, target / name)
    make_portable(target)
    return target
