"""Trains in several processes through torchrun, and passes on what they report."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tunelathe.errors import InputError, TunelatheError
from tunelathe.files import read_json
from tunelathe.process import Program, free_port
from tunelathe.progress import Progress
from tunelathe.train.distributed import rank
from tunelathe.train.job import Hooks, Job, NonFiniteError, ShrinkError, StoppedError


def torchrun_command(processes: int) -> list[str | Path]:
    command: list[str | Path] = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return [*command, "--master-addr=127.0.0.1", f"--master-port={free_port()}"]


def torchrun_environment(processes: int) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes)), "GLOO_SOCKET_IFNAME": loopback}
    # glibc would keep FSDP's passing buffers in its heap, where the gaps between the shards add a third to the peak.
    defaults["MALLOC_MMAP_THRESHOLD_"] = str(2**22)
    return defaults | dict(os.environ)


def train_in_processes(
    job: Job, processes: int, hooks: Hooks, log: Callable[[str], None]
) -> tuple[dict[str, Any], list[str]]:
    """Train under torchrun. Returns the metrics and the notices, or raises what one process would have."""
    folder = Path(tempfile.mkdtemp(dir=job.scratch))
    (folder / rank.JOB).write_text(job.model_dump_json())
    command = [*torchrun_command(processes), "-m", rank.__name__, folder]
    endings: dict[str, dict[str, Any]] = {}
    with Program(command, env=torchrun_environment(processes), cwd=folder, on_line=log) as torchrun:
        while True:
            running = torchrun.running
            endings |= _pass_on_events(folder / rank.EVENTS, hooks)
            if not running:
                break
            if hooks.should_stop():
                (folder / rank.STOP).touch()
            time.sleep(0.1)
        if "shrink" in endings:
            raise ShrinkError
        if "stopped" in endings:
            raise StoppedError
        if event := endings.get("non-finite"):
            raise NonFiniteError(event["step"], event["examples"])
        if event := endings.get("error"):
            raise (InputError if event["exit_code"] == InputError.exit_code else TunelatheError)(event["message"])
        torchrun.wait()
    return endings["done"]["metrics"], endings["done"]["notices"]


def _pass_on_events(folder: Path, hooks: Hooks) -> dict[str, dict[str, Any]]:
    """Hand the processes' events to the hooks, and return those that end the training, by kind."""
    endings = {}
    for path in sorted(folder.glob("*.json")):
        event = read_json(path)
        path.unlink()
        if (kind := event.pop("kind")) == "progress":
            hooks.progress(Progress(**event))
        elif kind == "checkpoint":
            hooks.checkpoint(event["step"], Path(event["folder"]))
        else:
            endings[kind] = event
    return endings
