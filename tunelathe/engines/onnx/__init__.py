"""ONNX Runtime on the CPU, built by onnxruntime-genai's builder and run in this process."""

import os
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunelathe.engines.protocol import Session
from tunelathe.files import read_json, write_json
from tunelathe.models.layout import GENERATION_CONFIG, TOKENIZER_FILES
from tunelathe.process import run_program
from tunelathe.recipe.engines import Onnx
from tunelathe.site.machine import Machine
from tunelathe.work.base import Context, Inputs

_ARCHITECTURES = (
    "Gemma",
    "Gemma2",
    "Gemma3",
    "Granite",
    "Llama",
    "Mistral",
    "Olmo",
    "Phi",
    "Phi3",
    "Qwen2",
    "Qwen3",
    "SmolLM3",
)
_BUILD_SECONDS = 4 * 3600


def problems(engine: Onnx, config: Mapping[str, Any], machine: Machine) -> list[str]:
    architecture = (config.get("architectures") or ["a model that names no architecture"])[0]
    if architecture.removesuffix("ForCausalLM") in _ARCHITECTURES:
        return []
    return [f"ONNX Runtime's builder cannot build {architecture}. It takes {', '.join(_ARCHITECTURES)}."]


def build(engine: Onnx, inputs: Inputs, target: Path, context: Context) -> None:
    model = inputs["model"]
    context.progress(0, 0, f"quantizing to {engine.quantization}")
    command: list[str | Path] = [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder"]
    command += ["-i", model, "-o", target, "-c", context.folder("cache"), "-p", engine.quantization, "-e", "cpu"]
    command += ["--extra_options", "hf_token=false", "hf_remote=false"]
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"}
    run_program(command, timeout=_BUILD_SECONDS, env=environment, cwd=context.scratch, on_line=context.log)
    # The builder saves the tokenizer again, and may change how it splits text.
    for name in TOKENIZER_FILES:
        if (model / name).exists():
            shutil.copyfile(model / name, target / name)
    config = read_json(target / "genai_config.json")
    config["model"]["eos_token_id"] = read_json(model / GENERATION_CONFIG)["eos_token_id"]
    write_json(target / "genai_config.json", config)


@contextmanager
def open_session(engine: Onnx, folder: Path, context: Context) -> Iterator[Session]:
    from tunelathe.engines.onnx.session import OnnxSession

    yield OnnxSession(folder)
