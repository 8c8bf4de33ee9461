"""Names this machine's processors without importing torch, because speed figures are keyed by them."""

import functools
import os
import platform
import shutil
import subprocess
from pathlib import Path

_MOST_THREADS = 16


@functools.cache
def cpu() -> str:
    """The processor's model and the number of cores that this process may use."""
    return f"{_cpu_model()}, {_allowed_processors()} cores"


def cpu_flags() -> list[str]:
    """The processor's instruction sets, as Linux names them. There are none on other systems."""
    return _cpuinfo("flags", "Features").split()


def compute_threads() -> int:
    """One thread for each real core that this process may use, unless OMP_NUM_THREADS says otherwise, as in torch."""
    import psutil

    limit, allowed = os.environ.get("OMP_NUM_THREADS", ""), _allowed_processors()
    return int(limit) if limit.isdigit() else min(allowed, psutil.cpu_count(logical=False) or allowed, _MOST_THREADS)


@functools.cache
def gpu() -> str | None:
    """The first NVIDIA GPU's name, or None without one."""
    names = _output_of("nvidia-smi", "--query-gpu=name", "--format=csv,noheader").splitlines()
    return names[0].strip() if names else None


def sign_of_a_gpu() -> str | None:
    """What shows that this machine has an NVIDIA GPU or is meant to, whether or not that works."""
    signs = {
        "nvidia-smi": shutil.which("nvidia-smi"),
        "NVIDIA's driver": Path("/dev/nvidiactl").exists(),
        "NVIDIA_VISIBLE_DEVICES set": os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "void", "none"),
    }
    return next((sign for sign, is_there in signs.items() if is_there), None)


def _allowed_processors() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _cpu_model() -> str:
    return _cpuinfo("model name") or _output_of("sysctl", "-n", "machdep.cpu.brand_string") or platform.machine()


def _cpuinfo(*names: str) -> str:
    """What Linux says of the first processor, under one of these names."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(names)), "")


def _output_of(program: str, *arguments: str) -> str:
    try:
        return subprocess.run(
            [program, *arguments], capture_output=True, text=True, timeout=30, check=True
        ).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return ""
