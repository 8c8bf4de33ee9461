"""The step that fine-tunes: in how many processes, from which checkpoint, and what a signal does."""

import shutil
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from tunelathe import hardware
from tunelathe.data.predictions import SAMPLES, write_rows
from tunelathe.errors import InputError, TransientError, TunelatheError
from tunelathe.files import file_sha256
from tunelathe.models.load import best_device
from tunelathe.progress import Progress
from tunelathe.train.distributed.nodes import Rendezvous
from tunelathe.train.distributed.parallel import World
from tunelathe.train.job import Hooks, Job, NonFiniteError, ShrinkError, StoppedError
from tunelathe.train.launch import Outcome, train_in_processes
from tunelathe.train.loop import Training
from tunelathe.train.state import HISTORY
from tunelathe.work.base import Context, Inputs, Peers, Result
from tunelathe.work.kinds import Finetune, Reinforce

_MOST_ROWS_NAMED = 8
_NO_CUDA = (
    f"torch {torch.__version__} cannot use CUDA here. Check the driver, that torch is a CUDA build, "
    "and that a container is given the GPUs."
)
_SHRINKING = "A process ran out of memory, so all start again with smaller micro-batches."


Trainer = Callable[[Job, Hooks, Context], Outcome]


def finetune(work: Finetune, inputs: Inputs, context: Context, trainer: Trainer | None = None) -> Result:
    """Without a `trainer`, it trains a model that writes or scores text."""
    _check_gpus(context)
    output = context.folder("adapter")
    job = Job(settings=work.train, refits=work.refits, inputs=dict(inputs), scratch=context.scratch, output=output)
    if isinstance(work, Reinforce):
        job.rewards = work.rewards
        for file in work.rewards.quality.files.values():
            context.access.check_code(file.location)

    def checkpoint(step: int, folder: Path) -> None:
        context.checkpoints.save(step, folder)
        shutil.rmtree(folder)

    try:
        with _signals_deferred() as signalled:
            hooks = Hooks(context.progress, checkpoint, lambda: bool(signalled), context.answers)
            metrics, notices = (trainer or _train)(job, hooks, context)
    except StoppedError:
        raise TransientError("Training was stopped by a signal. It will continue from its checkpoint.") from None
    except NonFiniteError as error:
        rows = "; ".join(_origin(inputs, number) for number in error.examples[:_MOST_ROWS_NAMED])
        remedy = f"Look at {rows}, or lower" if rows else "Lower"
        raise TunelatheError(f"{error} {remedy} train.learning_rate.") from None
    context.notices += notices
    if step := metrics["resumed_from_step"]:
        context.log(f"Continued from the checkpoint of step {step}.")
    outputs = {"adapter": job.output}
    if samples := metrics.pop("samples", None):  # they quote rows, which neither figures nor the adapter may
        outputs["samples"] = write_rows(context.folder("samples"), SAMPLES, samples)
    return Result(outputs, metrics)


def require_cuda() -> None:
    """Fail where an NVIDIA GPU is there, or meant to be, and torch cannot use it."""
    if not torch.cuda.is_available() and (sign := hardware.sign_of_a_gpu()):
        raise InputError(f"This machine has {sign}, but {_NO_CUDA}")


def _check_gpus(context: Context) -> None:
    """Refuse to train on other devices than the pool was planned with."""
    machine, found = context.machine, torch.cuda.device_count() if torch.cuda.is_available() else 0
    if not machine.expects_gpu:
        return
    if not found and (machine.gpu or machine.gpus):
        raise InputError(f"The site file declares a GPU for this pool, but {_NO_CUDA}")
    if found < (machine.gpus or 0):
        raise InputError(f"The site file declares `gpus: {machine.gpus}` for this pool, but its worker has {found}.")
    require_cuda()
    if not found:
        context.notices.append("The pool is labelled `gpu`, but its worker has no GPU, so training ran on the CPU.")


def _train(job: Job, hooks: Hooks, context: Context) -> Outcome:
    """Train from the last checkpoint, and again with smaller micro-batches if several processes run out of memory."""
    gpus = torch.cuda.device_count()
    processes = job.settings.processes or max(1, gpus)
    if 0 < gpus < processes:
        raise InputError(
            f"train.processes is {processes}, but this machine shows {gpus} GPUs. Lower it, or leave it out."
        )
    resume = job.scratch / "resume"
    while True:
        job.resume = resume if context.checkpoints.load(resume) else None
        if context.peers:
            return _train_with_peers(job, processes, hooks, context, context.peers)
        if processes == 1:
            training = Training(job, World(best_device()), hooks)
            return training.run(), training.notices
        try:
            return train_in_processes(job, processes, hooks, context.log)
        except ShrinkError:
            context.log(_SHRINKING)
            job.shrinks += 1


def _train_with_peers(job: Job, processes: int, hooks: Hooks, context: Context, peers: Peers) -> Outcome:
    """Make one attempt. Whatever ends it on one node ends it on all, and the run then starts them all again."""
    job.shrinks = peers.shrinks()
    context.progress(Progress("waiting for the other nodes"))
    nodes = Rendezvous(peers, f"{job.resume and file_sha256(job.resume / HISTORY)} {job.shrinks}")
    try:
        return train_in_processes(job, processes, hooks, context.log, nodes)
    except ShrinkError:
        peers.note_shrink(job.shrinks + 1)
        raise TransientError(_SHRINKING) from None


@contextmanager
def _signals_deferred() -> Iterator[list[int]]:
    """Hold back SIGTERM and Ctrl-C until a checkpoint is saved, then let them act. A second Ctrl-C acts at once."""
    received: list[int] = []
    numbers = (signal.SIGTERM, signal.SIGINT) if threading.current_thread() is threading.main_thread() else ()

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and received:
            received.clear()
            raise KeyboardInterrupt
        received.append(number)

    before = {number: signal.signal(number, note) for number in numbers if signal.getsignal(number) != signal.SIG_IGN}
    try:
        yield received
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def _origin(inputs: Inputs, number: int) -> str:
    if "report" not in inputs:
        return f"example {number}"
    from tunelathe.data.report import origin

    return origin(inputs["report"], number)
