"""ONNX Runtime on the CPU. A generator's graph comes from onnxruntime-genai's builder."""

import importlib.metadata
import itertools
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunelathe.backends.calibration import calibration_rows
from tunelathe.backends.onnx.names import GENAI_CONFIG
from tunelathe.backends.onnx.shortcuts import remove_unshareable, write_shortcuts
from tunelathe.backends.protocol import Backend, Capability, Checked, ModelFacts
from tunelathe.data.tokens import Sequence
from tunelathe.files import read_json, write_json
from tunelathe.inference.session import BATCH_SIZE, Capacity, Session
from tunelathe.models.encoder_folder import is_classifier
from tunelathe.models.folder import CONFIG, GENERATION_CONFIG, copy_tokenizer
from tunelathe.models.portable import portable_copy, rope_of, text_config, window_of
from tunelathe.models.skeleton.model import Weight, elements
from tunelathe.process import Program
from tunelathe.progress import Progress
from tunelathe.recipe.engines import Onnx
from tunelathe.site.machine import Place, Tools
from tunelathe.work.base import Context, Inputs
from tunelathe.work.defaults import DEFAULTS_FILE, Defaults

# Each has been compared with torch. The builder takes more: it fails on Gemma 4 and SmolLM3, and gets OLMo wrong.
ARCHITECTURES = ("Gemma", "Gemma2", "Gemma3", "Granite", "Llama", "Mistral", "Phi", "Phi3", "Qwen2", "Qwen3")
WRAPPERS = ("Qwen3_5ForConditionalGeneration",)
"""Those whose text model the builder takes out itself."""
_ROPE_TYPES = ("default", "llama3", "longrope")  # it gets `linear` wrong, and fails on `yarn`
# The builder copies the base model's way of decoding, and an engine is measured greedily.
_GREEDY = {"do_sample": False, "num_beams": 1, "temperature": 1.0, "top_k": 1, "top_p": 1.0, "repetition_penalty": 1.0}
_GREEDY |= {"no_repeat_ngram_size": 0, "min_length": 0, "num_return_sequences": 1}
_MOST_SLOTS = 64
_BUILD_SECONDS = 4 * 3600
_BYTES_PER_WEIGHT = {"w8a8": 1.005, "int8": 1.0625, "int4": 0.64}  # with their scales
_BUILDER_OPTIONS = {
    "w8a8": ["shared_embeddings=false"],
    "int8": ["block_size=64"],  # with VNNI, a tenth faster than the builder's 32
    "int4": ["algo_config=k_quant"],
}
_CALIBRATION_ROWS, _CALIBRATION_TOKENS, _SHORTCUT_ROWS = 32, 2048, 2000


def builder_arguments(engine: Onnx, model: Path, target: Path, cache: Path) -> list[str | Path]:
    precision = "fp32" if engine.quantization in ("none", "w8a8") else engine.quantization
    options = ["hf_token=false", "hf_remote=false", "windowed_kv_cache=false"]  # with it, long prompts fail
    options += _BUILDER_OPTIONS.get(engine.quantization, [])
    return ["-i", model, "-o", target, "-c", cache, "-p", precision, "-e", "cpu", "--extra_options", *options]


