"""Turns the merged model into the checkpoint that each runtime starts from."""

from pathlib import Path
from typing import Any

from tunelathe.backends.calibration import calibration_rows, calibration_texts
from tunelathe.backends.tensorrt_llm.commands import require_ranks
from tunelathe.backends.tensorrt_llm.installation import Installation, drive, gptqmodel_environment
from tunelathe.backends.tensorrt_llm.rules import KV_CACHES, MODES
from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import read_json, write_json
from tunelathe.models.folder import CONFIG, WEIGHT_INDEX, copy_tokenizer
from tunelathe.models.portable import make_portable, portable_copy
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.progress import Progress
from tunelathe.recipe.engines import TensorRtLlm
from tunelathe.work.base import Context, Inputs

_SECONDS = 24 * 3600


def for_engine(engine: TensorRtLlm, inputs: Inputs, target: Path, context: Context) -> dict[str, Any]:
    """A TensorRT-LLM checkpoint: config.json, and the weights of each rank."""
    model = portable_copy(inputs["model"], context.folder("handed-over"))
    rows = calibration_rows(inputs["train"], engine.calibration_rows) if "train" in inputs else []
    asked = {"quant_algo": MODES[engine.quantization].algorithm, "kv_cache_quant_algo": KV_CACHES[engine.kv_cache]}
    quantization: dict[str, Any] = asked | ({"group_size": engine.group_size} if engine.group_size else {})
    job: dict[str, Any] = {"target": target, "dtype": engine.dtype, "quantization": quantization, "rows": []}
    job |= {"tp_size": engine.tensor_parallel, "pp_size": engine.pipeline_parallel}
    if engine.quantization == "w4a16_gptq":
        model = _with_gptq(engine, model, [row.input_ids for row in rows], context)
        quantization |= {"has_zero_point": True, "pre_quant_scale": False}
    elif rows:
        job |= {"rows": [row.input_ids for row in rows], "texts": calibration_texts(rows, ChatTokenizer(model))}
    context.progress(Progress("converting"))
    drive(Installation.find(context.machine.tools).environment, "convert", job | {"model": model}, context, _SECONDS)
    require_ranks(engine, target, "safetensors", "TensorRT-LLM's converter")
    _require_quantization(read_json(target / CONFIG), asked, "TensorRT-LLM")
    return {"calibration_rows": len(rows)}


def for_pytorch(engine: TensorRtLlm, inputs: Inputs, target: Path, context: Context) -> dict[str, Any]:
    """A Hugging Face folder in the type to compute in, since that runtime follows config.json."""
    model, mode, metrics = inputs["model"], MODES[engine.quantization], {}
    if mode.modelopt:
        from tunelathe.backends.tensorrt_llm.quantize import export_quantized
        from tunelathe.models.load import release_memory

        rows = calibration_rows(inputs["train"], engine.calibration_rows)
        fidelity = export_quantized(engine, mode.modelopt, model, rows, target, context)
        release_memory()
        metrics = {"calibration_rows": len(rows), "simulated_fidelity": fidelity}
        asked = {"quant_algo": mode.algorithm, "kv_cache_quant_algo": KV_CACHES[engine.kv_cache]}
        _require_quantization(read_json(target / "hf_quant_config.json"), asked, "ModelOpt")
    else:
        _cast(model, engine.dtype, target, context)
    copy_tokenizer(model, target)
    make_portable(target)
    return metrics


def _with_gptq(engine: TensorRtLlm, model: Path, rows: list[list[int]], context: Context) -> Path:
    context.progress(Progress("quantizing with gptqmodel"))
    target = context.folder("gptq")
    job = {"model": model, "target": target, "rows": rows, "group_size": engine.group_size}
    drive(gptqmodel_environment(context.machine.tools), "gptq", job, context, _SECONDS)
    copy_tokenizer(model, target)
    make_portable(target)
    return target


def _cast(model: Path, dtype_name: str, target: Path, context: Context) -> None:
    import torch
    from safetensors.torch import load_file, save_file

    dtype, shards, size = getattr(torch, dtype_name), sorted(model.glob("*.safetensors")), 0
    for done, shard in enumerate(shards):
        context.progress(Progress(shard.name, done, len(shards)))
        tensors = {name: t.to(dtype) if t.is_floating_point() else t for name, t in load_file(shard).items()}
        if broken := next((name for name, tensor in tensors.items() if not tensor.isfinite().all()), None):
            raise InputError(f"The model's {broken} does not fit {dtype_name}. Use `dtype: bfloat16`.")
        size += sum(tensor.nbytes for tensor in tensors.values())
        save_file(tensors, target / shard.name, metadata={"format": "pt"})
    if index := read_json(model / WEIGHT_INDEX):
        write_json(target / WEIGHT_INDEX, index | {"metadata": {"total_size": size}})
    write_json(target / CONFIG, read_json(model / CONFIG) | {"dtype": dtype_name})


def _require_quantization(config: dict[str, Any], asked: dict[str, str | None], writer: str) -> None:
    for key, value in asked.items():
        if (written := (config.get("quantization") or {}).get(key)) != value:
            raise TunelatheError(f"{writer} was asked for the {key} {value}, and wrote {written}. Choose another.")
