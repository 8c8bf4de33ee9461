"""Tells whether a build of llama.cpp uses this processor's vector instructions. One that does not is far slower."""

import contextlib
import re
import tempfile

from tunelathe.backends.gguf.programs import without_user_settings
from tunelathe.errors import TunelatheError
from tunelathe.hardware import cpu_flags
from tunelathe.process import run_program

HOW_TO_BUILD = (
    "Take a build from llama.cpp's own releases, or build it here with `cmake -B build && cmake --build build`."
)
_FLAGS = {"AVX2": "avx2", "AVX512": "avx512f", "AVX512_VNNI": "avx512_vnni", "DOTPROD": "asimddp"}
"""Those that matter most to quantized products, by llama.cpp's name and Linux's."""
_SECONDS = 30


def instruction_sets(server: str) -> list[str] | None:
    """Those that a llama-server says it uses on the CPU, if it says."""
    lines: list[str] = []
    # It lists them as it starts, and then fails for want of a model.
    with tempfile.TemporaryDirectory() as empty, contextlib.suppress(TunelatheError):
        command = [server, "--model", f"{empty}/none", "--offline", "--host", f"{empty}/s.sock", "-lv", "4"]
        run_program(command, timeout=_SECONDS, env=without_user_settings(empty), on_line=lines.append)
    told = [line.partition("CPU :")[2] for line in lines if "system_info" in line and "CPU :" in line]
    return re.findall(r"(\w+) = 1\b", told[0]) if told else None


def unused(used: list[str]) -> list[str]:
    """This processor's instruction sets that are not among those."""
    return [name for name, flag in _FLAGS.items() if flag in cpu_flags() and name not in used]
