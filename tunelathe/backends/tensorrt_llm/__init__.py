"""NVIDIA TensorRT-LLM, on its PyTorch runtime (1.2 and later) and its engine runtime (1.2).

It cannot share our environment, and importing it starts MPI, so it only ever runs as a child process.
"""

import importlib.util
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tunelathe.backends.protocol import TOKENIZER_FOLDER, Backend, Capability, Checked, ModelFacts, tokenizer_folder
from tunelathe.backends.server import LOOPBACK, url_of
from tunelathe.backends.tensorrt_llm import checkpoint, commands, rules
from tunelathe.backends.tensorrt_llm.bench import run_bench
from tunelathe.backends.tensorrt_llm.gpus import compute_capability
from tunelathe.backends.tensorrt_llm.installation import (
    BUILT_WITH,
    HOW_TO_GET_GPTQMODEL,
    Installation,
    drive,
    gptqmodel_version,
)
from tunelathe.backends.tensorrt_llm.session import TensorRtSession
from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import files_under, link_or_copy, read_json, write_json
from tunelathe.inference.session import Capacity, Session
from tunelathe.models.folder import CONFIG, GENERATION_CONFIG, copy_tokenizer
from tunelathe.models.portable import make_portable
from tunelathe.models.skeleton.model import Weight, elements
from tunelathe.process import check_port, free_port
from tunelathe.progress import Progress
from tunelathe.recipe.engines import TensorRtLlm
from tunelathe.site.machine import Machine, Place, Tools
from tunelathe.work.base import Context, Inputs
from tunelathe.work.defaults import Defaults
from tunelathe.work.kinds import Toolchain

_BUILD_SECONDS = 12 * 3600
_HOW_TO_GET_MODELOPT = "Install it with `pip install nvidia-modelopt`."


