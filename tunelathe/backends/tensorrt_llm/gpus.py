"""NVIDIA GPUs: which this machine has, and what a pool's declared model can do."""

import re
import shutil
from dataclasses import dataclass

from tunelathe.process import ProgramError, output_of

# The first match wins, so that "RTX 6000 Ada" and "Quadro RTX 5000" are not taken for others.
_CAPABILITIES = {
    r"Ada|L4|L20|L40S?|RTX ?40\d0": 8.9,
    r"T4|Quadro RTX|TITAN RTX|RTX ?20\d0": 7.5,
    r"RTX PRO|RTX ?50[5-9]0D?": 12.0,
    r"GB10": 12.1,
    r"G?B300": 10.3,
    r"G?B[12]00": 10.0,
    r"H20|H[128]00|GH200": 9.0,
    r"A30|A[18]00": 8.0,
    r"A2|A10G?|A16|A40|A[2-6][05]00|RTX ?30\d0": 8.6,
    r"V100S?": 7.0,
    r"P100|P40|P4": 6.0,
}


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: float | None


def local_gpus() -> list[Gpu]:
    if not shutil.which("nvidia-smi"):
        return []
    try:
        lines = output_of(["nvidia-smi", "--query-gpu=name,compute_cap", "--format=csv,noheader"], timeout=60)
    except ProgramError:  # it is installed, and there is no driver or device
        return []
    gpus = []
    for line in lines:
        name, _, capability = (part.strip() for part in line.partition(","))
        gpus.append(Gpu(name, float(capability) if re.fullmatch(r"\d+\.\d+", capability) else compute_capability(name)))
    return gpus


def compute_capability(name: str) -> float | None:
    return next((value for models, value in _CAPABILITIES.items() if _has_word(models, name)), None)


def is_model(declared: str, name: str) -> bool:
    """Whether a GPU's name has a model in it, by whole words: an A10 is no A100."""
    return _has_word(re.escape(declared), name)


def _has_word(pattern: str, name: str) -> bool:
    return re.search(rf"(?<![a-z0-9])(?:{pattern})(?![a-z0-9])", name, re.IGNORECASE) is not None
