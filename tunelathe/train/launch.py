"""Trains in several processes through torchrun, and passes on what they report."""

import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from tunelathe.errors import InputError, TransientError, TunelatheError
from tunelathe.files import read_json
from tunelathe.process import Program, free_port
from tunelathe.progress import Progress
from tunelathe.train import rank
from tunelathe.train.distributed.nodes import Rendezvous
from tunelathe.train.job import Hooks, Job, NonFiniteError, ShrinkError, StoppedError

Outcome = tuple[dict[str, Any], list[str]]
"""A training's metrics and notices."""


def torchrun_command(processes: int, nodes: Rendezvous | None = None) -> list[str | Path]:
    command: list[str | Path] = [sys.executable, "-P", "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    return [*command, *(nodes.arguments if nodes else ["--master-addr=127.0.0.1", f"--master-port={free_port()}"])]


def torchrun_environment(processes: int, nodes: Rendezvous | None = None) -> dict[str, str]:
    interface = nodes.interface if nodes else "lo0" if sys.platform == "darwin" else "lo"
    defaults = {"OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // processes)), "GLOO_SOCKET_IFNAME": interface}
    # glibc would keep FSDP's passing buffers in its heap, where the gaps between the shards add a third to the peak.
    defaults["MALLOC_MMAP_THRESHOLD_"] = str(2**22)
    return defaults | dict(os.environ)


def train_in_processes(
    job: Job, processes: int, hooks: Hooks, log: Callable[[str], None], nodes: Rendezvous | None = None
) -> Outcome:
    """Train under torchrun. Raises what one process would have."""
    folder = Path(tempfile.mkdtemp(dir=job.scratch))
    (folder / rank.JOB).write_text(job.model_dump_json())
    command = [*torchrun_command(processes, nodes), "-m", rank.__name__, folder]
    endings: dict[str, dict[str, Any]] = {}
    with Program(command, env=torchrun_environment(processes, nodes), cwd=folder, on_line=log) as torchrun:
        while True:
            running = torchrun.running
            endings |= _pass_on_events(folder / rank.EVENTS, hooks)
            if not running:
                break
            if hooks.should_stop():
                (folder / rank.STOP).touch()
            if nodes and "done" not in endings:
                nodes.watch()
            time.sleep(0.1)
        if "shrink" in endings:
            raise ShrinkError
        if "stopped" in endings:
            raise StoppedError
        if event := endings.get("non-finite"):
            raise NonFiniteError(event["step"], event["examples"])
        if event := endings.get("error"):
            raise (InputError if event["exit_code"] == InputError.exit_code else TunelatheError)(event["message"])
        if not nodes:
            torchrun.wait()
        elif "done" not in endings:  # most often because another node died, which this one cannot tell
            raise TransientError(str(torchrun.failure("failed")))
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
