"""Runs a served ONNX engine in a process of its own.

The runtime holds Python's interpreter lock while it computes. In the server's process it would hold up health checks,
and slow the loading of the next version to a megabyte for each prompt.
"""

import contextlib
import functools
import multiprocessing
import os
import sys
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from tunelathe.data.constraint import Constraint
from tunelathe.errors import InputError, TunelatheError, describe
from tunelathe.hardware import compute_threads
from tunelathe.inference.sampling import Sampling, Token
from tunelathe.inference.session import BatchSession, NextTokens, OnStep, Reply
from tunelathe.inference.watchdog import Watchdog
from tunelathe.models.tokenizer import ChatTokenizer
from tunelathe.process import Program


class _Cancelled(Exception):
    """The server wants no more of this reply."""


class WorkerSession(BatchSession):
    """Calls an OnnxSession in the worker. A call is answered by any number of steps, then a result or an error."""

    def __init__(self, folder: Path, connection: Connection, program: Program) -> None:
        super().__init__(ChatTokenizer(folder))
        self._connection = connection
        self._program = program
        self._watchdog = Watchdog(program)
        self.watchdogs = [self._watchdog]
        self.context_length = self._receive()[1]

    @property
    def is_alive(self) -> bool:
        return self._program.running

    def generate(
        self, prompts: list[list[int]], max_new_tokens: int, constraint: Constraint | None = None
    ) -> list[Reply]:
        return list(self._call("generate", prompts=prompts, max_new_tokens=max_new_tokens, constraint=constraint))

    def next_tokens(self, prompt: list[int], answer: list[int]) -> NextTokens:
        found: NextTokens = self._call("next_tokens", prompt=prompt, answer=answer)
        return found

    def encode(self, texts: list[str]) -> list[list[int]]:
        return list(self._call("encode", texts=texts))

    def _decode(self, prompts: list[list[int]], steps: int, on_step: OnStep, sampling: Sampling) -> None:
        self._call("decode", on_step, prompts=prompts, steps=steps, sampling=sampling)

    def _call(self, method: str, on_step: OnStep = lambda _: None, **arguments: Any) -> Any:
        self._send((method, arguments))
        while (message := self._receive())[0] == "step":
            try:
                on_step(message[1])
            except Exception:
                self._send(None)
                while self._receive()[0] == "step":  # or the next call would read them
                    pass
                raise
        if message[0] == "error":
            raise message[1]
        return message[1]

    def _send(self, message: object) -> None:
        with contextlib.suppress(OSError):  # the next read says what became of the worker
            self._connection.send(message)

    def _receive(self) -> tuple[str, Any]:
        try:
            with self._watchdog.waiting():
                kind, value = self._connection.recv()
        except (EOFError, OSError) as error:
            raise self._program.failure("stopped answering") from error
        return kind, value


@contextlib.contextmanager
def worker_session(folder: Path, log: Callable[[str], None], workers: int | None = None) -> Iterator[WorkerSession]:
    """Start a worker. It takes an equal share of the processors, if it is to be one of several `workers`."""
    env = os.environ | {"OMP_NUM_THREADS": str(max(1, compute_threads() // (workers or 1)))}
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-P", "-m", __name__, str(folder), str(theirs.fileno())]
    with ours, theirs, Program(command, env=env, on_line=log, pass_fds=[theirs.fileno()]) as program:
        theirs.close()  # so that the worker's death ends a read
        yield WorkerSession(folder, ours, program)


def _work(folder: Path, connection: Connection) -> None:
    from tunelathe.backends.onnx.session import OnnxSession

    def on_step(tokens: list[Token]) -> None:
        connection.send(("step", tokens))
        if connection.poll():
            raise _Cancelled

    session = OnnxSession(folder)
    connection.send(("result", session.context_length))
    methods: dict[str, Callable[..., Any]] = {
        "decode": functools.partial(session._decode, on_step=on_step),
        "generate": session.generate,
        "next_tokens": session.next_tokens,
        "encode": session.encode,
    }
    while True:
        if (call := connection.recv()) is None:  # a cancellation, of a reply that has ended by now
            continue
        method, arguments = call
        try:
            answer = "result", methods[method](**arguments)
        except _Cancelled:
            answer = "result", None
        except Exception as error:
            answer = "error", error if isinstance(error, InputError) else TunelatheError(describe(error))
        connection.send(answer)


if __name__ == "__main__":
    _work(Path(sys.argv[1]), Connection(int(sys.argv[2])))
