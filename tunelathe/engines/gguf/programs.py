"""Finds and runs llama.cpp's own programs."""

import os
import shutil
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from tunelathe.engines.gguf.families import context_lengths
from tunelathe.engines.session import Capacity
from tunelathe.errors import InputError
from tunelathe.process import Program, run_program
from tunelathe.progress import Progress
from tunelathe.site.machine import Tools
from tunelathe.work.base import Context

CONTEXT_FILE = "context.json"
MODEL_FILE = "model.gguf"
IMPORTANCE_FILE = "imatrix.gguf"
HOW_TO_GET = (
    "Install llama.cpp (`conda install -c conda-forge llama.cpp` or `brew install llama.cpp`), "
    "and put it on PATH or name its folder as tools.llama_cpp in the site file."
)

_SECONDS = 12 * 3600
_IMPORTANCE_ROWS = 512
_CHUNK_TOKENS = 512
_MOST_CHUNKS = 32


def locate(name: str, tools: Tools) -> str | None:
    found = shutil.which(name, path=tools.llama_cpp)
    return found and str(Path(found).absolute())


def measure_importance(model: Path, train: Path, checkpoint: Path, context: Context) -> dict[str, Any]:
    """Write the importance matrix, which says which weights matter most on the training rows."""
    from tunelathe.engines.calibration import calibration_rows
    from tunelathe.engines.gguf.writer import full_config
    from tunelathe.models.tokenizer import ChatTokenizer

    rows, tokenizer = calibration_rows(train, _IMPORTANCE_ROWS), ChatTokenizer(model)
    chunk = min(_CHUNK_TOKENS, context_lengths(full_config(model))[0])
    tokens = sum(len(row.input_ids) for row in rows)
    repeats = -(-3 * chunk // tokens)  # the program wants two whole chunks
    text = "".join(tokenizer.decode(row.input_ids) for row in rows) * repeats
    (context.scratch / "training-rows.txt").write_bytes(text.encode())
    context.progress(Progress("measuring which weights matter"))
    arguments = ["-m", checkpoint / MODEL_FILE, "-f", "training-rows.txt", "-o", checkpoint / IMPORTANCE_FILE]
    options = ["-c", str(chunk), "--chunks", str(_MOST_CHUNKS), "--parse-special", "--no-escape", "--no-ppl"]
    _run("llama-imatrix", [*arguments, *options, *_threads()], context.scratch, context)
    return {"calibration_tokens": min(tokens, chunk * _MOST_CHUNKS)}


def quantize(checkpoint: Path, target: Path, quantization: str, context: Context) -> None:
    context.progress(Progress(f"quantizing to {quantization}"))
    _run(
        "llama-quantize", ["--imatrix", IMPORTANCE_FILE, MODEL_FILE, target, quantization.upper()], checkpoint, context
    )


def server(
    folder: Path, context: Context, port: int, key: str, capacity: Capacity, tokens: int
) -> AbstractContextManager[Program]:
    """Start llama-server on loopback, for requests that hold `key`. Only the slots keep old prompts."""
    from tunelathe.engines.server import LOOPBACK, running_server

    settings: dict[str, object] = {
        "N_PARALLEL": capacity.at_once,
        "CTX_SIZE": capacity.at_once * tokens,
        "CACHE_RAM": 0,
    }
    if not capacity.is_cold:
        settings |= {"SPEC_TYPE": "ngram-simple"}  # from the request's own text: other kinds learn across requests
    if capacity.served_as:
        settings |= {"CTX_SIZE": tokens} | ({"KV_UNIFIED": 1} if shares_context(capacity) else {})
    env = {f"LLAMA_ARG_{name}": str(value) for name, value in settings.items()}
    env |= (dict(os.environ) if capacity.served_as else _without_user_settings()) | {"LLAMA_API_KEY": key}
    command = [_require("llama-server", context), "--model", str(folder / MODEL_FILE), "--offline", *_threads()]
    command += ["--host", LOOPBACK, "--port", str(port), "--alias", capacity.served_as or "tuned"]
    return running_server(command, LOOPBACK, port, env, context.log)


def shares_context(capacity: Capacity) -> bool:
    """Whether the server's slots share one context, as is llama-server's way unless it is told how many to have."""
    return bool(capacity.served_as) and "LLAMA_ARG_N_PARALLEL" not in os.environ


def _run(name: str, arguments: list[Any], cwd: Path, context: Context) -> None:
    """Run one of llama.cpp's programs.

    These programs record the names of their input files in what they write, so those are given from `cwd`.
    """
    command = [_require(name, context), *arguments]
    run_program(command, timeout=_SECONDS, env=_without_user_settings(), cwd=cwd, on_line=context.log)


def _require(name: str, context: Context) -> str:
    if path := locate(name, context.machine.tools):
        return path
    raise InputError(f"This machine has no {name}. {HOW_TO_GET}")


def _without_user_settings() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if not name.startswith(("LLAMA_ARG_", "LLAMA_API_KEY"))}


def _threads() -> list[str]:
    """The options that give llama.cpp the same limit on threads that torch heeds."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return ["--threads", limit] if limit.isdigit() else []
