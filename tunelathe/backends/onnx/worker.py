"""Runs a served ONNX engine in a process of its own.

The runtime holds Python's interpreter lock while it loads a graph, which in the server's process would hold up every
request and health check. A process can also be replaced when it hangs or dies.
"""

import contextlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn

from tunelathe.backends.onnx.messages import Request, Step
from tunelathe.backends.onnx.session import OnnxSession, Stepper
from tunelathe.errors import InputError, TunelatheError, describe
from tunelathe.inference.watchdog import Watchdog
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.process import Program


class _Worker:
    """The server's end of a worker's Batcher."""

    def __init__(self, connection: Connection, program: Program) -> None:
        self.program = program
        self.watchdog = Watchdog(program)
        self._connection = connection
        self._sending = threading.Lock()

    def send(self, key: int, request: Request | None) -> None:
        with self._sending, contextlib.suppress(OSError):  # the next read says what became of the worker
            self._connection.send((key, request))

    def step(self) -> dict[int, Step]:
        try:
            with self.watchdog.waiting():
                steps: dict[int, Step] = self._connection.recv()
        except (EOFError, OSError) as error:
            raise self.program.failure("stopped answering") from error
        return steps


class WorkerSession(OnnxSession):
    def __init__(self, folder: Path, slots: int, worker: _Worker) -> None:
        self._worker = worker
        self.watchdogs = [worker.watchdog]
        super().__init__(folder, slots)

    @property
    def is_alive(self) -> bool:
        return self._worker.program.running

    def _open(self) -> Stepper:
        self._worker.step()  # an empty one, which says that it has loaded
        return self._worker


@contextlib.contextmanager
def worker_session(folder: Path, slots: int, log: Callable[[str], None]) -> Iterator[WorkerSession]:
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(folder), str(slots), str(theirs.fileno())]
    with ours, theirs, Program(command, env=os.environ, on_line=log, pass_fds=[theirs.fileno()]) as program:
        theirs.close()  # so that the worker's death ends a read
        yield WorkerSession(folder, slots, _Worker(ours, program))


def _work(folder: Path, slots: int, connection: Connection) -> NoReturn:
    from tunelathe.backends.onnx.batcher import Batcher

    batcher = Batcher(folder, ChatTokenizer(folder), slots)
    threading.Thread(target=_listen, args=[connection, batcher], daemon=True).start()
    connection.send({})
    while True:
        connection.send({key: _portable(step) for key, step in batcher.step().items()})


def _listen(connection: Connection, batcher: Stepper) -> NoReturn:
    """Pass on requests until the server has gone, and then end the process."""
    try:
        while True:
            batcher.send(*connection.recv())
    finally:
        os._exit(0)


def _portable(step: Step) -> Step:
    """The step, with an error that can be pickled."""
    if step.error is None or isinstance(step.error, InputError):
        return step
    return replace(step, error=TunelatheError(describe(step.error)))


if __name__ == "__main__":
    _work(Path(sys.argv[1]), int(sys.argv[2]), Connection(int(sys.argv[3])))
