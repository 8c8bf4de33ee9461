"""Chooses the type that a training computes in."""

import torch

from tunelathe.files import read_json
from tunelathe.models.folder import CONFIG
from tunelathe.models.load import best_dtype
from tunelathe.models.portable import text_config
from tunelathe.recipe.train import Train
from tunelathe.train.job import Job
from tunelathe.train.state import HISTORY

_NARROWEST = 512
"""A narrower model's products are too small for their type to matter."""


def cpu_has_bfloat16() -> bool:
    """Whether this processor multiplies it natively. Elsewhere it is emulated, far more slowly than float32."""
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and torch.backends.mkldnn.is_available()


def asked_dtype(settings: Train) -> torch.dtype | None:
    return None if settings.dtype == "auto" else getattr(torch, settings.dtype)


def training_dtype(job: Job, device: torch.device, notices: list[str]) -> torch.dtype:
    """The type for a model that writes or scores text. On a CPU, a resumed training keeps its first one."""
    if asked := asked_dtype(job.settings):
        return asked
    if device.type != "cpu":
        return best_dtype(device)
    if not job.resume:
        return torch.bfloat16 if _gains_from_bfloat16(job) else torch.float32
    began_with = read_json(job.resume / HISTORY).get("cpu_dtype") or "float32"
    if began_with == "bfloat16" and not cpu_has_bfloat16():
        notices.append(
            "This training began in bfloat16, which this processor can only emulate, so it went on slowly. "
            "`train.dtype: float32` starts again at this processor's full speed."
        )
    kept: torch.dtype = getattr(torch, began_with)
    return kept


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _gains_from_bfloat16(job: Job) -> bool:
    width = text_config(read_json(job.inputs["weights"] / CONFIG)).get("hidden_size", 0)
    is_one_machine = job.settings.nodes == 1  # the others' processors may differ
    return cpu_has_bfloat16() and width >= _NARROWEST and is_one_machine