class TensorRtBackend(Backend[TensorRtLlm]):
    has_probabilities = False
    queues = True
    time = staticmethod(run_bench)

    def check(self, engine: TensorRtLlm, model: ModelFacts, place: Place) -> Checked[TensorRtLlm]:
        try:
            target = _target(place)
        except TunelatheError as error:
            # What is wrong with the recipe on any machine is worth knowing on this one too.
            anywhere = rules.settle(engine, model, rules.ANY_TARGET)
            return Checked(engine, [str(error), *rules.problems(anywhere, model, rules.ANY_TARGET)])
        engine = rules.settle(engine, model, target)
        problems = rules.problems(engine, model, target)
        if not problems and not place.pool:
            problems = _missing_quantizers(engine, place.machine.tools)
        ranks = engine.tensor_parallel * engine.pipeline_parallel
        if place.pool and ranks > (place.machine.gpus or ranks):
            problems.append(f"Its parallelism needs {ranks} GPUs, and {place.pool} has {place.machine.gpus}. Lower it.")
        return Checked(engine, problems, Toolchain(version=target.version, gpu=target.gpu))

    def estimate_bytes(self, engine: TensorRtLlm, weights: list[Weight]) -> float:
        """Estimate the engine's size.

        Embeddings and the output layer stay in 16 bits. Four-bit weights carry a scale for each small group.
        """
        each = (
            2.0 if engine.quantization == "none" else 1.0 if engine.quantization in ("w8a16", "fp8", "int8") else 0.55
        )
        return each * elements(weights, "linear") + 2 * elements(weights, "embedding", "head", "other")

    def longest_sequence(self, engine: TensorRtLlm, config: Mapping[str, Any]) -> tuple[int | None, str]:
        name = min("max_seq_len", "max_num_tokens", key=lambda key: getattr(engine, key))
        return getattr(engine, name), f", or raise its {name}"

    def running_problems(self, place: Place, built_at: Place) -> list[str]:
        if _declared_version(built_at) in (None, _declared_version(place)):
            return []
        return [f"{built_at.pool} builds it and {place.pool} measures it. Give both one `tensorrt_llm`."]

    def check_toolchain(self, toolchain: Toolchain | None, machine: Machine) -> None:
        assert toolchain is not None
        Installation.find(machine.tools).require(
            toolchain, "This step was planned for", "Correct the pool's `tensorrt_llm` and `gpu`, or its workers."
        )

    def hardware(self, place: Place, toolchain: Toolchain | None) -> str:
        assert toolchain is not None
        return toolchain.gpu

    def checkpoint_of(self, engine: TensorRtLlm) -> TensorRtLlm:
        kept = {"runtime", "quantization", "dtype", "group_size"}
        if engine.runtime == "engine":
            kept |= {"kv_cache", "tensor_parallel", "pipeline_parallel"}
        if self.calibrates(engine):
            kept |= {"kv_cache", "calibration_rows"}
        return TensorRtLlm(**engine.model_dump(include=kept))

    def calibrates(self, engine: TensorRtLlm) -> bool:
        return rules.MODES[engine.quantization].calibrated or (
            engine.runtime == "engine" and engine.kv_cache != "float16"
        )

    def convert(self, engine: TensorRtLlm, inputs: Inputs, target: Path, context: Context) -> dict[str, Any]:
        convert = checkpoint.for_engine if engine.runtime == "engine" else checkpoint.for_pytorch
        return convert(engine, inputs, target, context)

    def build(self, engine: TensorRtLlm, inputs: Inputs, target: Path, context: Context) -> None:
        model = inputs["model"]
        if engine.runtime == "engine":
            installation = Installation.find(context.machine.tools)
            context.progress(Progress("building"))
            arguments = commands.build(engine, inputs["checkpoint"], target, context.folder("trtllm-build"))
            installation.run(arguments, context, _BUILD_SECONDS)
            commands.require_ranks(engine, target, "engine", "trtllm-build")
            copy_tokenizer(model, target / TOKENIZER_FOLDER)
            link_or_copy(model / CONFIG, target / TOKENIZER_FOLDER / CONFIG)
            make_portable(target / TOKENIZER_FOLDER)
            _place_generation_config(target)
            write_json(target / BUILT_WITH, installation.toolchain.model_dump())
        else:
            for name, path in files_under(inputs["checkpoint"]).items():
                link_or_copy(path, target / name)
        options = commands.options(engine, reuse=rules.reuses_blocks(read_json(model / CONFIG)))
        commands.write_options(options, target / commands.OPTIONS_FILE)
        context.progress(Progress("proving that it loads"))
        with self.open_session(engine, target, context, Capacity()) as session:
            session.generate([[0]], 1)

    def write_defaults(self, folder: Path, defaults: Defaults) -> None:
        _place_generation_config(folder)

    @contextmanager
    def open_session(
        self, engine: TensorRtLlm, folder: Path, context: Context, capacity: Capacity
    ) -> Iterator[Session]:
        installation = Installation.able_to_load(folder, context.machine.tools)
        tokenizer = tokenizer_folder(folder)
        stop_ids = read_json(tokenizer / GENERATION_CONFIG)["eos_token_id"]

        def encode(texts: list[str]) -> Any:
            return drive(installation.environment, "encode", {"tokenizer": tokenizer, "texts": texts}, context, 1800)

        options_file = Path(tempfile.mkdtemp(dir=context.scratch, prefix="serve-"), commands.OPTIONS_FILE)
        commands.write_options(commands.serving_options(folder), options_file)
        port = free_port()
        url = url_of(LOOPBACK, port)
        check_port(LOOPBACK, port)  # or the health check might be answered by someone else's server
        with installation.serve(commands.serve(engine, folder, options_file, LOOPBACK, port), url, context) as server:
            yield TensorRtSession(url, stop_ids, server, engine, installation.version, encode)

    def capabilities(self, tools: Tools) -> list[Capability]:
        try:
            target = Installation.find(tools).target
            usable = not (problems := rules.toolchain_problems(TensorRtLlm(runtime="pytorch"), target))
            found = f"TensorRT-LLM {target.version} on {target.gpu}"
            runtimes = [
                Capability("runtime: pytorch", usable, found if usable else problems[0]),
                Capability("runtime: engine", usable and target.builds, found if target.builds else rules.NO_ENGINES),
            ]
        except TunelatheError as error:
            runtimes = [Capability("runtime: pytorch, engine", False, str(error))]
        gptqmodel = gptqmodel_version(tools)
        return [
            *runtimes,
            Capability(
                "quantize for pytorch", _has_modelopt(), "ModelOpt" if _has_modelopt() else _HOW_TO_GET_MODELOPT
            ),
            Capability("w4a16_gptq", bool(gptqmodel), f"gptqmodel {gptqmodel}" if gptqmodel else HOW_TO_GET_GPTQMODEL),
        ]

    def trial_engines(self, tools: Tools) -> list[TensorRtLlm]:
        target = Installation.find(tools).target
        quantized = "w4a16_awq" if (target.capability or 0) < rules.MODES["fp8"].capability else "fp8"
        trials = [
            TensorRtLlm.model_validate({"runtime": runtime, "quantization": mode, "name": f"{runtime}-{mode}"})
            for runtime in (("engine", "pytorch") if target.builds else ("pytorch",))
            for mode in ("none", quantized)
        ]
        return [trial for trial in trials if not _missing_quantizers(trial, tools)]


def _declared_version(place: Place) -> str | None:
    return place.machine.toolchains.get("tensorrt-llm")


def _target(place: Place) -> rules.Target:
    """The toolchain and the GPU at a place.

    This machine is looked at. A pool is taken at its word, and its workers check that.
    """
    if not place.pool:
        return Installation.find(place.machine.tools).target
    version, gpu = _declared_version(place), place.machine.gpu
    if not (version and gpu):
        raise InputError(
            f"The pool {place.pool} must say what its engines are tied to. "
            "In the site file give it both, as in `tensorrt_llm: 1.2.1` and `gpu: H100`."
        )
    return rules.Target(version, rules.generation(version) < (1, 3), gpu, compute_capability(gpu), place.machine.gpus)


def _place_generation_config(built: Path) -> None:
    """trtllm-serve takes its stop tokens from beside the engine, not from the tokenizer's folder."""
    write_json(built / GENERATION_CONFIG, read_json(tokenizer_folder(built) / GENERATION_CONFIG))


def _has_modelopt() -> bool:
    return importlib.util.find_spec("modelopt") is not None


def _missing_quantizers(engine: TensorRtLlm, tools: Tools) -> list[str]:
    if engine.quantization == "w4a16_gptq" and not gptqmodel_version(tools):
        return [f"w4a16_gptq needs gptqmodel. {HOW_TO_GET_GPTQMODEL}"]
    if engine.runtime == "pytorch" and engine.quantization != "none" and not _has_modelopt():
        return [f"Quantizing for the PyTorch runtime needs NVIDIA ModelOpt. {_HOW_TO_GET_MODELOPT}"]
    return []


BACKEND = TensorRtBackend()