def _for_builder(config: dict[str, Any]) -> dict[str, Any]:
    """Rewrite a config for the builder.

    The builder reads RoPE's settings from one flat mapping, and knows none of transformers' defaults for them.
    """
    if config.get("model_type") == "gemma3_text":
        config["rope_parameters"] |= rope_of(config) | {"rope_local_base_freq": config["rope_local_base_freq"]}
        del config["rope_scaling"]
    elif config.get("model_type") == "qwen3_5":
        rope = rope_of(text := text_config(config))
        pairs = int(text.get("head_dim", 256) * rope.get("partial_rotary_factor", 0.25)) // 2
        sections = [(pairs + 2 - axis) // 3 for axis in range(3)]  # text has one position on all three axes
        text["rope_parameters"] = rope | {"mrope_section": sections, "mrope_interleaved": True}
    return config


def _calibration(rows: list[Sequence], longest: int) -> list[list[int]]:
    """As many rows as hold enough tokens, and at least four."""
    chosen = [row.input_ids[:longest] for row in rows[:_CALIBRATION_ROWS]]
    return chosen[: max(4, sum(total <= _CALIBRATION_TOKENS for total in itertools.accumulate(map(len, chosen))))]


def _slots_for(capacity: Capacity) -> int:
    return min(capacity.at_once or BATCH_SIZE, _MOST_SLOTS)


def _capability(what: str, *packages: str) -> Capability:
    try:
        versions = [f"{package} {importlib.metadata.version(package)}" for package in packages]
    except importlib.metadata.PackageNotFoundError:
        return Capability(what, False, f"Install it with `pip install {' '.join(packages)}`.")
    return Capability(what, True, ", ".join(versions))


class OnnxBackend(Backend[Onnx]):
    builds_from_rows = True
    queues = True

    def check(self, engine: Onnx, model: ModelFacts, place: Place) -> Checked[Onnx]:
        if model.architecture.removesuffix("ForCausalLM") not in (*ARCHITECTURES, *WRAPPERS):
            problem = f"cannot build {model.architecture}. It takes {', '.join(ARCHITECTURES)} and Qwen3.5"
        elif (scaling := rope_of(text_config(model.config))["rope_type"]) not in _ROPE_TYPES:
            problem = f"cannot build a model with {scaling} RoPE scaling"
        elif model.config.get("qk_layernorm"):
            problem = "cannot build a model with qk_layernorm"
        else:
            return Checked(engine, [])
        return Checked(engine, [f"ONNX Runtime's builder {problem}. Try `backend: gguf`."])

    def estimate_bytes(self, engine: Onnx, weights: list[Weight]) -> float:
        """Estimate the engine's size.

        The embedding has 8 bits, beside the output layer. Only int4 shares a tied one.
        """
        if engine.quantization == "none":
            return 4 * elements(weights)
        matrices = elements(weights, "linear") + (elements(weights, "head") or elements(weights, "embedding"))
        is_shared = engine.quantization == "int4" and not elements(weights, "head")
        embedding = 0 if is_shared else elements(weights, "embedding")
        return 4 * elements(weights, "other") + embedding + matrices * _BYTES_PER_WEIGHT[engine.quantization]

    def longest_sequence(self, engine: Onnx, config: Mapping[str, Any]) -> tuple[int | None, str]:
        is_right = config.get("model_type") in ("gemma2", "gemma3_text")
        return None if is_right else window_of(config), ", or choose another backend"

    def build(self, engine: Onnx, inputs: Inputs, target: Path, context: Context) -> None:
        if is_classifier(inputs["model"]):
            from tunelathe.backends.onnx.classifier import build_classifier

            build_classifier(engine, inputs["model"], target, context)
        else:
            self._build_generator(engine, inputs, target, context)

    def _build_generator(self, engine: Onnx, inputs: Inputs, target: Path, context: Context) -> None:
        built = target if engine.quantization == "none" else context.folder("built")
        model = portable_copy(inputs["model"], context.folder("model"))
        write_json(model / CONFIG, _for_builder(read_json(model / CONFIG)))
        context.progress(
            Progress("exporting" if engine.quantization == "none" else f"quantizing to {engine.quantization}")
        )
        arguments = builder_arguments(engine, model, built, context.folder("cache"))
        with Program(
            [sys.executable, "-P", "-m", "onnxruntime_genai.models.builder", *arguments],
            env=os.environ | {"HF_HUB_OFFLINE": "1", "TQDM_DISABLE": "1"},
            cwd=context.scratch,
            on_line=context.log,
        ) as builder:
            from tunelathe.backends.onnx.quantize import quantize  # while the builder, which uses one core, starts
            from tunelathe.backends.onnx.trimmed import write_trimmed

            rows = calibration_rows(inputs["train"], _SHORTCUT_ROWS)
            builder.wait(_BUILD_SECONDS)
        if built != target:
            longest = read_json(built / GENAI_CONFIG)["model"]["context_length"]
            quantize(built, target, _calibration(rows, longest) if engine.quantization == "w8a8" else None)
        write_trimmed(target)
        copy_tokenizer(model, target)
        config = read_json(target / GENAI_CONFIG)
        config["model"]["eos_token_id"] = read_json(model / GENERATION_CONFIG)["eos_token_id"]
        config["search"] |= _GREEDY
        window, _ = self.longest_sequence(engine, read_json(model / CONFIG))
        if window and window < config["model"]["context_length"]:
            config["model"]["context_length"] = config["search"]["max_length"] = window
            context.notices.append(
                f"ONNX Runtime gets this model's sliding window wrong, so the engine's context ends at {window} tokens."
            )
        write_json(target / GENAI_CONFIG, config)
        if not config["model"]["type"].startswith("qwen3_5"):  # a recurrent state cannot be taken back
            write_shortcuts(engine, rows, Defaults(**read_json(inputs["defaults"] / DEFAULTS_FILE)), target)

    def write_defaults(self, folder: Path, defaults: Defaults) -> None:
        remove_unshareable(folder)

    @contextmanager
    def open_session(self, engine: Onnx, folder: Path, context: Context, capacity: Capacity) -> Iterator[Session]:
        if is_classifier(folder):
            from tunelathe.backends.onnx.label_session import OnnxLabelSession

            yield OnnxLabelSession(folder, capacity.at_once)
        elif capacity.served_as:
            from tunelathe.backends.onnx.worker import worker_session

            with worker_session(folder, _slots_for(capacity), context.log) as session:
                yield session
        else:
            from tunelathe.backends.onnx.session import OnnxSession

            yield OnnxSession(folder, _slots_for(capacity))

    def capabilities(self, tools: Tools) -> list[Capability]:
        return [
            _capability("int8, w8a8, int4, none", "onnxruntime-genai", "onnx-ir"),
            _capability("serving a built engine", "onnxruntime"),
        ]

    def trial_engines(self, tools: Tools) -> list[Onnx]:
        return [Onnx()]


BACKEND = OnnxBackend()
