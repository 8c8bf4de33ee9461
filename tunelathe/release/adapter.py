"""Completes an exported LoRA adapter, so that PEFT and servers such as vLLM can load it on its base model."""

from pathlib import Path

from safetensors.torch import load_file, save_file

from tunelathe.files import read_json, replacing, write_json
from tunelathe.models.folder import ADAPTER_CONFIG, ADAPTER_PREFIX, ADAPTER_WEIGHTS, REWARD_HEAD


def complete_adapter(folder: Path, base: str, commit: str | None) -> None:
    """Name the base model, which the stored adapter must not, since its digest stands for its weights alone."""
    config = read_json(folder / ADAPTER_CONFIG) | {"base_model_name_or_path": base, "revision": commit}
    if (folder / REWARD_HEAD).exists():
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        head = {ADAPTER_PREFIX + name: tensor for name, tensor in load_file(folder / REWARD_HEAD).items()}
        with replacing(folder / ADAPTER_WEIGHTS) as partial:
            save_file(load_file(folder / ADAPTER_WEIGHTS) | head, partial, metadata={"format": "pt"})
    write_json(folder / ADAPTER_CONFIG, config)
