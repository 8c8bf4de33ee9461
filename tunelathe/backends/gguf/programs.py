"""Finds and runs llama.cpp's own programs."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tunelathe.backends.calibration import calibration_rows
from tunelathe.backends.gguf.families import context_lengths
from tunelathe.backends.server import started_server
from tunelathe.errors import InputError
from tunelathe.inference.session import Capacity
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.process import Program, run_program
from tunelathe.progress import Progress
from tunelathe.site.machine import Tools
from tunelathe.work.base import Context

CONTEXT_FILE = "context.json"
MODEL_FILE = "model.gguf"
IMPORTANCE_FILE = "imatrix.gguf"
HOW_TO_GET = (
    "Install llama.cpp (from its own releases, with `brew install llama.cpp`, or from conda-forge), "
    "and put it on PATH or name its folder as tools.llama_cpp in the site file."
)
USUAL_SLOTS = 8

_SYSTEM_SETTINGS = Path("/etc/llama.cpp/config.ini")
_LONGEST_SOCKET_FOLDER = 70  # a socket's whole path has room for about 100 bytes
_USUAL_BATCH = 2048
_SECONDS = 12 * 3600
_IMPORTANCE_ROWS = 512
_CHUNK_TOKENS = 512
_MOST_CHUNKS = 32


def locate(name: str, tools: Tools) -> str | None:
    found = shutil.which(name, path=tools.llama_cpp)
    return found and str(Path(found).absolute())


def measure_importance(model: Path, train: Path, checkpoint: Path, context: Context) -> dict[str, Any]:
    """Write the importance matrix, which says which weights matter most on the training rows."""
    from tunelathe.backends.gguf.writer import full_config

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


@contextlib.contextmanager
def server(folder: Path, context: Context, key: str, capacity: Capacity, tokens: int) -> Iterator[tuple[Path, Program]]:
    """Start llama-server with a context of `tokens` for all its slots. Only the slots keep old prompts.

    It listens on a socket in a folder that is this user's alone, so neither another user nor a web page can reach it.
    """
    settings: dict[str, object] = {"N_PARALLEL": capacity.at_once or USUAL_SLOTS, "CTX_SIZE": tokens, "CACHE_RAM": 0}
    settings["SPEC_TYPE"] = "none"  # it does not compute a drafted token's probability
    if capacity.served_as:
        # A slot whose prompt has to wait for the next batch would keep its last conversation in the shared context.
        settings |= {"KV_UNIFIED": 1, "BATCH": max(tokens, _USUAL_BATCH)}
    own = {f"LLAMA_ARG_{name}": str(value) for name, value in settings.items()} | {"LLAMA_API_KEY": key}
    _note_system_settings(context)
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_SOCKET_FOLDER
    with tempfile.TemporaryDirectory(prefix="tunelathe-", dir=None if is_short else "/tmp") as private:
        address = Path(private, "llama.sock")
        command = [_require("llama-server", context), "--model", str(folder / MODEL_FILE), "--offline", *_threads()]
        command += ["--host", str(address), "--alias", capacity.served_as or "tuned"]
        with started_server(command, address, without_user_settings(private) | own, context.log) as program:
            yield address, program


def _run(name: str, arguments: list[Any], cwd: Path, context: Context) -> None:
    """Run one of llama.cpp's programs.

    These programs record the names of their input files in what they write, so those are given from `cwd`.
    """
    command = [_require(name, context), *arguments]
    _note_system_settings(context)
    with tempfile.TemporaryDirectory(dir=context.scratch) as empty:
        run_program(command, timeout=_SECONDS, env=without_user_settings(empty), cwd=cwd, on_line=context.log)


def _require(name: str, context: Context) -> str:
    if path := locate(name, context.machine.tools):
        return path
    raise InputError(f"This machine has no {name}. {HOW_TO_GET}")


def without_user_settings(empty_folder: str) -> dict[str, str]:
    """The environment without llama.cpp's own variables or the user's config.ini, which could change a scored reply."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    return kept | {"XDG_CONFIG_HOME": empty_folder}


def _note_system_settings(context: Context) -> None:
    """No option or variable keeps llama.cpp from reading this file."""
    notice = (
        f"Recent builds of llama.cpp apply {_SYSTEM_SETTINGS}, where a setting such as a cache type changes replies "
        "and speed. Remove it for figures that hold on other machines."
    )
    if os.access(_SYSTEM_SETTINGS, os.R_OK) and notice not in context.notices:
        context.notices.append(notice)


def _threads() -> list[str]:
    """The options that give llama.cpp the same limit on threads that torch heeds."""
    limit = os.environ.get("OMP_NUM_THREADS", "")
    return ["--threads", limit] if limit.isdigit() else []
