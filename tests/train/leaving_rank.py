"""Starts many pairs of processes that take a step under DDP and leave. On one core, gloo's threads lag the most."""

import multiprocessing
import os
import sys
from pathlib import Path

import torch
import torch._dynamo  # DDP imports it, which each process would repeat

from tunelathe.train.distributed.parallel import World, replicate
from tunelathe.train.rank import leave_world


def step_and_leave(rank, meeting):
    torch.distributed.init_process_group("gloo", init_method=meeting.as_uri(), rank=rank, world_size=2)
    model = replicate(torch.nn.Linear(8, 8))
    model(torch.ones(2, 8)).sum().backward()
    World(torch.device("cpu"), rank, 2).wait_for_all()
    leave_world()


if __name__ == "__main__":
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    forking = multiprocessing.get_context("fork")
    for attempt in range(20):
        meeting = Path(sys.argv[1], str(attempt))
        pair = [forking.Process(target=step_and_leave, args=(rank, meeting), daemon=True) for rank in (0, 1)]
        for process in pair:
            process.start()
        for process in pair:
            process.join(60)
            assert process.exitcode == 0, f"attempt {attempt} ended with {process.exitcode}"
