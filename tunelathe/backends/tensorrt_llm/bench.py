"""Runs `trtllm-bench`, and reads its report, after checking that it measured what it was asked to."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file

from tunelathe.backends.protocol import tokenizer_folder
from tunelathe.backends.tensorrt_llm import commands
from tunelathe.backends.tensorrt_llm.installation import Installation
from tunelathe.backends.tensorrt_llm.rules import MODES
from tunelathe.errors import InputError, TunelatheError
from tunelathe.models.folder import WEIGHTS
from tunelathe.recipe.engines import TensorRtLlm
from tunelathe.work.base import Context

BENCH_SECONDS = 3 * 3600.0


def run_bench(
    engine: TensorRtLlm, folder: Path, context: Context, prompts: list[list[int]], output_tokens: int, at_once: int
) -> dict[str, Any]:
    installation = Installation.able_to_load(folder, context.machine.tools)
    if (longest := max(map(len, prompts)) + output_tokens) > (engine.max_seq_len or longest):
        raise InputError(f"A held-out prompt and its reply take {longest} tokens. Raise the engine's max_seq_len.")
    scratch = context.folder(f"bench-{at_once}-{len(list(context.scratch.iterdir()))}")
    rows = ({"task_id": n, "input_ids": ids, "output_tokens": output_tokens} for n, ids in enumerate(prompts))
    (scratch / "requests.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    commands.write_options(commands.options(engine, batching=at_once > 1), scratch / commands.OPTIONS_FILE)
    if engine.runtime == "engine":
        _describe(folder, scratch / commands.DESCRIPTION)
    installation.run(commands.bench(engine, folder, scratch, len(prompts), at_once), context, BENCH_SECONDS)
    if not (scratch / "report.json").exists():
        raise TunelatheError(
            "trtllm-bench ended without an error, but wrote no report, as it does when interrupted. Run again."
        )
    try:
        report = json.loads((scratch / "report.json").read_bytes())
        _check(report, engine, len(prompts), context.notices)
        return _figures(report, engine)
    except (ValueError, KeyError, TypeError) as error:
        raise TunelatheError(
            f"The report of trtllm-bench {installation.version} cannot be read ({type(error).__name__}: {error}). "
            "Use 1.2 or 1.3, or measure no speed with `benchmark.concurrency: []`."
        ) from error


def _describe(built: Path, target: Path) -> None:
    """Make the Hugging Face folder that trtllm-bench wants beside an engine.

    It must hold some weights, or counting them fails. The count only sizes batches on the PyTorch runtime.
    """

    shutil.copytree(tokenizer_folder(built), target)
    save_file({"placeholder": np.zeros(1, np.float16)}, target / WEIGHTS)


def _check(report: Mapping[str, Any], engine: TensorRtLlm, requests: int, notices: list[str]) -> None:
    asked, measured = "TRT" if engine.runtime == "engine" else "Pytorch", report["engine"]["backend"]
    if str(measured).lower() != asked.lower():
        raise TunelatheError(f"trtllm-bench measured its {measured} backend, not {asked}, so its figures are not used.")
    if (finished := report["request_info"]["num_requests"]) != requests:
        raise TunelatheError(f"trtllm-bench finished {finished} of {requests} requests, so its figures are not used.")
    algorithm, reported = MODES[engine.quantization].algorithm, report["engine"].get("quantization")
    if algorithm and not str(reported).upper().endswith(algorithm):
        notices.append(f"trtllm-bench says that it measured the quantization {reported}, and we built {algorithm}.")


def _figures(report: Mapping[str, Any], engine: TensorRtLlm) -> dict[str, Any]:
    def percentiles(name: str, part: str = "streaming_metrics") -> dict[str, float]:
        return {rank: float(report[part][name][rank]) for rank in ("p50", "p90", "p99")}

    return {
        "batching": "static" if engine.scheduling == "static" else "continuous",
        "requests": report["request_info"]["num_requests"],
        "output_tokens_per_s": float(report["performance"]["system_output_throughput_tok_s"]),
        "requests_per_s": float(report["performance"]["request_throughput_req_s"]),
        "latency_ms": percentiles("request_latency_percentiles_ms", "performance"),
        "ttft_ms": percentiles("ttft_percentiles"),
        "tpot_ms": percentiles("tpot_percentiles"),
    }
