"""What torchrun starts, once for each process. Events go to the launcher as files, which appear whole."""

import itertools
import os
import sys
import threading
import time
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import record

from tunelathe.errors import TunelatheError
from tunelathe.files import write_json
from tunelathe.train.distributed.parallel import World
from tunelathe.train.job import Hooks, Job, NonFiniteError, ShrinkError, StoppedError
from tunelathe.train.loop import Training

JOB, STOP, EVENTS = "job.json", "stop", "events"


def join_world() -> World:
    device, local_rank = torch.device("cpu"), int(os.environ["LOCAL_RANK"])
    if torch.cuda.is_available():
        device = torch.device("cuda", local_rank)
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return World(device, dist.get_rank(), dist.get_world_size(), local_rank)


def leave_world() -> NoReturn:
    """Wait for the others, and exit without freeing anything.

    DDP's model has the last hold on the process group. Freeing it keeps the GIL while it waits for gloo's threads, and
    one of those may need the GIL to free its last tensor.
    """
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)


def main(folder: Path) -> int:
    world, numbers = join_world(), itertools.count()

    def emit(kind: str, **facts: Any) -> None:
        if world.local_rank == 0 or kind in ("shrink", "error"):
            write_json(folder / EVENTS / f"{next(numbers):012d}-{world.rank}.json", {"kind": kind} | facts)

    hooks = Hooks(
        progress=lambda event: emit("progress", **vars(event)),
        checkpoint=lambda step, path: emit("checkpoint", step=step, folder=str(path)),
        should_stop=(folder / STOP).exists,
    )
    try:
        training = Training(Job.model_validate_json((folder / JOB).read_bytes()), world, hooks)
        emit("done", metrics=training.run(), notices=training.notices)
    except StoppedError:
        emit("stopped")
    except NonFiniteError as error:
        emit("non-finite", step=error.step, examples=error.examples)
    except ShrinkError:
        emit("shrink")
        return 1  # which makes torchrun end the others, who are waiting for this one
    except TunelatheError as error:
        emit("error", message=str(error), exit_code=error.exit_code)
        return 1
    leave_world()


def die_with_launcher() -> None:
    """Exit when torchrun does.

    torchrun gives each process a group of its own, which killing torchrun's group would not reach.
    """
    launcher = os.getppid()

    def watch() -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    die_with_launcher()
    sys.exit(record(main)(Path(sys.argv[1])))  # so that torchrun's summary ends with the cause of a crash
