"""Quantizes with NVIDIA ModelOpt for the PyTorch runtime. This runs in our own environment, on a GPU or without."""

import contextlib
import copy
import io
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from tunelathe.data.tokens import Sequence
from tunelathe.errors import InputError
from tunelathe.inference.agreement import agreement
from tunelathe.inference.torch_session import torch_next_tokens
from tunelathe.models.load import best_device
from tunelathe.progress import Progress
from tunelathe.recipe.engines import TensorRtLlm
from tunelathe.work.base import Context

_FIDELITY_ROWS, _FIDELITY_TOKENS = 8, 32


def export_quantized(
    engine: TensorRtLlm, preset: str, folder: Path, rows: list[Sequence], target: Path, context: Context
) -> dict[str, Any] | None:
    """Quantize a model with ModelOpt, and export it.

    Returns how closely the simulated quantized model follows the unquantized one, where that can be run.
    """

    try:
        from modelopt.torch import export, quantization
    except ModuleNotFoundError as error:
        raise InputError("This machine lacks ModelOpt. Install it with `pip install nvidia-modelopt`.") from error

    device = best_device()
    model: Any = AutoModelForCausalLM.from_pretrained(
        folder, dtype=getattr(torch, engine.dtype), device_map="auto" if device.type == "cuda" else None
    ).eval()
    simulates = device.type == "cuda" or not preset.startswith("NVFP4")
    probes = [_prompt_and_answer(row) for row in rows[:_FIDELITY_ROWS]] if simulates else []
    expected = [torch_next_tokens(model, *probe) for probe in probes]

    @torch.no_grad()
    def calibrate(calibrating: Any) -> None:
        for done, row in enumerate(rows):
            context.progress(Progress("calibrating", done, len(rows), "row"))
            calibrating(input_ids=torch.tensor([row.input_ids], device=model.device), use_cache=False)

    config = _with_group_size(copy.deepcopy(getattr(quantization, preset)), engine.group_size)
    if engine.kv_cache == "float8":
        config["quant_cfg"] += copy.deepcopy(quantization.FP8_KV_CFG["quant_cfg"])
    with contextlib.redirect_stdout(_Log(context.log)):
        quantization.quantize(model, config, calibrate)
        actual = [torch_next_tokens(model, *probe) for probe in probes]
        context.progress(Progress("exporting"))
        with torch.inference_mode():
            export.export_hf_checkpoint(model, export_dir=target)
    return agreement(zip(expected, actual, strict=True)) if probes else None


def _prompt_and_answer(row: Sequence) -> tuple[list[int], list[int]]:
    start = row.trained.index(True) if any(row.trained) else len(row.input_ids) - 1
    return row.input_ids[:start], row.input_ids[start : start + _FIDELITY_TOKENS]


def _with_group_size(config: Any, size: int | None) -> Any:
    if size and isinstance(config, dict | list):
        if isinstance(config, dict) and config.get("block_sizes"):
            config["block_sizes"][-1] = size
        for part in config.values() if isinstance(config, dict) else config:
            _with_group_size(part, size)
    return config


class _Log(io.StringIO):
    """A stream that sends what ModelOpt prints to the step's log."""

    def __init__(self, log: Callable[[str], None]) -> None:
        super().__init__()
        self._log = log

    def write(self, text: str) -> int:
        if text.strip():
            self._log(text.rstrip())
        return len(text)
