"""Every command line and options file that TensorRT-LLM's programs are given, for a settled engine.

1.2 lets the options file override flags and 1.3 does the reverse, so the two never disagree.
"""

from pathlib import Path
from typing import Any

import yaml

from tunelathe.backends.protocol import tokenizer_folder
from tunelathe.errors import TunelatheError
from tunelathe.recipe.engines import TensorRtLlm

OPTIONS_FILE, DESCRIPTION = "options.yaml", "description"

Arguments = list[str | Path]

_POLICIES = {
    "guaranteed_no_evict": "GUARANTEED_NO_EVICT",
    "max_utilization": "MAX_UTILIZATION",
    "static": "STATIC_BATCH",
}


def options(engine: TensorRtLlm, *, batching: bool = True, reuse: bool = False) -> dict[str, Any]:
    """`reuse` keeps the cache of a prefix that requests share. A timing does without, since its prompts may repeat."""
    values: dict[str, Any] = {
        "tensor_parallel_size": engine.tensor_parallel,
        "pipeline_parallel_size": engine.pipeline_parallel,
        "scheduler_config": {"capacity_scheduler_policy": _POLICIES[engine.scheduling]},
        "kv_cache_config": {"enable_block_reuse": reuse},
    }
    if batching:
        values |= {"max_batch_size": engine.max_batch_size, "max_num_tokens": engine.max_num_tokens}
    if engine.runtime == "pytorch":  # an engine has both built in
        values["max_seq_len"] = engine.max_seq_len
        values["kv_cache_config"]["dtype"] = "fp8" if engine.kv_cache == "float8" else "auto"
    return values


def serving_options(built: Path) -> dict[str, Any]:
    """The options that an engine was stored with, and the grammar backend that `response_format` needs.

    That is added here, so that an engine has it whenever it was built.
    """
    stored: dict[str, Any] = yaml.safe_load((built / OPTIONS_FILE).read_text())
    return stored | {"guided_decoding_backend": "xgrammar"}


def write_options(values: dict[str, Any], path: Path) -> None:
    path.write_text(yaml.safe_dump(values))


def build(engine: TensorRtLlm, checkpoint: Path, target: Path, scratch: Path) -> Arguments:
    gemm = {"nvfp4": "nvfp4", "fp8": "disable"}.get(engine.quantization, "auto")  # TensorRT fuses FP8 best by itself
    return [
        *("trtllm-build", "--checkpoint_dir", checkpoint, "--output_dir", target),
        *_limits(engine),
        *("--max_seq_len", str(engine.max_seq_len), "--gemm_plugin", gemm, "--kv_cache_type", "paged"),
        *("--use_paged_context_fmha", "enable"),  # which reusing blocks needs
        *("--output_timing_cache", scratch / "model.cache"),
    ]


def serve(engine: TensorRtLlm, folder: Path, options_file: Path, host: str, port: int) -> Arguments:
    # 1.3 deprecates --backend, and PyTorch is the default in both.
    runtime: Arguments = ["--backend", "tensorrt"] if engine.runtime == "engine" else []
    return [
        *("trtllm-serve", folder, "--tokenizer", tokenizer_folder(folder)),
        *runtime,
        *("--host", host, "--port", str(port), "--config", options_file),
        *_limits(engine),
        *("--max_seq_len", str(engine.max_seq_len)),
        *("--tp_size", str(engine.tensor_parallel), "--pp_size", str(engine.pipeline_parallel)),
    ]


def bench(engine: TensorRtLlm, folder: Path, scratch: Path, requests: int, at_once: int) -> Arguments:
    """The command for trtllm-bench.

    It reads requests.jsonl, OPTIONS_FILE and an engine's DESCRIPTION in `scratch`, and writes report.json there.
    """
    model = scratch / DESCRIPTION if engine.runtime == "engine" else folder
    arguments: Arguments = [
        *("trtllm-bench", "--model", "tuned", "--model_path", model, "--workspace", scratch),
        "latency" if at_once == 1 else "throughput",
        *("--dataset", scratch / "requests.jsonl", "--num_requests", str(requests)),
        *("--config", scratch / OPTIONS_FILE, "--report_json", scratch / "report.json"),
    ]
    if engine.runtime == "engine":  # without --backend it would ignore the engine and measure PyTorch
        arguments += ["--backend", "tensorrt", "--engine_dir", folder]
    else:
        arguments += ["--backend", "pytorch", "--max_seq_len", str(engine.max_seq_len)]
        arguments += ["--tp", str(engine.tensor_parallel), "--pp", str(engine.pipeline_parallel)]
    if at_once > 1:
        arguments += ["--streaming", "--concurrency", str(at_once), *_limits(engine)]
        if engine.scheduling != "static":  # which only the options file can say
            arguments += ["--scheduler_policy", engine.scheduling]
    return arguments


def require_ranks(engine: TensorRtLlm, folder: Path, suffix: str, writer: str) -> None:
    ranks = range(engine.tensor_parallel * engine.pipeline_parallel)
    for name in ("config.json", *(f"rank{rank}.{suffix}" for rank in ranks)):
        if not (folder / name).exists():
            raise TunelatheError(f"{writer} ended without an error, but wrote no {name}. The run's log has its output.")


def _limits(engine: TensorRtLlm) -> list[str]:
    return ["--max_batch_size", str(engine.max_batch_size), "--max_num_tokens", str(engine.max_num_tokens)]
