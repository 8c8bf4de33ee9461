"""Where local state lives, and the variables that keep libraries private, quiet and lean."""

import atexit
import gc
import logging
import os
from datetime import UTC, datetime
from pathlib import Path

from tunelathe.permissions import private_folder

NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "ORT_DISABLE_TELEMETRY": "1",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "TRTLLM_NO_USAGE_STATS": "1",
}

_QUIET = {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_VERBOSITY": "error",
    "TQDM_DISABLE": "1",
    "TRANSFORMERS_VERBOSITY": "error",
}
# On a GPU, transformers would fetch unpinned kernels from the Hub, so a step's numbers could change under one key.
_NO_FETCHED_CODE = {"USE_HUB_KERNELS": "NO"}
# oneDNN keeps about 1 MB for each shape that it has multiplied, and each micro-batch brings some 80 new ones.
_FEW_CACHED_SHAPES = {"ONEDNN_PRIMITIVE_CACHE_CAPACITY": "160", "LRU_CACHE_CAPACITY": "160"}
_NO_PROXY = ("no_proxy", "NO_PROXY")
_LOOPBACK = ("127.0.0.1", "localhost", "::1")


def home() -> Path:
    """The folder for the cache, the default store and the database of `tunelathe up`."""
    return Path(os.environ.get("TUNELATHE_HOME") or "~/.tunelathe").expanduser().absolute()


def make_folder(folder: Path) -> Path:
    """Make a folder and its parents. The home and the folders directly in it are made for their owner alone."""
    if not folder.is_dir() and folder.is_relative_to(home()):
        private_folder(home())
        private_folder(home().joinpath(*folder.relative_to(home()).parts[:1]))
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def configure_libraries() -> None:
    """Set libraries' variables, before they are imported. The user's own stay, but loopback never goes to a proxy."""
    for name, value in (NO_TELEMETRY | _QUIET | _NO_FETCHED_CODE | _FEW_CACHED_SHAPES).items():
        os.environ.setdefault(name, value)
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it warns of a kernel that we never use
    if any(name.lower() in ("http_proxy", "https_proxy", "all_proxy") for name in os.environ):
        listed = [host for name in _NO_PROXY for host in os.environ.get(name, "").replace(",", " ").split()]
        hosts = "*" if "*" in listed else ",".join(dict.fromkeys([*listed, *_LOOPBACK]))
        os.environ.update(dict.fromkeys(_NO_PROXY, hosts))


def collect_garbage_rarely() -> None:
    """For a process of our own. At Python's usual pace, collections take a sixth of the time of large imports."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)  # or all that was imported is collected on the way out
